"""Nonsmooth penalties: L1 and bounds. The ridge is smooth, and is part of the objective itself."""
