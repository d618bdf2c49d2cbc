"""torchdrop."""
