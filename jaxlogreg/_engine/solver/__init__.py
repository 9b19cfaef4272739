"""Damped Newton steps: their mathematics, the tests that end them, and the two drivers."""
