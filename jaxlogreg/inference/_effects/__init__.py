"""Probabilities and their changes, with errors by the delta method."""
