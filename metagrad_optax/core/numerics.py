"""Arithmetic that stays accurate on accelerators and finite over the whole float32 range."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

# A narrower matrix is multiplied elementwise, which fuses with the operations around it.
MIN_DOT_COLUMNS = 24


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns a @ b, at full precision also on GPUs and TPUs."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def _contract(matrices: jax.Array, vectors: jax.Array, axis: int) -> jax.Array:
    """Returns the sum along `axis`, which is −1 or −2, of `matrices` weighted by `vectors`.

    A CPU's dot product is up to 25 times as fast as a product and a sum, but only for a single
    matrix at the default precision. That is full precision on a CPU, and not on an accelerator.
    """

    def multiply_and_sum(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
        weights = vectors if axis == -1 else vectors[..., None]
        return jnp.sum(matrices * jnp.broadcast_to(weights, matrices.shape), axis=axis)

    def compute_dot(matrix: jax.Array, vector: jax.Array) -> jax.Array:
        operands = (matrix, vector) if axis == -1 else (vector, matrix)
        return jnp.matmul(*operands, precision=jax.lax.Precision.DEFAULT)

    if matrices.ndim > 2 or matrices.shape[-1] < MIN_DOT_COLUMNS:
        return multiply_and_sum(matrices, vectors)
    return jax.lax.platform_dependent(matrices, vectors, cpu=compute_dot, default=multiply_and_sum)


def matvec(matrices: jax.Array, vector: jax.Array) -> jax.Array:
    """Returns the product of a matrix, or of each matrix in a stack, with one vector."""
    return _contract(matrices, vector, -1)


def vecmat(vectors: jax.Array, matrices: jax.Array) -> jax.Array:
    """Returns the product of a vector with a matrix, or of each pair in two stacks."""
    return _contract(matrices, vectors, -2)


def replace_zeros(x: jax.Array) -> jax.Array:
    """Returns `x` with 1 in place of 0, for use as a divisor whose dividend is then also 0."""
    return jnp.where(x == 0, 1, x)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Returns √x, with a finite derivative at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(replace_zeros(x)))


def max_abs(x: jax.Array) -> jax.Array:
    """Returns the largest magnitude along the last axis."""
    return jnp.max(jnp.abs(x), axis=-1)


def safe_norm(x: jax.Array) -> jax.Array:
    """Returns the Euclidean norm along the last axis, even where the squares would overflow."""
    scale = jax.lax.stop_gradient(replace_zeros(max_abs(x)))
    return scale * safe_sqrt(jnp.sum((x / scale[..., None]) ** 2, axis=-1))


def global_sum(arrays: Iterable[jax.Array]) -> jax.Array:
    """Returns the sum of all elements of one or more arrays."""
    return functools.reduce(jnp.add, map(jnp.sum, arrays))


def global_max_abs(arrays: Iterable[jax.Array]) -> jax.Array:
    """Returns the largest magnitude among all elements of one or more arrays."""
    return functools.reduce(jnp.maximum, (jnp.max(jnp.abs(x), initial=0) for x in arrays))


def global_norm(arrays: list[jax.Array]) -> jax.Array:
    """Returns `safe_norm` of all elements of one or more arrays."""
    scale = jax.lax.stop_gradient(replace_zeros(global_max_abs(arrays)))
    return scale * safe_sqrt(global_sum((x / scale) ** 2 for x in arrays))


def get_epsilon(x: jax.Array) -> float:
    """Returns the machine epsilon of the dtype of `x`."""
    return float(jnp.finfo(x.dtype).eps)
