"""Argument checks. A traced value is not known yet, so it passes."""

import math
from typing import Any

import jax
import numpy as np

# The maximum number of elements in a state: 2 GiB in float32. A step needs two to three times that.
MAX_STATE_SIZE = 2**29


def is_traced(*trees: Any) -> bool:
    """Returns whether any leaf is a JAX tracer."""
    leaves = jax.tree.leaves(trees, is_leaf=lambda node: hasattr(node, "shape"))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Raises unless `value` is a finite scalar that is positive, or with `or_zero` non-negative."""
    if is_traced(value):
        return
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iufV":  # The kind of bfloat16 is "V".
        raise TypeError(f"`{name}` must be a single number, got {value!r}.")
    if not (np.isfinite(number) and (number >= 0 if or_zero else number > 0)):
        sign = "non-negative" if or_zero else "positive"
        raise ValueError(f"`{name}` must be {sign} and finite, got {value}.")


def check_count(
    name: str, value: Any, default: int, maximum: float = math.inf, minimum: int = 1
) -> int:
    """Returns `value`, an integer that determines the size of the state, or `default` for None."""
    if value is None:
        return default
    if isinstance(value, jax.Array):
        raise TypeError(
            f"`{name}` sets the size of the state, so it must be a Python integer, got {value!r}. "
            f"With `optax.inject_hyperparams`, pass `static_args={name!r}`."
        )
    if not isinstance(value, int | np.integer) or value < minimum:
        sign = "positive" if minimum else "non-negative"
        raise ValueError(f"`{name}` must be a {sign} integer, got {value!r}.")
    if value > maximum:
        raise ValueError(f"`{name}` must be at most {maximum}, got {value}.")
    return int(value)


def check_decay(name: str, value: Any) -> None:
    """Raises unless `value`, the decay of a running mean, is at least 0 and below 1."""
    check_positive(name, value, or_zero=True)
    if not is_traced(value) and value >= 1:
        raise ValueError(f"`{name}` is a decay and must be below 1, got {value}.")
