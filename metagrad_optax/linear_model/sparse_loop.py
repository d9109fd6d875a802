"""The loop over sparse rows: gather a row's slots, update them, and scatter them back.

A table has a slot for each column, and a slot has a cell for each class. The loop works on a small
table with only the columns of one block of rows, so its code depends neither on the number of
columns nor on the number seen so far.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import feature_scaling, restart, tabular, tracking
from metagrad_optax.algorithms.metagrad.averages import CLIP_RATIO
from metagrad_optax.algorithms.metagrad.diagonal import DiagonalFamilies
from metagrad_optax.core.control_flow import materialize
from metagrad_optax.linear_model.losses import Loss
from metagrad_optax.linear_model.objective import Example, Objective
from metagrad_optax.serialization.results import register_result_type
from metagrad_optax.streaming import compilation, loop

# A cell holds the optimizer's values for one weight, and two more at these indices: the sum of the
# external changes to the weight, and the correction term of its running sum.
ORIGIN, SUM_CORRECTION = -2, -1
# Two slots are reserved. The first stays zero, and represents every column not yet seen.
UNSEEN_SLOT, INTERCEPT_SLOT, RESERVED_SLOT_COUNT = 0, 1, 2


@register_result_type("sparse_global_state")
class SparseGlobalState(NamedTuple):
    """The state that belongs to no column.

    Every weight is the product of its own line vectors with coefficients that all weights share.
    So its sum over all rounds is the product of those vectors with `coefficient_sum`, plus a
    correction for each change to the vectors.
    """

    learner: Any
    coefficient_sum: Any
    sum_error: Any


class SparseBlock(NamedTuple):
    """Padded CSR rows. `slots`, `values` and `decays` have an entry for each non-zero."""

    row_count: Any
    row_starts: Any
    slots: Any
    values: Any
    decays: Any
    targets: Any
    sample_weights: Any
    objective_scalars: Any


def get_cell_size(track: bool) -> int:
    return tabular.get_column_count(track) + 2


def _add_zero_sums(learner: Any) -> SparseGlobalState:
    zeros = jnp.zeros_like(tabular.get_coefficients(learner))
    return SparseGlobalState(learner, zeros, zeros)


def init_global_state(track: bool, dtype: Any) -> SparseGlobalState:
    return _add_zero_sums(tabular.init_global_state(track, dtype))


def convert_tracking(
    track: bool, cells: jax.Array, global_state: SparseGlobalState
) -> tuple[jax.Array, SparseGlobalState]:
    """Return the cells and the global state for a new `track`, with the running sum reset."""
    families = DiagonalFamilies(track)
    learner = tracking.convert_global_state(global_state.learner, families)
    leaf_state = tracking.convert_leaf_state(tabular.from_columns(cells.T[:ORIGIN]), families)
    origin = cells[:, ORIGIN]
    cells = jnp.stack([*tabular.to_columns(leaf_state), origin, 0 * origin], axis=1)
    return cells, _add_zero_sums(learner)


def restart_cells(
    cells: jax.Array, global_state: SparseGlobalState
) -> tuple[jax.Array, SparseGlobalState]:
    """Return the cells and the global state after a pending restart. No mean changes."""
    families = DiagonalFamilies(track=cells.shape[1] == get_cell_size(True))
    old_state = tabular.from_columns(cells.T[:ORIGIN])
    new_state = restart.gather_slaves(families, global_state.learner, old_state)
    changes = map(jnp.subtract, *map(tabular.get_line_vectors, (old_state, new_state)))
    correction = cells[:, SUM_CORRECTION] + _combine_vectors(changes, global_state.coefficient_sum)
    cells = jnp.stack([*tabular.to_columns(new_state), cells[:, ORIGIN], correction], axis=1)
    learner = restart.restart_global_state(families, global_state.learner)
    return cells, global_state._replace(learner=learner)


def _combine_vectors(vectors: Iterable[jax.Array], coefficients: jax.Array) -> Any:
    return sum(map(jnp.multiply, vectors, coefficients))


def compute_thresholds(scaling: feature_scaling.ScalingState, has_origin: Any) -> Any:
    """Return the magnitude to which each cell's feature is clipped, or 0, in JAX or NumPy.

    A weight that was set externally was not fitted to the few values that its cell has seen.
    """
    has_evidence = ~has_origin | (scaling.nonzero_counts >= feature_scaling.INITIAL_PERIOD)
    return has_evidence * feature_scaling.compute_thresholds(scaling)


def _gather_slots(table: jax.Array, slots: jax.Array, count: jax.Array) -> jax.Array:
    """Return the first `count` of `slots`, padded with zeros, with the axes reversed.

    An update vectorises only if each field is contiguous across the cells. XLA would eliminate the
    transpose of a gather by fusing it, but it cannot fuse a loop.
    """

    def gather_slot(index: jax.Array, gathered: jax.Array) -> jax.Array:
        slot = loop.get_entry(table, loop.get_entry(slots, index))
        return loop.set_entry(gathered, index, slot.T, -1)

    zeros = jnp.zeros((*table.shape[:0:-1], len(slots)), table.dtype)
    return jax.lax.fori_loop(jnp.zeros_like(count), count, gather_slot, zeros)


def _scatter_slots(
    table: jax.Array, slots: jax.Array, count: jax.Array, gathered: jax.Array
) -> jax.Array:
    def scatter_slot(index: jax.Array, table: jax.Array) -> jax.Array:
        slot = loop.get_entry(gathered, index, -1).T
        return loop.set_entry(table, loop.get_entry(slots, index), slot)

    return jax.lax.fori_loop(jnp.zeros_like(count), count, scatter_slot, table)


def _run_round(
    objective: Objective,
    global_state: SparseGlobalState,
    gathered: jax.Array,
    row: Example,
    decays: jax.Array,
) -> tuple[SparseGlobalState, jax.Array, tuple]:
    """Update `gathered`, the output of `_gather_slots` for the row's non-zeros."""
    fields = gathered.reshape(len(gathered), -1)
    old_state = tabular.from_columns(fields[:ORIGIN])
    coefficients = tabular.get_coefficients(global_state.learner)
    vectors = tabular.get_line_vectors(old_state)
    offset, origin = materialize(_combine_vectors(vectors, coefficients)), fields[ORIGIN]
    values = jnp.broadcast_to(row[0], gathered.shape[1:]).ravel()
    thresholds = compute_thresholds(old_state.scaling, origin != 0)
    weights = materialize(feature_scaling.shrink_outliers(thresholds, values, origin + offset))
    # Subtracting a large origin from an unchanged weight would round the offset.
    offset = jnp.where(weights == origin + offset, offset, weights - origin)
    weights = weights.reshape(gathered.shape[1:])
    value, gradient = materialize(jax.value_and_grad(objective)(weights, row, decays))
    features = objective.compute_features(weights, row, decays)
    track = len(gathered) == get_cell_size(True)
    learner, new_state = tabular.update_rows(
        track, global_state.learner, old_state, offset, gradient.ravel(), value, features.ravel()
    )
    total, error = loop.add_compensated(
        global_state.coefficient_sum, global_state.sum_error, coefficients
    )
    # A weight that was fitted to far smaller values is discarded from the running sum.
    old_scales = old_state.scaling.feature_scales
    has_jumped = (new_state.scaling.feature_scales > CLIP_RATIO * old_scales) & (old_scales > 0)
    kept = [jnp.where(has_jumped, 0, array) for array in (fields[SUM_CORRECTION], *vectors)]
    changes = map(jnp.subtract, kept[1:], tabular.get_line_vectors(new_state))
    correction = kept[0] + _combine_vectors(changes, total)
    fields = jnp.stack([*tabular.to_columns(new_state), fields[ORIGIN], correction])
    log = objective.evaluate_row(weights, row)
    return SparseGlobalState(learner, total, error), fields.reshape(gathered.shape), log


