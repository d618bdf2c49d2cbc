"""Files in, labelled examples out. Internal, and importable without torch or transformers."""
