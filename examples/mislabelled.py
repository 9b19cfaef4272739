"""Choose a probe's penalty by leave-one-out, and list the rows most likely to be mislabelled."""

import numpy as np
from scipy.special import softmax
from sklearn.datasets import load_digits

import jaxlogreg as jlr

X, truth = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
spoilt = rng.choice(len(truth), 20, replace=False)
y = truth.copy()
y[spoilt] = (y[spoilt] + rng.integers(1, 10, 20)) % 10

path = jlr.fit_path(X, y, l2=np.geomspace(1e4, 1, 9), cv="loo")
print(path)

# A row cannot vouch for its own label once it is left out.
proba = softmax(jlr.laplace(path.best, X, y).loo_logits, axis=1)
own = proba[np.arange(len(y)), y]
suspects = np.argsort(own)[:20]
for row in suspects:
    print(f"row {row}: labelled {y[row]} (p = {own[row]:.0e}), looks like {proba[row].argmax()}")
print(f"{np.isin(suspects, spoilt).sum()} of these are among the 20 labels that were changed.")
