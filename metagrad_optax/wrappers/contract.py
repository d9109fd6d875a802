"""Argument checks and rounding rules that Optax users can rely on in every transformation."""

from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core import trees, validation


def require_params(params: Any) -> None:
    """Raises ValueError if `update` was called without `params`."""
    if params is None:
        raise ValueError(
            "This optimizer requires `params`, got None. Call `update(grads, state, params)`."
        )


def check_initial_params(violation: jax.Array, params: Any) -> None:
    """Raises ValueError if the domain's `violation` is NaN or exceeds rounding error."""
    leaves = jax.tree.leaves(params)
    if validation.is_traced(violation) or not leaves:
        return
    tolerance = max(1e-5, *(float(jnp.finfo(jnp.result_type(x)).eps) for x in leaves))
    if not violation <= tolerance:
        raise ValueError(
            "The initial `params` lie outside the domain or are not finite: the relative violation "
            f"is {float(violation):.3g}. Start inside the domain, enlarge it, or centre a Ball or "
            "Box on them with `around_init=True`."
        )


def check_value(value: Any, dtype: Any) -> jax.Array | None:
    """Returns the `value` keyword as a scalar of `dtype`, or None."""
    if value is not None and jnp.size(value) != 1:
        raise ValueError(f"`value` must be the loss, a scalar, got shape {jnp.shape(value)}.")
    return None if value is None else jnp.asarray(value, dtype).reshape(())


def check_features(name: str, features: Any, grads: Any) -> Any:
    """Returns `features` as a tree like `grads`. A list of numbers may represent an array."""
    if isinstance(features, list) and isinstance(grads, jax.Array):
        features = jnp.asarray(features)
    trees.check_same_shapes(f"`{name}`", features, grads, "gradients")
    return features


def round_to_dtype(x: jax.Array, dtype: Any) -> jax.Array:
    """Returns `x` as if cast to `dtype` and back. On a GPU, XLA would remove that pair of casts."""
    info = jnp.finfo(dtype)
    return x if dtype == x.dtype else jax.lax.reduce_precision(x, info.nexp, info.nmant)


def compute_update(target: jax.Array, param: Any, grad: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the update that moves `param` to `target`, and the rounded result of applying it.

    The update is NaN where `grad` is not finite, so that no masking in a learner can hide that.
    """
    point, grad_dtype = jnp.asarray(param, target.dtype), jnp.result_type(grad)
    update = round_to_dtype(target - point + 0 * jnp.asarray(grad, target.dtype), grad_dtype)
    return update.astype(grad_dtype), round_to_dtype(point + update, jnp.result_type(param))
