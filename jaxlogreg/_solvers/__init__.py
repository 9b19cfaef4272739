"""Solvers. Each is told the objective at one point, and names the next point to try."""
