"""The engine: from a problem and a source of rows to an optimum. It knows nothing of frames."""
