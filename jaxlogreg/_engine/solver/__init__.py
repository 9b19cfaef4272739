"""The loop that minimises an objective. It sees no data."""
