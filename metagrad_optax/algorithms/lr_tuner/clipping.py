"""Detects weights that the user clips to a box, and zeroes gradients that point out of it.

A base that mixes the entries of a matrix would otherwise spend its step on entries that cannot
move, and drive the free entries in directions that are not descent directions.
"""

import jax
import jax.numpy as jnp


def _get_extremes(param: jax.Array) -> jax.Array:
    """Returns the maximum of −param and of param."""
    return jnp.stack([-jnp.min(param), jnp.max(param)])


def is_tracked(param: jax.Array) -> bool:
    """Returns whether a leaf is a non-empty matrix."""
    return param.ndim > 1 and param.size > 0


def _get_overshoots(extremes: jax.Array, recorded: jax.Array) -> jax.Array:
    """Returns how far each extreme should have moved outwards, if it is unchanged, or else 0."""
    previous, expected = recorded.astype(extremes.dtype)
    return jnp.where(extremes == previous, jnp.maximum(expected - previous, 0), 0)


def record_extremes(param: jax.Array, next_param: jax.Array, recorded: jax.Array) -> jax.Array:
    """Returns the extremes before an update, and those that the update should lead to.

    A masked entry no longer pushes outwards. So an overshoot is remembered, and decays until it is
    lost in rounding. The entry then tests the face again.
    """
    extremes = _get_extremes(param)
    overshoots = _get_overshoots(extremes, recorded)
    expected = jnp.maximum(_get_extremes(next_param), extremes + overshoots / 3)
    return jnp.stack([extremes, expected])


def mask_gradient(grad: jax.Array, param: jax.Array, recorded: jax.Array) -> jax.Array:
    """Returns `grad` with 0 where it would push `param` through a face of the box."""
    extremes = _get_extremes(param)
    is_face = _get_overshoots(extremes, recorded) > 0
    at_lower = is_face[0] & (param == -extremes[0]) & (grad > 0)
    at_upper = is_face[1] & (param == extremes[1]) & (grad < 0)
    return jnp.where(at_lower | at_upper, 0 * grad, grad)
