"""Penalties that have kinks. The ridge has none, and is part of the objective itself."""
