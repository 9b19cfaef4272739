"""`fit`: validate, condition, solve, diagnose, report."""
