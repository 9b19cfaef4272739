"""Probit regression, from one row's loss."""

from pathlib import Path

import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, ndtr

import jaxlogreg as jlr


def probit(logit: Array, y: Array) -> Array:
    return -log_ndtr((2 * y - 1) * logit)


table = np.genfromtxt(Path(__file__).with_name("anes96.csv"), delimiter=",", names=True)
X, y = np.column_stack([table["selfLR"], table["PID"]]), table["vote"]
model = jlr.fit(X, y, loss=probit, inverse_link=ndtr)
print(model)
print("A moderate independent votes for Dole with probability", model.predict_proba([[4, 3]])[0, 1])
