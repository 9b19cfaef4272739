"""Data sources: each adds up the objective over its rows, wherever they are kept."""