def run_block(
    loss: Loss,
    fit_intercept: bool,
    widths: tuple[int, ...],
    fuse: compilation.Decorator,
    table: jax.Array,
    global_state: SparseGlobalState,
    block: SparseBlock,
) -> Any:
    """Return the number of rows learned, the new `table` and `global_state`, and the log.

    It stops early if a restart is due. Each row is padded to the first of `widths` that holds it.
    That depends on the row alone, so the run does not depend on the split into blocks.
    """
    objective = Objective(loss, *block.objective_scalars)
    lengths = jnp.diff(block.row_starts) + fit_intercept

    def has_next_row(carry: tuple) -> jax.Array:
        return (carry[0] < block.row_count) & ~restart.is_pending(carry[2].learner)

    def fits_next_row(previous_width: int, width: int, carry: tuple) -> jax.Array:
        length = loop.get_entry(lengths, carry[0])
        return has_next_row(carry) & (previous_width < length) & (length <= width)

    def run_row(width: int, carry: tuple) -> tuple:
        index, table, global_state, logs = carry
        start, length = loop.get_entry((block.row_starts, lengths), index)
        positions = jnp.arange(width, dtype=length.dtype)

        def slice_row(entries: jax.Array, intercept_entry: int) -> jax.Array:
            entries = jax.lax.dynamic_slice_in_dim(
                entries, start, width, allow_negative_indices=False
            )
            if fit_intercept:
                entries = jnp.where(positions == length - 1, intercept_entry, entries)
            return jnp.where(positions < length, entries, 0)

        slots = slice_row(block.slots, INTERCEPT_SLOT)
        target, sample_weight = loop.get_entry((block.targets, block.sample_weights), index)
        row = slice_row(block.values, 1), target, sample_weight
        gathered = _gather_slots(table, slots, length)
        global_state, gathered, log = _run_round(
            objective, global_state, gathered, row, slice_row(block.decays, 0)
        )
        table = _scatter_slots(table, slots, length, gathered)
        return index + 1, table, global_state, loop.set_entry(logs, index, log)

    def run_rows_of_width(previous_width: int, width: int, carry: tuple) -> tuple:
        condition = functools.partial(fits_next_row, previous_width, width)
        return jax.lax.while_loop(condition, functools.partial(run_row, width), carry)

    def run_each_width(carry: tuple) -> tuple:
        # One kernel per width, since XLA compiles separate kernels in parallel.
        for bounds in zip((-1, *widths), widths, strict=False):
            carry = fuse(functools.partial(run_rows_of_width, *bounds))(carry)
        return carry

    scores = jnp.zeros((len(lengths), *table.shape[1:-1]), table.dtype)
    logs = jnp.zeros_like(block.targets), scores
    carry = jnp.zeros_like(block.row_count), table, global_state, logs
    return jax.lax.while_loop(has_next_row, run_each_width, carry)
