"""The caller's own optimizers, as solvers for the loop. They see no data."""
