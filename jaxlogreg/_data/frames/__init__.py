"""Data frames: their columns, the cells of each, and the levels of the categorical ones."""
