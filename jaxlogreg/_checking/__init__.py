"""`check_gradient`: test a hand-derived derivative, and say what is wrong with it."""
