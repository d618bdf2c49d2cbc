"""Objectives: which passes a step runs, and how they combine. One file a method."""
