"""One penalty per column, tuned by gradient descent on held-out loss."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxlogreg as jlr

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 20))
y = rng.binomial(1, jax.nn.sigmoid(X[:, :3] @ np.array([2, -1.5, 1])))  # 17 columns are noise.
train, held_out, test = slice(0, 100), slice(100, 1000), slice(1000, None)


def loss(log_l2: jax.Array, rows: slice = held_out) -> jax.Array:
    model = jlr.fit(X[train], y[train], l2=jnp.exp(log_l2))
    return optax.sigmoid_binary_cross_entropy(model.decision_function(X[rows]), y[rows]).mean()


slope, adam = jax.jit(jax.grad(loss)), optax.adam(0.2)
path = [jnp.zeros(20)]
state = adam.init(path[0])
for _ in range(60):
    step, state = adam.update(slope(path[-1]), state)
    path.append(path[-1] + step)
print(f"loss on unseen rows: {loss(path[0], test):.3f} before, {loss(path[-1], test):.3f} after")

_, axes = plt.subplots(figsize=(6, 3), layout="constrained")
noise = axes.semilogy(np.exp(path)[:, 3:], color="silver")
signal = axes.semilogy(np.exp(path)[:, :3], color="C0")
axes.legend([noise[0], signal[0]], ["noise columns", "real columns"])
axes.set(xlabel="step", ylabel="l2")
plt.savefig("tune_penalties.png", dpi=90)
