"""Reading a model's loss, logits and labels."""
