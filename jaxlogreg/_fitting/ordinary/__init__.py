"""Solving in an ordinary call, where Python may look at values and choose what to do next."""
