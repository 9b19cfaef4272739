"""The loop that minimises an objective, and the caller's own optimizers. Neither sees data."""
