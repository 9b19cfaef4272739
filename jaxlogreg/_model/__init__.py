"""A fitted model: its predictions and its file."""
