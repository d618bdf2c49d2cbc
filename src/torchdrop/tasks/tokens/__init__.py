"""Token classification: finding the entities in a text."""
