"""Classification and regression of images."""
