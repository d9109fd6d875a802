"""The covariance of an array's gradients as a Kronecker product, with a factor for each axis.

A factor is the Gram matrix of the gradient's slices along one axis. Its eigenvectors are a basis
for that axis, and the whole covariance is nearly diagonal in the product of those bases. An axis
that gets no factor holds a 1 × 1 matrix, and keeps its own coordinates.
"""

import math
import string
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import matmul
from metagrad_optax.core.pickling import register_state

# An axis up to this long always has a factor, which costs little.
SMALL_FACTOR_SIZE = 256
# A longer one has a factor only if that is no larger than the array, by default up to this.
MAX_FACTOR_SIZE = 2048


@register_state("kronecker_factor")
class Factor(NamedTuple):
    """One axis's matrices. Those of stacked layers have a leading axis, with one for each layer.

    Attributes:
        gram: The running mean of the Gram matrix.
        basis: Orthonormal columns that follow its eigenvectors.
    """

    gram: jax.Array
    basis: jax.Array


Factors = tuple[Factor, ...]


def _get_factor_shapes(shape: tuple[int, ...], max_size: int) -> list[tuple[int, ...]]:
    """With three or more axes, a first that is shorter than the second is a stack of layers."""
    stack = shape[:1] if len(shape) > 2 and shape[0] < shape[1] else ()
    layer = shape[len(stack) :]

    def get_shape(side: int) -> tuple[int, ...]:
        if not 2 <= side <= max_size or 0 in shape:
            return 1, 1
        if side**2 <= math.prod(layer):
            return *stack, side, side
        return (side, side) if side <= SMALL_FACTOR_SIZE else (1, 1)

    return [(1, 1) for _ in stack] + [get_shape(side) for side in layer]


def init(shape: tuple[int, ...], dtype: Any, max_size: int = MAX_FACTOR_SIZE) -> Factors:
    """Returns the factors of an array of this shape. Scalars and vectors have none."""
    return tuple(
        Factor(jnp.zeros(size, dtype), jnp.broadcast_to(jnp.eye(size[-1], dtype=dtype), size))
        for size in (_get_factor_shapes(shape, max_size) if len(shape) > 1 else [])
    )


def _contract(subscripts: str, a: jax.Array, b: jax.Array, like: jax.Array) -> jax.Array:
    """Returns an einsum at full precision, sharded like `like` on an explicit mesh."""
    sharded = any(any(jax.typeof(x).sharding.spec) for x in (a, b))
    spec = jax.typeof(like).sharding.spec
    out_sharding = jax.typeof(a).sharding.update(spec=spec) if sharded else None
    return jnp.einsum(subscripts, a, b, precision="highest", out_sharding=out_sharding)


def _get_subscripts(array: jax.Array, axis: int, matrix: jax.Array) -> tuple[str, str, str]:
    """Returns the subscripts of the array, of the array with Z for `axis`, and of the matrix."""
    names = string.ascii_lowercase[: array.ndim]
    return names, names.replace(names[axis], "Z"), f"{names[: matrix.ndim - 2]}{names[axis]}Z"


def _multiply(array: jax.Array, matrices: list[jax.Array]) -> jax.Array:
    for axis, matrix in enumerate(matrices):
        if matrix.shape[-1] > 1:
            before, after, between = _get_subscripts(array, axis, matrix)
            array = _contract(f"{before},{between}->{after}", array, matrix, like=array)
    return array


def to_basis(factors: Factors, array: jax.Array) -> jax.Array:
    return _multiply(array, [factor.basis for factor in factors])


def from_basis(factors: Factors, array: jax.Array) -> jax.Array:
    return _multiply(array, [factor.basis.mT for factor in factors])


def accumulate(factors: Factors, gradient: jax.Array, weight: jax.Array) -> Factors:
    """Gives `gradient` the weight `weight` in each Gram matrix."""

    def update_factor(axis: int, factor: Factor) -> Factor:
        if factor.gram.shape[-1] == 1:
            return factor
        left, right, out = _get_subscripts(gradient, axis, factor.gram)
        gram = _contract(f"{left},{right}->{out}", gradient, gradient, like=factor.gram)
        return factor._replace(gram=factor.gram + weight * (gram - factor.gram))

    return tuple(update_factor(axis, factor) for axis, factor in enumerate(factors))


def refresh_bases(factors: Factors, variances: jax.Array) -> tuple[Factors, jax.Array]:
    """Returns new bases, and the variances along them that the old variances imply.

    One step of orthogonal iteration trains as well as exact eigenvectors do, in half their time.
    """

    def update_factor(factor: Factor) -> Factor:
        if factor.gram.shape[-1] == 1:
            return factor
        # QR has no derivative at a singular matrix, which a Gram matrix often is.
        product = jax.lax.stop_gradient(matmul(factor.gram, factor.basis))
        return factor._replace(basis=jnp.linalg.qr(product)[0])

    refreshed = tuple(map(update_factor, factors))
    overlaps = [matmul(a.basis.mT, b.basis) ** 2 for a, b in zip(factors, refreshed, strict=True)]
    return refreshed, _multiply(variances, overlaps)
