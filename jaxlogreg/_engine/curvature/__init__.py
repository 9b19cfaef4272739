"""The linear algebra of a Newton step. Each piece takes NumPy's arrays or tracers."""
