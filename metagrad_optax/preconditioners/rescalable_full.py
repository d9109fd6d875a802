"""A full matrix for each of a few members, in coordinates whose scales change.

Each member's factor F, where Σ = FᵀF, is an array of its own. A CPU multiplies a vector by one
matrix several times faster than by a stack, and would copy a slice of a stack first.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core import control_flow
from metagrad_optax.core.numerics import matvec, replace_zeros, vecmat
from metagrad_optax.core.trees import match_varying_axes
from metagrad_optax.preconditioners.base import CurvatureState, Points
from metagrad_optax.preconditioners.full import FullPreconditioner, update_factors
from metagrad_optax.preconditioners.padding import get_padded_size, pad_vector

Factors = tuple[jax.Array, ...]


def _map_members(
    function: Callable[[jax.Array, Any], tuple[jax.Array, Any]], factors: Factors, inputs: Any
) -> tuple[Factors, tuple]:
    """Calls `function` on each factor and its input in turn. Returns the factors and outputs."""
    results: list[tuple[jax.Array, Any]] = []
    for factor, value in zip(factors, inputs, strict=True):
        value = control_flow.order_after(results[-1][0], value) if results else value
        results.append(function(factor, value))
    new_factors, outputs = zip(*results, strict=True)
    return new_factors, outputs


def _rescale_coordinate(
    index: jax.Array, ratio: jax.Array, factors: Factors, points: Points
) -> tuple[Factors, Points]:
    """Rescales coordinate `index` by Potter's update, arranged to avoid cancellation."""
    is_rescaled, added_precision = jnp.arange(len(factors[0])) == index, 1 - ratio**2

    def rescale_factor(factor: jax.Array, unit_vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = matvec(factor, unit_vector)
        covariances = vecmat(column, factor)
        denominator = ratio**2 + added_precision * jnp.sum(column**2)
        downdate = added_precision * column / (denominator + ratio * jnp.sqrt(denominator))
        factor = factor - jnp.outer(downdate, covariances)
        factor = jnp.where(is_rescaled[None], (column / jnp.sqrt(denominator))[:, None], factor)
        return factor, jnp.where(is_rescaled, ratio, -added_precision * covariances) / denominator

    unit_vectors = [is_rescaled.astype(ratio.dtype)] * len(factors)
    factors, changes = _map_members(rescale_factor, factors, unit_vectors)
    stacked = control_flow.materialize(jnp.asarray(points))
    size = stacked.shape[-1]
    line_changes = jnp.tile(jnp.stack(changes)[:, :size], (len(points) // len(factors), 1))
    values = jax.lax.dynamic_index_in_dim(stacked, index, -1)
    stacked = jnp.where(is_rescaled[None, None, :size], 0, stacked) + values * line_changes[:, None]
    return factors, tuple(map(tuple, control_flow.materialize(stacked)))


@jax.custom_jvp
def _rescale_coordinates(
    ratios: jax.Array, factors: Factors, points: Points
) -> tuple[Factors, Points]:
    """Rescales the coordinates whose ratio is below 1, which in most rounds are none."""

    def rescale_next(carry: tuple) -> tuple:
        ratios, factors, points = carry
        index = jnp.argmin(ratios)
        return ratios.at[index].set(1), *_rescale_coordinate(index, ratios[index], factors, points)

    _, factors, points = control_flow.while_loop(
        lambda carry: jnp.min(carry[0]) < 1, rescale_next, (ratios, factors, points)
    )
    return factors, points


@_rescale_coordinates.defjvp
def _rescale_coordinates_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Visits every coordinate, since a loop of unknown length has no reverse derivative."""

    def rescale_all(ratios: jax.Array, *initial: Any) -> tuple:
        def rescale_next(index: jax.Array, carry: tuple) -> tuple:
            return _rescale_coordinate(index, ratios[index], *carry)

        return jax.lax.fori_loop(0, len(ratios), rescale_next, match_varying_axes(initial, primals))

    return jax.jvp(rescale_all, primals, tangents)


def _normalize_columns(factors: Factors, mask: jax.Array) -> Factors:
    def normalize_factor(factor: jax.Array, indicators: jax.Array) -> tuple[jax.Array, None]:
        squared_norms = jnp.sum((factor * indicators[None]) ** 2, axis=0)
        return factor / jnp.sqrt(replace_zeros(squared_norms))[None], None

    indicators = [pad_vector(mask.astype(factors[0].dtype))] * len(factors)
    return _map_members(normalize_factor, factors, indicators)[0]


@dataclasses.dataclass(frozen=True)
class RescalableFullPreconditioner:
    """The exact Σ, with about d² elements per member. It is `Rescalable`."""

    def init(self, member_count: int, size: int, dtype: jnp.dtype) -> CurvatureState:
        state = FullPreconditioner().init(1, get_padded_size(size), dtype)
        return state._replace(factors=(state.factors[0],) * member_count)

    def update(
        self, state: CurvatureState, vector: jax.Array, gains: jax.Array
    ) -> tuple[CurvatureState, tuple]:
        inputs = [(pad_vector(vector), gain) for gain in gains]
        factors, directions = _map_members(
            lambda factor, pair: update_factors(factor, *pair), state.factors, inputs
        )
        return state._replace(factors=factors), tuple(x[: len(vector)] for x in directions)

    def rescale(
        self, state: CurvatureState, points: Points, ratios: jax.Array
    ) -> tuple[CurvatureState, Points]:
        factors, points = _rescale_coordinates(ratios, state.factors, points)
        return state._replace(factors=factors), points

    def forget(self, state: CurvatureState, mask: jax.Array) -> CurvatureState:
        factors = control_flow.apply_if(_normalize_columns, jnp.any(mask), state.factors, mask)
        return state._replace(factors=factors)
