"""Bootstrap intervals from 1,000 refits, all at once by `vmap`."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxlogreg as jlr

jax.config.update("jax_enable_x64", True)
table = np.genfromtxt(Path(__file__).with_name("anes96.csv"), delimiter=",", names=True)
names = ["selfLR", "ClinLR", "DoleLR", "PID"]
X, y = np.column_stack([table[name] for name in names]), table["vote"]

# Resampling the rows is the same as giving them multinomial weights.
weights = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), size=1000)
models = jax.vmap(lambda w: jlr.fit(X, y, sample_weight=w))(weights)
print(models)  # A separated resample would be counted here, and have NaN coefficients.

draws = np.asarray(models.coef[models.converged])
for name, (low, high) in zip(names, np.quantile(draws, [0.025, 0.975], axis=0).T, strict=True):
    print(f"{name:8} 95% interval ({low:.2f}, {high:.2f})")

_, axes = plt.subplots(figsize=(6, 2.6), layout="constrained")
axes.violinplot(draws, orientation="horizontal", showextrema=False, quantiles=[[0.025, 0.975]] * 4)
axes.set(yticks=[1, 2, 3, 4], yticklabels=names, xlabel="coefficient, with its 95% interval")
plt.savefig("bootstrap.png", dpi=90)
