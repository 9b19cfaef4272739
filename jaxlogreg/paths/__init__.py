"""Fits along a sequence of penalties, and the choice among them by cross-validation."""

from jaxlogreg._data.standardized import Standardized
from jaxlogreg.paths._fit_path import fit_path
from jaxlogreg.paths._path import Path

__all__ = ["Path", "Standardized", "fit_path"]
