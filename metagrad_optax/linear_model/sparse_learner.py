"""`metagrad(rank=0)` for a linear model on sparse rows, at a cost proportional to the non-zeros."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from metagrad_optax.algorithms.metagrad import tabular
from metagrad_optax.linear_model import sparse_loop, sparse_program
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.slot_table import SlotTable
from metagrad_optax.linear_model.sparse_loop import (
    INTERCEPT_SLOT,
    ORIGIN,
    RESERVED_SLOT_COUNT,
    SUM_CORRECTION,
    SparseGlobalState,
)
from metagrad_optax.linear_model.sparse_rows import (
    MAX_BATCHED_ROW_LENGTH,
    BlockCapacity,
    SparseRows,
)
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.linear_model.versioned_array import VersionedArray
from metagrad_optax.serialization import metagrad_format_2, records
from metagrad_optax.serialization.results import register_result_type
from metagrad_optax.serialization.states import upgrade_state
from metagrad_optax.streaming import compilation, devices, finite
from metagrad_optax.streaming.batching import pad_rows
from metagrad_optax.streaming.errors import DivergenceError
from metagrad_optax.streaming.result import RoundLog

# Sparse rows with more columns than this use `SparseLearner`, unless a `rank` is given.
MAX_DENSE_COLUMNS = 512
# The cells per call of a function of all cells.
CELL_BATCH_SIZE = 2**13


@register_result_type("sparse_state")
class SparseState(NamedTuple):
    """All that a `SparseLearner` has learned. Its size is proportional to the columns seen.

    Attributes:
        columns: The column of each slot after the reserved ones.
        cells: The contents of the slots.
        global_state: The state that belongs to no column.
        averaged_round_count: The number of rounds in the weights' running sum.
        cumulative_penalty: The sum over all rounds of α times the sample weight.
        applied_penalties: For each slot, `cumulative_penalty` at its last update.
    """

    columns: np.ndarray
    cells: np.ndarray
    global_state: SparseGlobalState
    averaged_round_count: int
    cumulative_penalty: float
    applied_penalties: np.ndarray


class _BlockUpdate(NamedTuple):
    """The values that a block of rows changes."""

    slots: np.ndarray
    result: sparse_program.BlockResult
    applied_penalties: np.ndarray
    cumulative_penalty: float


def is_wide_sparse(X: Any) -> bool:
    return sparse.issparse(X) and X.shape[1] > MAX_DENSE_COLUMNS


@functools.cache
def _compile_conversion(track: bool) -> Callable[..., Any]:
    return compilation.jit_on_cpu(functools.partial(sparse_loop.convert_tracking, track))


@functools.cache
def _compile_restart() -> Callable[..., Any]:
    return compilation.jit_on_cpu(sparse_loop.restart_cells)


class SparseLearner:
    """The learner of a `LinearModel`, and of `run_linear`, on sparse rows.

    The penalty is lazy: when a column appears, it receives the penalty of all rounds since its
    previous appearance.

    Attributes:
        packed_state: The `global_state` as one array, which is never modified in place.
        min_cell_count: The size to which a row that is learned alone is padded at least. A large
            one compiles fewer loops, but rounds differently from a batch.
    """

    min_cell_count = 0

    def __init__(
        self,
        feature_count: int,
        output_shape: tuple[int, ...],
        fit_intercept: bool,
        track: bool,
        dtype: Any = np.float32,
    ) -> None:
        self.output_shape, self.fit_intercept, self.track = output_shape, fit_intercept, track
        self.dtype = np.dtype(dtype)
        slot_shape = (*output_shape, sparse_loop.get_cell_size(track))
        self.table = SlotTable.make_empty(feature_count, slot_shape, dtype)
        self._reset_global_state()
        self.averaged_round_count, self.cumulative_penalty, self.max_row_length = 0, 0.0, 0

    def _reset_global_state(self) -> None:
        self.state_config = sparse_program.StateConfig(self.track, self.dtype)
        self.layout, self.packed_state = sparse_program.init_global_state(self.state_config)

    @property
    def global_state(self) -> SparseGlobalState:
        return self.layout.unpack(self.packed_state)

    def fork(self) -> Self:
        """Return a copy that may learn without affecting this learner."""
        fork = copy_shallow(self)
        fork.table = self.table.fork()
        return fork

    def take_snapshot(self) -> Self:
        """Return a copy that this learner's updates do not affect, until the next snapshot."""
        snapshot = copy_shallow(self)
        self.table = self.table.fork()
        return snapshot

    def select_loop(self, X: Any) -> None:
        """Choose one compiled loop for the rows `X`, however they are then split into calls."""
        if X.shape[0] == 1:
            self.max_row_length = 0
            return
        lengths = np.diff(X.indptr) if sparse.issparse(X) else np.count_nonzero(X, axis=1)
        lengths = lengths[lengths < MAX_BATCHED_ROW_LENGTH] + self.fit_intercept
        # It never falls from one batch to the next, so that few loops are compiled.
        self.max_row_length = int(lengths.max(initial=max(self.max_row_length, 1)))

    def learn_rows(
        self, X: Any, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> np.ndarray:
        """Learn from each row in order, and return the weighted losses."""
        logs = self.learn_blocks(X, y, sample_weight, objective.alpha * sample_weight, objective)
        return np.concatenate([log.losses for log in logs], dtype=float)

    def learn_blocks(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray,
        decays: np.ndarray,
        objective: Objective,
    ) -> Iterator[RoundLog]:
        """Learn from canonical CSR rows, and yield the log of each completed block.

        `decays` is the penalty strength of each round.

        Raises:
            DivergenceError: At a row that overflows, after learning the rows before it.
        """
        slots = self.table.allocate_slots(X.indices)
        rows = SparseRows(X.indptr, slots, X.data, y, sample_weight, decays)
        class_count = math.prod(self.output_shape)
        blocks = rows.split_blocks(
            class_count, self.fit_intercept, self.max_row_length, self.min_cell_count
        )
        for start, stop, capacity in blocks:
            while start < stop:  # A restart interrupts the block.
                run_prefix = functools.partial(
                    self._compute_update, rows, capacity, objective, start
                )
                update, row_count = finite.run_finite_prefix(run_prefix, stop - start)
                if update is None:
                    raise DivergenceError(start)
                self._apply_update(update)
                is_restart_due = (
                    self.layout.fields.learner.detector.pending_rise.view(self.packed_state) > 0
                )
                if is_restart_due:
                    self._convert_cells(_compile_restart(), self.track)
                yield update.result.log
                if start + row_count < stop and not is_restart_due:
                    raise DivergenceError(start + row_count)
                start += len(update.result.log.losses)

    def _compute_update(
        self,
        rows: SparseRows,
        capacity: BlockCapacity,
        objective: Objective,
        start: int,
        row_count: int,
    ) -> _BlockUpdate | None:
        """Return the update for `row_count` rows from `start`, or None if it is not finite.

        It covers fewer rows if one of them calls for a restart.
        """
        block_rows = rows.slice_rows(start, start + row_count)
        slots, block_rows = block_rows.renumber_slots(self.table.slot_count)
        penalties, cumulative_penalty, applied_penalties = block_rows.compute_lazy_penalties(
            self.cumulative_penalty, self.table.applied_penalties.read()[slots]
        )
        all_cells = self.table.cells.read()
        cells = np.zeros(
            (RESERVED_SLOT_COUNT + capacity.entry_count, *all_cells.shape[1:]), self.dtype
        )
        all_cells.take(slots, axis=0, out=cells[: len(slots)], mode="clip")
        state = cells, self.packed_state
        result = sparse_program.run_block(
            self.state_config, capacity, self.fit_intercept, objective, state, block_rows, penalties
        )
        learned_count = len(result.log.losses)
        if learned_count < row_count:  # The penalties above include the rows that were not learned.
            return self._compute_update(rows, capacity, objective, start, learned_count)
        if not result.is_finite:
            return None
        return _BlockUpdate(slots, result, applied_penalties, cumulative_penalty)

    def _apply_update(self, update: _BlockUpdate) -> None:
        slots, result, applied_penalties, self.cumulative_penalty = update
        self.table.cells.write(slots, result.cells[: len(slots)])
        if self.cumulative_penalty:
            self.table.applied_penalties.write(slots, applied_penalties)
        self.packed_state = result.packed_state
        self.averaged_round_count += len(result.log.losses)

    def get_weights(self, columns: Any = None, average: bool = False) -> tuple[np.ndarray, Any]:
        """Return the coefficients, with a row for each of `columns`, and the intercept."""
        if columns is not None:
            slots = np.concatenate([self.table.find_slots(columns), [INTERCEPT_SLOT]])
            weights = self._read_slots(slots, average)
            return weights[:-1], weights[-1]
        weights = self._read_slots(np.arange(self.table.slot_count), average)
        coefficients = np.zeros((self.table.feature_count, *self.output_shape))
        coefficients[self.table.get_columns()] = weights[RESERVED_SLOT_COUNT:]
        return coefficients, weights[INTERCEPT_SLOT]

    def _map_slots(self, function: Callable[[np.ndarray], Any], slots: np.ndarray) -> np.ndarray:
        """Return `function` of the cells of `slots`, in float64, computed a batch at a time."""
        if len(slots) > self.table.slot_count:
            return self._map_slots(function, np.arange(self.table.slot_count))[slots]
        cells = self.table.cells.read()
        step = max(CELL_BATCH_SIZE // math.prod(self.output_shape), 1)
        batches = (slots[start : start + step] for start in range(0, max(len(slots), 1), step))
        return np.concatenate([function(cells.take(x, axis=0)) for x in batches], dtype=float)

    def _read_slots(self, slots: np.ndarray, average: bool) -> np.ndarray:
        """Return the weights in `slots`, or their means over the running sum."""
        count, fields = self.averaged_round_count if average else 0, self.layout.fields
        field = fields.coefficient_sum if count else fields.learner.mixture.coefficients
        coefficients = field.view(self.packed_state).ravel()

        def compute_weights(cells: np.ndarray) -> np.ndarray:
            offsets = tabular.combine_line_vectors(cells[..., :ORIGIN], coefficients)
            if count:
                offsets = (offsets + cells[..., SUM_CORRECTION]) / count
            return cells[..., ORIGIN] + offsets

        return self._map_slots(compute_weights, slots)

    def get_thresholds(self, columns: np.ndarray) -> np.ndarray:
        """Return the magnitude to which each column is clipped: infinity if it is unseen."""

        def compute_thresholds(cells: np.ndarray) -> np.ndarray:
            cells = cells if self.output_shape else cells[:, None]
            has_origin = cells[..., ORIGIN].any(axis=1, keepdims=True)
            scaling = tabular.get_scaling(cells)
            thresholds = sparse_loop.compute_thresholds(scaling, has_origin).max(axis=1)
            return np.where(thresholds > 0, thresholds, np.inf)

        return self._map_slots(compute_thresholds, self.table.find_slots(columns))

    def set_weights(self, columns: np.ndarray, coefficients: np.ndarray, intercept: Any) -> None:
        """Overwrite weights. The optimizer keeps such a change, and continues from it."""
        slots = np.append(self.table.allocate_slots(columns), [INTERCEPT_SLOT])
        weights = np.concatenate([coefficients, np.asarray(intercept)[None]])
        cells = self.table.cells.read()[slots]
        cells[..., ORIGIN] += weights - self._read_slots(slots, average=False)
        self.table.cells.write(slots, cells)

    def reset_average(self) -> None:
        cells = self.table.cells.read().copy()
        cells[..., SUM_CORRECTION] = 0
        self.table.cells, self.averaged_round_count = VersionedArray(cells), 0
        learner_state = self.global_state.learner
        self._reset_global_state()
        self.packed_state = self.layout.pack_on_host(
            self.global_state._replace(learner=learner_state)
        )

    def set_tracking(self, track: bool) -> None:
        self._convert_cells(_compile_conversion(track), track)
        self.averaged_round_count = 0

    def _convert_cells(self, program: Callable[..., Any], track: bool) -> None:
        """Replace all cells and the global state by `program(cells, global_state)`."""
        cell_size, old_cells = sparse_loop.get_cell_size(track), self.table.cells.read()
        new_cells = np.zeros((*old_cells.shape[:-1], cell_size), self.dtype)
        source, target = (
            old_cells.reshape(-1, old_cells.shape[-1]),
            new_cells.reshape(-1, cell_size),
        )
        for start in range(
            0, self.table.slot_count * math.prod(self.output_shape), CELL_BATCH_SIZE
        ):
            part = source[start : start + CELL_BATCH_SIZE]
            padded = pad_rows(part, CELL_BATCH_SIZE, self.dtype)
            converted, global_state = program(padded, self.global_state)
            target[start : start + CELL_BATCH_SIZE] = np.asarray(converted)[: len(part)]
        self.table.cells, self.track = VersionedArray(new_cells), track
        self._reset_global_state()
        self.packed_state = self.layout.pack_on_host(global_state)

    def resize(self, feature_count: int, output_shape: tuple[int, ...]) -> None:
        """Add features or classes. A binary model's score becomes that of the second class."""
        state = self.export_state()
        cells = state.cells
        if output_shape != self.output_shape:
            slot_shape = (*output_shape, cells.shape[-1])
            SlotTable.check_size(len(cells), slot_shape)
            cells = np.zeros((len(cells), *slot_shape), self.dtype)
            cells[:, slice(*self.output_shape) if self.output_shape else 1] = state.cells
        self.table = SlotTable(feature_count, state.columns, cells, state.applied_penalties)
        self.output_shape = output_shape

    def export_state(self) -> SparseState:
        """Return the state, in arrays that the learner does not share."""
        table = self.table
        return SparseState(
            columns=table.get_columns().copy(),
            cells=table.cells.read()[: table.slot_count].copy(),
            global_state=self.layout.unpack(self.packed_state.copy()),
            averaged_round_count=self.averaged_round_count,
            cumulative_penalty=self.cumulative_penalty,
            applied_penalties=table.applied_penalties.read()[: table.slot_count].copy(),
        )

    def load_state(self, state: SparseState) -> None:
        """Copy in a state, whose `global_state` may be a record or in an earlier format."""
        cells, applied_penalties = np.array(state.cells), np.array(state.applied_penalties)
        if metagrad_format_2.is_outdated(state.global_state):
            cells = metagrad_format_2.upgrade_cells(cells)
        self.table = SlotTable(self.table.feature_count, state.columns, cells, applied_penalties)
        self.averaged_round_count = int(state.averaged_round_count)
        self.cumulative_penalty = float(state.cumulative_penalty)
        global_state = state.global_state
        saved_structure: Any = jax.tree.structure(global_state)
        if saved_structure != jax.tree.structure(self.global_state):
            global_state = devices.call_on_cpu(upgrade_state, global_state, self.global_state)
        self.packed_state = self.layout.pack_on_host(global_state)

    def to_record(self) -> dict[str, Any]:
        return records.to_record(self.export_state())

    def load_record(self, record: dict[str, Any]) -> None:
        self.load_state(SparseState(**record))
