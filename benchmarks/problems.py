"""Synthetic problems. Each function returns X and y."""

import numpy as np
from scipy.special import expit

Data = tuple[np.ndarray, np.ndarray]


def correlated(rng: np.random.Generator, n: int, d: int, rho: float) -> np.ndarray:
    """Return standard normal columns, those k apart having correlation rho^k."""
    X = rng.standard_normal((n, d))
    for rows in np.array_split(X, n // 2048 + 1):
        for j in range(1, d):
            rows[:, j] = rho * rows[:, j - 1] + np.sqrt(1 - rho**2) * rows[:, j]
    return X


def coin_flips(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return rng.binomial(1, expit(logits)).astype(float)


def tall(n: int = 1_000_000, d: int = 100) -> Data:
    """Correlated columns, each with its own origin and a log-normal unit."""
    rng = np.random.default_rng(1)
    X = correlated(rng, n, d, 0.8)
    y = coin_flips(rng, X @ rng.normal(0, 2 / np.sqrt(d), d) - 1)
    X += rng.normal(size=d)
    X *= rng.lognormal(size=d)
    return X, y


def tall_sorted() -> Data:
    X, y = tall()
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def tall_rare() -> Data:
    """The last column is 1 in one row of 10,000, where it makes class 1 likely."""
    X, y = tall()
    rng = np.random.default_rng(2)
    rows = rng.choice(len(y), len(y) // 10_000, replace=False)
    X[:, -1] = 0
    X[rows, -1], y[rows] = 1, rng.random(len(rows)) < 0.8
    return X, y


def tall_fortran() -> Data:
    X, y = tall()
    return np.asfortranarray(X), y


def small() -> Data:
    return tall(1_000, 10)
