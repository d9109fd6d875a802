"""Loops and conditionals that work under `vmap`, `grad` and `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core.trees import match_varying_axes


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any, operands: Any = ()
) -> Any:
    """Runs `lax.while_loop`, where `operands` are the arrays that `body` closes over.

    Under `shard_map` the carry must vary over the same mesh axes before and after an iteration,
    even where it holds constants.
    """
    cast = functools.partial(match_varying_axes, reference=(initial, operands))
    return jax.lax.while_loop(condition, lambda carry: cast(body(carry)), cast(initial))


def materialize[T](values: T) -> T:
    """Returns `values`, which a CPU then stores instead of recomputing them for each consumer."""

    def materialize_array(array: jax.Array) -> jax.Array:
        barrier = jax.lax.optimization_barrier
        return jax.lax.platform_dependent(array, cpu=barrier, default=lambda same: same)

    return jax.tree.map(materialize_array, values)


def order_after[T](array: jax.Array, values: T) -> T:
    """Returns `values` unchanged if `array` is finite, but computed only after `array`.

    XLA does not compile a CPU loop to one kernel if it has independent operations on 256 KiB each.
    """
    zero = materialize(0 * materialize(jax.lax.stop_gradient(array))[(0,) * array.ndim])
    return jax.tree.map(lambda value: value + zero, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply_if(function: Callable[..., Any], predicate: jax.Array, value: Any, *operands: Any) -> Any:
    """Returns `function(value, *operands)` if `predicate` is true, and otherwise `value`.

    `function` must not close over an array. This is a loop of at most one iteration. Unlike
    `lax.cond`, it does not copy `value`, and under `vmap` it skips `function` unless `predicate`
    is true for some element of the batch.
    """

    def apply_once(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return jnp.zeros_like(predicate), function(carry[1], *operands)

    return while_loop(lambda carry: carry[0], apply_once, (predicate, value), operands)[1]


@apply_if.defjvp
def _apply_if_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    """Differentiates the equivalent `lax.cond`, since a while loop has no reverse derivative."""
    cast = functools.partial(match_varying_axes, reference=primals)

    def apply_by_cond(*arguments: Any) -> Any:
        branches = lambda *args: cast(function(*args)), lambda value, *_: cast(value)
        return jax.lax.cond(primals[0], *branches, *arguments)

    return jax.jvp(apply_by_cond, primals[1:], tangents[1:])
