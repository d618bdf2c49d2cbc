"""Compares methods with a baseline over several seeds. ``arms`` defines what an arm is."""
