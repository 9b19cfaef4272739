"""JAX's threads do not survive a fork, so a child that computes with it would wait for ever."""

import os
import sys

_inherited_jax = False


def require_threads() -> None:
    if _inherited_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, so a fit here would hang. Start "
            "workers with the 'spawn' method, as in multiprocessing.get_context('spawn'), or use "
            "threads."
        )


def _note_fork() -> None:
    global _inherited_jax
    # JAX has no public way to ask whether it has started, without starting it.
    _inherited_jax = bool(sys.modules["jax._src.xla_bridge"]._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
