"""Work out how the caller's functions are to be called, and what they return."""
