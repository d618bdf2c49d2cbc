"""Classification and regression of rows of one text or several."""
