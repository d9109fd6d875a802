"""A Frequent Directions sketch S of the gradients, shared by all members.

S is stored as `sketch_rows @ sketch_basis`, with an orthonormal basis. In that basis each member's
Σ is a small full matrix, and on its orthogonal complement Σ is the identity. This equals the
Woodbury identity's Σ but avoids its cancellation, which is too inaccurate in float32.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metagrad_optax.core import control_flow
from metagrad_optax.core.numerics import (
    get_epsilon,
    matmul,
    matvec,
    max_abs,
    replace_zeros,
    safe_norm,
    safe_sqrt,
    vecmat,
)
from metagrad_optax.preconditioners import full
from metagrad_optax.preconditioners.base import CurvatureState, Projector


def _extend_basis(state: CurvatureState, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the basis, extended in its first free row to span `vector`, and its coordinates."""
    basis, free_row = state.sketch_basis, state.sketch_row_count
    coordinates = matvec(basis, vector)
    first_residual = vector - vecmat(coordinates, basis)
    # Always orthogonalise twice. If the second pass is skipped when there is little cancellation,
    # an adversarial stream can make the basis lose orthogonality.
    correction = matvec(basis, first_residual)
    residual = first_residual - vecmat(correction, basis)
    # If the second pass halves the residual, the residual was only rounding error.
    norm = safe_norm(residual)
    is_independent = norm > safe_norm(first_residual) / 2
    row = jnp.where(is_independent, residual / replace_zeros(norm), 0)
    coordinates = (coordinates + correction).at[free_row].set(jnp.where(is_independent, norm, 0))
    return jax.lax.dynamic_update_index_in_dim(basis, row, free_row, 0), coordinates


def append_row(state: CurvatureState, vector: jax.Array) -> tuple[CurvatureState, jax.Array]:
    """Appends `vector` to the sketch. Returns its coordinates, by which to update the factors."""
    basis, coordinates = _extend_basis(state, vector)
    rows = state.sketch_rows.at[state.sketch_row_count].set(coordinates)
    row_count = state.sketch_row_count + 1
    state = state._replace(sketch_basis=basis, sketch_rows=rows, sketch_row_count=row_count)
    return state, coordinates


def compute_principal_axes(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the singular values and right singular vectors of a small matrix of any magnitude."""
    scale = replace_zeros(max_abs(rows.ravel()))
    # The SVD takes a column-major matrix. Given `rows`, XLA would transpose it in every round.
    axes, values, _ = jnp.linalg.svd((rows / scale).T)
    return values * scale, axes.T


def _shrink_singular_values(values: jax.Array, rank: int) -> jax.Array:
    """Returns √max(values² − values[rank]², 0), without computing the squares."""
    ratios = values[rank] / replace_zeros(values)
    return values * safe_sqrt(jnp.maximum((1 - ratios) * (1 + ratios), 0))


def build_state(
    state: CurvatureState, values: jax.Array, axes: jax.Array, gains: jax.Array
) -> CurvatureState:
    """Returns the state whose sketch is diag(values)·axes. `axes` need not be orthonormal."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(matmul(axes, axes.T))
    norms = safe_sqrt(jnp.where(eigenvalues > get_epsilon(axes) ** 0.5, eigenvalues, 0))
    values, rotation = compute_principal_axes(values[:, None] * eigenvectors * norms[None])
    whitening = jnp.where(norms[:, None] > 0, eigenvectors.T / replace_zeros(norms)[:, None], 0)
    free_row_count = len(state.sketch_rows) - len(values)
    basis = jnp.pad(matmul(matmul(rotation, whitening), axes), ((0, free_row_count), (0, 0)))
    values = jnp.pad(values, (0, free_row_count))
    factors = jax.vmap(jnp.diag)(jax.lax.rsqrt(1 + 2 * (gains[:, None] * values[None]) ** 2))
    row_count = jnp.asarray(len(axes), jnp.int32)
    return CurvatureState(factors, basis, jnp.diag(values), row_count, state.diagonal_root)


def init_sketch(member_count: int, rank: int, size: int, dtype: jnp.dtype) -> CurvatureState:
    """Returns an empty sketch of 2(rank + 1) rows, and a spare row for `apply` and `project`."""
    capacity = 2 * (rank + 1) + 1
    state = full.FullPreconditioner().init(member_count, capacity, dtype)
    return state._replace(
        sketch_basis=jnp.zeros((capacity, size), dtype),
        sketch_rows=jnp.zeros((capacity, capacity), dtype),
    )


def compress_if_full(
    compress: Callable[[CurvatureState, jax.Array], CurvatureState],
    state: CurvatureState,
    gains: jax.Array,
) -> CurvatureState:
    """Applies `compress` if no row is free. Every member's Σ then includes the whole sketch."""

    def compress_as_constant(state: CurvatureState, gains: jax.Array) -> CurvatureState:
        # An SVD with repeated singular values has no derivative.
        return compress(*jax.lax.stop_gradient((state, gains)))

    is_full = state.sketch_row_count == len(state.sketch_rows) - 1
    return control_flow.apply_if(compress_as_constant, is_full, state, gains)


@dataclasses.dataclass(frozen=True)
class SketchPreconditioner:
    """Keeps `rank` directions, at a cost linear in d. It is `Projectable`."""

    rank: int

    def init(self, member_count: int, size: int, dtype: jnp.dtype) -> CurvatureState:
        return init_sketch(member_count, self.rank, size, dtype)

    def apply(self, state: CurvatureState, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        basis, coordinates = _extend_basis(state, vector)
        products, variances = full.apply_factors(state.factors, coordinates)
        return matmul(products, basis), variances

    def update(
        self, state: CurvatureState, vector: jax.Array, gains: jax.Array
    ) -> tuple[CurvatureState, jax.Array]:
        state, coordinates = append_row(compress_if_full(self._compress, state, gains), vector)
        factors, directions = full.update_factors(state.factors, coordinates, gains)
        return state._replace(factors=factors), matmul(directions, state.sketch_basis)

    def _compress(self, state: CurvatureState, gains: jax.Array) -> CurvatureState:
        values, axes = compute_principal_axes(state.sketch_rows)
        leading_axes = matmul(axes[: self.rank], state.sketch_basis)
        values = _shrink_singular_values(values, self.rank)[: self.rank]
        return build_state(state, values, leading_axes, gains)

    def project(self, state: CurvatureState, points: jax.Array, projector: Projector) -> jax.Array:
        """Projects onto a rotation-invariant domain, within the span of the basis and the point."""
        coordinates = matmul(points, state.sketch_basis.T)
        residuals = points - matmul(coordinates, state.sketch_basis)
        norms = safe_norm(residuals)
        free_row = state.sketch_row_count  # It is zero in the basis, and represents the residual.
        corrections = projector(state.factors, coordinates.at[:, free_row].set(norms))
        along_residuals = (corrections[:, free_row] / replace_zeros(norms))[:, None] * residuals
        return matmul(corrections, state.sketch_basis) + along_residuals
