"""Translation, and any other task that writes one text from another."""
