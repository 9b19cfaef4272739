"""How well a model predicts any rows."""
