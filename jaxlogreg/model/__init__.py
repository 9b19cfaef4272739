"""A fitted model: its predictions and its file."""

from jaxlogreg.model._model import Model, load

__all__ = ["Model", "load"]
