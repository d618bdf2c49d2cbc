"""What a method is written with. ``torchdrop.extend`` publishes it."""
