"""Each row's influence on one prediction: a derivative with respect to the weights."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxlogreg as jlr

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(1)
X = rng.normal(size=(150, 2))
y = rng.binomial(1, jax.nn.sigmoid(X @ np.array([2, -1])))
query = np.array([[1.0, 1.5]])


def prediction(weights: np.ndarray) -> jax.Array:
    return jlr.fit(X, y, sample_weight=weights).predict_proba(query)[0, 1]


influence = jax.grad(prediction)(np.ones(150))
row = int(np.argmax(np.abs(influence)))
change = prediction(np.arange(150) != row) - prediction(np.ones(150))
print(f"dropping row {row}: predicted change {-influence[row]:+.4f}, actual {change:+.4f}")

_, axes = plt.subplots(figsize=(5, 3.6), layout="constrained")
most = np.abs(influence).max()
points = axes.scatter(*X.T, c=influence, cmap="RdBu", vmin=-most, vmax=most, edgecolors="silver")
axes.plot(*query.T, "k*", markersize=14)
axes.set(xlabel="x0", ylabel="x1")
plt.colorbar(points, label="influence on the probability at the star")
plt.savefig("influence.png", dpi=90)
