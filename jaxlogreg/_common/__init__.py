"""What every layer needs: one set of operations for NumPy and JAX, precision, threads and text."""
