"""Migrates the state of `metagrad()` from format 2.

The slaves, the master and the scales are kept. Format 2 had no restarts, and computed the floor's
decay from the round count.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import averages, change_detection
from metagrad_optax.algorithms.metagrad.flat import FlatLearnerState
from metagrad_optax.algorithms.metagrad.leafwise import LeafwiseLearnerState
from metagrad_optax.algorithms.metagrad.states import GlobalState
from metagrad_optax.serialization import records
from metagrad_optax.serialization.fields import convert_fields
from metagrad_optax.serialization.records import Record

NEW_FIELDS = ("loss_baseline", "detector", "restart_step")
# The reductions of the floor that each round made in format 2.
FLOOR_DECAY = 0.125 / math.log(8)
# The index of the counters among a sparse cell's values, and among the table's columns.
COUNTERS_COLUMN = 1


def _lacks_new_fields(record: Record) -> bool:
    return isinstance(record, dict) and not any(name in record for name in NEW_FIELDS)


def needs_upgrade(record: Record, like: Any) -> bool:
    if isinstance(like, FlatLearnerState | LeafwiseLearnerState):
        return _lacks_new_fields(record.get("global_state"))
    return isinstance(like, GlobalState) and _lacks_new_fields(record)


def is_outdated(sparse_global_state: Any) -> bool:
    """Returns whether a sparse learner's global state, or its record, is in format 2."""
    return _lacks_new_fields(records.to_record(sparse_global_state).get("learner"))


def limit_counts(signed_counts: Any) -> Any:
    """Returns the counts as `packed_counters`. The sign has the same meaning in both."""
    return signed_counts.clip(-averages.MAX_WINDOW, averages.MAX_WINDOW)


def upgrade_cells(cells: np.ndarray) -> np.ndarray:
    cells = cells.copy()
    cells[..., COUNTERS_COLUMN] = limit_counts(cells[..., COUNTERS_COLUMN])
    return cells


def fill_new_fields(state: GlobalState) -> GlobalState:
    """Returns `state` with no baseline, and a detector that allows for events rare in its run."""
    baseline, detector = jax.tree.map(jnp.zeros_like, (state.loss_baseline, state.detector))
    round_count = jnp.asarray(state.loss_statistics.round_count, detector.timeout.dtype)
    timeout = jnp.clip(round_count, change_detection.MIN_TIMEOUT, averages.MAX_WINDOW)
    return state._replace(
        loss_statistics=state.loss_statistics._replace(round_count=round_count.astype(jnp.int32)),
        loss_baseline=baseline._replace(min_loss_slope=jnp.sign(round_count)),
        detector=detector._replace(timeout=timeout),
        restart_step=0 * timeout,
    )


def _restore_global_state(record: Record, like: GlobalState) -> GlobalState:
    record = record | records.to_record({name: getattr(like, name) for name in NEW_FIELDS})
    return fill_new_fields(records.restore(record, like, migrate=convert_fields))


def _add_floor_decay(state: GlobalState, statistics: Any) -> Any:
    """Returns the gradient statistics with the floor's decay counted among its reductions."""
    decay = FLOOR_DECAY * state.started_at_zero * state.loss_statistics.round_count
    reductions = jax.tree.map(lambda x: x + decay, statistics.floor_reductions)
    return statistics._replace(floor_reductions=reductions)


def upgrade(record: Record, like: Any) -> Any:
    """Returns the current state for the format 2 `record` of a learner or of its global state."""
    if isinstance(like, GlobalState):
        return _restore_global_state(record, like)
    global_state = _restore_global_state(record["global_state"], like.global_state)
    record = record | {"global_state": records.to_record(global_state)}
    state = records.restore(record, like, "state.learner", convert_fields)
    if isinstance(state, FlatLearnerState):
        leaf = state.leaf_state
        statistics = _add_floor_decay(global_state, leaf.gradient_statistics)
        scaling = leaf.scaling._replace(packed_counters=limit_counts(leaf.scaling.packed_counters))
        leaf = leaf._replace(scaling=scaling, gradient_statistics=statistics)
        return state._replace(global_state=global_state, leaf_state=leaf)
    statistics = _add_floor_decay(global_state, state.gradient_statistics)
    columns = list(state.table_columns)
    columns[COUNTERS_COLUMN] = jax.tree.map(limit_counts, columns[COUNTERS_COLUMN])
    return LeafwiseLearnerState(global_state, tuple(columns), statistics)
