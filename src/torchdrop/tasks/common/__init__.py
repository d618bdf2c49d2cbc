"""What several tasks share: loading, tokenising, the model card, and one label a row."""
