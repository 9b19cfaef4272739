"""Drop-ins for scikit-learn's estimators. They need scikit-learn installed."""

from jaxlogreg.sklearn._cross_validated import LogisticRegressionCV
from jaxlogreg.sklearn._estimator import LogisticRegression

__all__ = ["LogisticRegression", "LogisticRegressionCV"]
