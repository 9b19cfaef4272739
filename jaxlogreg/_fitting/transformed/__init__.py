"""Solving under jit, vmap or grad, as one program."""
