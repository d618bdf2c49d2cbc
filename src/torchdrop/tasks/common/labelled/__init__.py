"""What the text and image tasks share: each row has a class, several classes, or a number."""
