"""Estimate the true slopes at many points, and find where the claimed ones differ."""
