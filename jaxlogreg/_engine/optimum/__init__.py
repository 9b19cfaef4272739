"""What is asked of an optimum: whether it exists, which of several it is, and its derivatives."""
