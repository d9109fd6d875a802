"""The diagonal families' state as a table, with a row for each parameter.

A parameter that has had no gradient has a row of zeros, and a round changes only the rows with a
non-zero gradient. So a sparse round can run on those rows alone.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import learner, states
from metagrad_optax.algorithms.metagrad.diagonal import DiagonalFamilies
from metagrad_optax.algorithms.metagrad.feature_scaling import ScalingState
from metagrad_optax.core.numerics import replace_zeros

# The columns are the fields of `ScalingState`, the curvature, and then the vectors of the lines.
_FIRST_LINE_COLUMN = len(ScalingState._fields) + 1


def get_column_count(track: bool) -> int:
    return _FIRST_LINE_COLUMN + 2 * len(DiagonalFamilies(track).members)


def from_columns(
    columns: Sequence[jax.Array] | jax.Array, gradient_statistics: Any = None
) -> states.LeafState:
    *scaling, curvature = columns[:_FIRST_LINE_COLUMN]
    lines = tuple(itertools.batched(columns[_FIRST_LINE_COLUMN:], 2))
    return states.LeafState(ScalingState(*scaling), gradient_statistics, lines, curvature)


def to_columns(leaf: states.LeafState) -> list[jax.Array]:
    return [*leaf.scaling, leaf.curvature, *jax.tree.leaves(leaf.slave_lines)]


def init_global_state(track: bool, dtype: jnp.dtype) -> states.GlobalState:
    return states.init_global_state(DiagonalFamilies(track), dtype)


def get_line_vectors(leaf: states.LeafState) -> list[jax.Array]:
    """Returns the vectors whose sum, weighted by `get_coefficients`, is the master's offset."""
    scales = replace_zeros(leaf.scaling.feature_scales)
    return [vector / scales for vector in to_columns(leaf)[_FIRST_LINE_COLUMN:]]


def combine_line_vectors(table: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Returns the weighted sum of `get_line_vectors`, for a host array with the columns last."""
    scales = get_scaling(table).feature_scales
    return (table[..., _FIRST_LINE_COLUMN:] * coefficients).sum(axis=-1) / (scales + (scales == 0))


def get_scaling(table: np.ndarray) -> ScalingState:
    """Returns the feature scales' state in a host array with the columns last."""
    fields: Any = (table[..., index] for index in range(len(ScalingState._fields)))
    return ScalingState(*fields)


def get_coefficients(global_state: states.GlobalState) -> jax.Array:
    return global_state.mixture.coefficients.ravel()


def update_rows(
    track: bool,
    global_state: states.GlobalState,
    leaf: states.LeafState,
    offset: jax.Array,
    gradient: jax.Array,
    value: jax.Array,
    features: jax.Array,
) -> tuple[states.GlobalState, states.LeafState]:
    """Runs one round of `metagrad(rank=0)` with a zero origin, on any subset of the rows.

    `offset` is the point played. If `restart.is_pending` afterwards, the caller must restart all
    rows before the next round.
    """
    inputs = states.StepInputs([gradient], value, [features], [offset], [jnp.zeros_like(value)])
    global_state, (leaf,) = learner.update(DiagonalFamilies(track), global_state, [leaf], inputs)
    return global_state, leaf
