"""Serves weights for sparse rows, at a cost proportional to the non-zeros.

The candidates are the first three of `serving.dense`. The others change every weight in each round.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import change_detection
from metagrad_optax.linear_model.losses import Loss
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving import mixture, schedule
from metagrad_optax.linear_model.serving.frozen import FrozenCandidates
from metagrad_optax.linear_model.serving.schedule import ServingOptions
from metagrad_optax.linear_model.slot_table import SlotTable
from metagrad_optax.linear_model.sparse_learner import SparseLearner
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.serialization import records
from metagrad_optax.streaming import compilation, conversion, loop
from metagrad_optax.streaming.batching import pad_rows, slice_rows
from metagrad_optax.streaming.errors import DivergenceError
from metagrad_optax.streaming.result import RoundLog

# The rows per compiled update of the mixture, and the most that are learned between checkpoints.
MIXTURE_BLOCK_SIZE, MAX_SEGMENT_ROWS = 128, 2**13


@functools.cache
def _init_mixture(
    candidate_count: int, calibrates: bool, dtype: np.dtype
) -> mixture.CandidateMixture:
    program = compilation.jit_on_cpu(lambda: mixture.init(1, candidate_count, calibrates, dtype))
    return jax.device_get(program())


@functools.cache
def _compile_start_row() -> Callable[..., Any]:
    return compilation.jit_on_cpu(schedule.start_row)


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_mixture_update(loss: Loss) -> Callable[..., Any]:
    """Return a function that updates the mixture on padded rows, and logs the served scores."""

    def run_block(state: Any, scalars: jax.Array, rows: tuple, row_count: jax.Array) -> Any:
        objective = Objective(loss, *scalars)

        def run_row(index: jax.Array, carry: tuple) -> tuple:
            scores, served, target, sample_weight = loop.get_entry(rows, index)
            state = mixture.start_row(carry[0])[0]
            mixed = state.frozen.mix(scores) + state.frozen.offset
            served = jnp.where(state.schedule.horizon == 1, mixed, served)
            log = RoundLog(sample_weight * objective.compute_loss(served, target), served)
            state = mixture.update(state, objective, scores, target, sample_weight)
            return state, loop.set_entry(carry[1], index, log)

        carry = state, RoundLog(rows[2], rows[1])
        return jax.lax.fori_loop(jnp.zeros_like(row_count), row_count, run_row, carry)

    return compilation.jit_on_cpu(run_block, single_kernel=True)


def _learn_prefix(
    learner: SparseLearner, rows: tuple, row_count: int, objective: Objective
) -> tuple[list[RoundLog], int]:
    """Learn up to `row_count` rows. Return the logs, and the rows learned before any overflow."""
    logs: list[RoundLog] = []
    X, y, sample_weight, decays = (
        rows if row_count == len(rows[1]) else slice_rows(rows, 0, row_count)
    )
    try:
        for log in SparseLearner.learn_blocks(learner, X, y, sample_weight, decays, objective):
            logs.append(log)
    except DivergenceError as error:
        return logs, error.row
    return logs, row_count


def _concatenate_logs(logs: list[RoundLog]) -> RoundLog:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *logs)


class ServingSparseLearner(SparseLearner):
    """A `SparseLearner` that can serve a mixture. Until `set_serving`, it serves its own weights.

    Attributes:
        serving_options: The argument of `set_serving`.
        mixture: The candidates' loss statistics and their combination.
        steady: The learner that does not track, unless that is this one.
        frozen: The candidates that are scored on the current rows, or None between two freezes.
        block_frozen: The candidates at the start of the block, or None between two blocks.
        cleared_restart_count: The steady learner's restart count when `mixture` was last cleared.
    """

    serving_options: ServingOptions | None = None
    mixture: Any = None
    steady: SparseLearner | None = None
    frozen: Any = None
    block_frozen: Any = None
    cleared_restart_count: float = 0.0

    def fork(self) -> Self:
        fork = super().fork()
        fork.steady = self.steady and self.steady.fork()
        return fork

    def take_snapshot(self) -> Self:
        steady = self.steady and self.steady.take_snapshot()
        snapshot = super().take_snapshot()
        snapshot.steady = steady
        return snapshot

    def select_loop(self, X: Any) -> None:
        super().select_loop(X)
        if self.steady:
            self.steady.max_row_length = self.max_row_length

    def _make_learner(self, track: bool) -> SparseLearner:
        shape = self.table.feature_count, self.output_shape
        return SparseLearner(*shape, self.fit_intercept, track, self.dtype)

    def set_serving(self, options: ServingOptions | None) -> None:
        """Start, change or stop serving a mixture. A new horizon keeps the statistics so far."""
        previous, self.serving_options = self.serving_options, options
        if options is None:
            self.mixture = self.steady = self.frozen = self.block_frozen = None
            return
        if previous is None or previous.calibrates != options.calibrates:
            self.mixture = _init_mixture(2 + self.track, options.calibrates, self.dtype)
            self.frozen = self.block_frozen = None
        if previous is None and self.track:
            self.steady = self._make_learner(track=True)
            self.steady.load_state(self.export_state())
            self.steady.set_tracking(False)
            self.steady.max_row_length = self.max_row_length
        self._update_schedule(horizon=schedule.convert_horizon(options.horizon))
        if options.horizon == 1:
            self.end_block()

    def _update_schedule(self, **fields: Any) -> None:
        self.mixture = self.mixture._replace(schedule=self.mixture.schedule._replace(**fields))

    def end_block(self) -> None:
        """Make the next row start a block."""
        if self.serving_options:
            self._update_schedule(block_rows_left=np.int32(0))
            self.frozen = self.block_frozen = None

    def _get_learners(self) -> list[SparseLearner]:
        return [self, self.steady] if self.steady else [self]

    def _read_frozen(self, columns: Any, global_states: Any, tables: Any = ()) -> tuple[Any, Any]:
        """Implement `CandidateReader`. The tables default to the current ones."""
        learners = list(map(copy_shallow, self._get_learners()))
        for learner, table in zip(learners, tables, strict=False):
            learner.table = table
        for learner, state in zip(learners, global_states, strict=True):
            learner.packed_state, learner.averaged_round_count = state
        return self._read_candidates(learners, columns)[0], learners[0].get_thresholds(columns)

    def _read_candidates(self, learners: list[SparseLearner], columns: Any) -> tuple[Any, Any]:
        """Return the candidates' coefficients, along the second axis, and their intercepts."""
        # One row ahead, the candidates are scored by the learners' logs, which have no mean.
        sources = [(learners[0], False), (learners[-1], self.mixture.schedule.horizon > 1)]
        sources += [(learner, False) for learner in learners[1:]]
        coefficients, intercepts = zip(
            *(SparseLearner.get_weights(x, columns, average) for x, average in sources), strict=True
        )
        return np.stack(coefficients, axis=1), np.stack(intercepts)

    def _freeze_candidates(self, columns: np.ndarray) -> FrozenCandidates:
        states = [(x.packed_state, x.averaged_round_count) for x in self._get_learners()]
        coefficients, intercepts = self._read_candidates(self._get_learners(), columns)
        fields = coefficients, self.get_thresholds(columns), intercepts, self.mixture.current
        return FrozenCandidates(states, columns, *fields)

    def _copy_all_columns(self, frozen: FrozenCandidates, tables: Any = ()) -> FrozenCandidates:
        read = functools.partial(self._read_frozen, tables=tables)
        frozen = frozen.copy_columns(np.sort(self.table.get_columns()), read)
        return frozen._replace(global_states=None)

    def _preserve_frozen(self, tables: list[SlotTable]) -> None:
        """Finish copying from the earlier `tables` if a learner has replaced all of its cells."""
        pairs = zip(tables, self._get_learners(), strict=True)
        if any(table.cells is not learner.table.cells for table, learner in pairs):
            self.frozen, self.block_frozen = (
                frozen and self._copy_all_columns(frozen, tables)
                for frozen in (self.frozen, self.block_frozen)
            )

    def learn_blocks(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray,
        decays: np.ndarray,
        objective: Objective,
    ) -> Iterator[RoundLog]:
        if self.serving_options is None:
            yield from super().learn_blocks(X, y, sample_weight, decays, objective)
            return
        if self.steady:
            self.steady.min_cell_count = self.min_cell_count
        start, rows = 0, (X, y, sample_weight, decays)
        while start < len(y):
            row_count = min(len(y) - start, MAX_SEGMENT_ROWS)
            if self.serving_options.horizon > 1:
                position = _compile_start_row()(self.mixture.schedule)[0]
                row_count = min(row_count, int(position.frozen_rows_left))
            segment = rows if row_count == len(y) else slice_rows(rows, start, start + row_count)
            try:
                yield from self._learn_segment(segment, objective)
            except DivergenceError as error:
                raise DivergenceError(start + error.row) from None
            start += row_count

    def _score_frozen(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the frozen candidates' scores and the served scores, before learning `X`."""
        columns = conversion.find_unique_indices(X.indices)
        is_shared = self.block_frozen is None or self.block_frozen is self.frozen
        if self.frozen is None:
            self.frozen = self._freeze_candidates(columns)
        else:
            self.frozen = self.frozen.copy_columns(columns, self._read_frozen)
        scores = block_scores = self.frozen.compute_scores(X)
        if is_shared:
            self.block_frozen = self.frozen
        else:
            self.block_frozen = self.block_frozen.copy_columns(columns, self._read_frozen)
            block_scores = self.block_frozen.compute_scores(X)
        combination = self.block_frozen.combination
        return scores, combination.mix(block_scores.swapaxes(0, 1)) + combination.offset

    def _learn_segment(self, rows: tuple, objective: Objective) -> Iterator[RoundLog]:
        """Learn rows that the same frozen candidates predict, and yield their log."""
        assert self.serving_options is not None
        X, y, sample_weight, _ = rows
        frozen_scores = self._score_frozen(X) if self.serving_options.horizon > 1 else None
        tables = [copy_shallow(learner.table) for learner in self._get_learners()]
        logs, row_count = _learn_prefix(self, rows, len(y), objective)
        steady_logs, steady_row_count = logs, row_count
        if self.steady and row_count:
            steady_logs, steady_row_count = _learn_prefix(self.steady, rows, row_count, objective)
        if not row_count or steady_row_count < row_count:
            raise DivergenceError(steady_row_count)
        log = _concatenate_logs(logs)
        if frozen_scores is None:
            scores = [log.predictions, *[_concatenate_logs(steady_logs).predictions] * 2]
            frozen_scores = np.stack(scores[: 2 + self.track], axis=1), log.predictions
        scored_rows = slice_rows((*frozen_scores, y, sample_weight), 0, row_count)
        served_log = self._update_mixture(scored_rows, objective)
        if self.serving_options.horizon > 1 and self.frozen is None:
            self._reset_obsolete_statistics()
        self._preserve_frozen(tables)
        yield served_log if self.serving_options.logs_served_loss else log
        if row_count < len(y):
            raise DivergenceError(row_count)

    def _reset_obsolete_statistics(self) -> None:
        """Discard the losses and the steady mean, once for each deep fall in the errors.

        Call it only between two freezes, which do not depend on the split into calls.
        """
        detector = self._get_learners()[-1].global_state.learner.detector
        restart_count = float(detector.restart_count)
        if restart_count != self.cleared_restart_count and change_detection.is_deep_fall(detector):
            zero, self.cleared_restart_count = self.dtype.type(0), restart_count
            self._update_schedule(block_count=zero, memory=zero)
            self.mixture = self.mixture._replace(loss_scale=zero)
            if self.steady:
                self.steady.reset_average()

    def _update_mixture(self, rows: tuple, objective: Objective) -> RoundLog:
        program, logs = _compile_mixture_update(objective.loss), []
        scalars = np.array(objective.get_scalars(), self.dtype)
        for start in range(0, len(rows[0]), MIXTURE_BLOCK_SIZE):
            block = slice_rows(rows, start, start + MIXTURE_BLOCK_SIZE)
            padded = tuple(pad_rows(array, MIXTURE_BLOCK_SIZE, self.dtype) for array in block)
            outputs = program(self.mixture, scalars, padded, np.int32(len(block[0])))
            self.mixture, log = jax.tree.map(np.asarray, outputs)
            logs.append(slice_rows(log, 0, len(block[0])))
        if not self.mixture.schedule.frozen_rows_left:
            self.frozen = None
        if not self.mixture.schedule.block_rows_left:
            self.end_block()
        return _concatenate_logs(logs)

    def get_weights(self, columns: Any = None, average: bool = False) -> tuple[np.ndarray, Any]:
        """Return the weights to serve, or with `average` the mean of this learner's own."""
        if average or self.serving_options is None:
            return super().get_weights(columns, average)
        coefficients, intercepts = self._read_candidates(self._get_learners(), columns)
        current = self.mixture.current
        return current.mix(coefficients.swapaxes(0, 1)), current.mix(intercepts) + current.offset

    def get_block_coefficients(self) -> np.ndarray:
        """Return the coefficients whose loss the next row logs."""
        if self.block_frozen is None:
            return self.get_weights()[0]
        frozen = self._copy_all_columns(self.block_frozen)
        coefficients = np.zeros((self.table.feature_count, *self.output_shape))
        coefficients[frozen.columns] = frozen.combination.mix(frozen.coefficients.swapaxes(0, 1))
        return coefficients

    def set_weights(self, columns: np.ndarray, coefficients: np.ndarray, intercept: Any) -> None:
        """Overwrite the served weights, by adding the same change to every candidate."""
        if self.serving_options is None:
            super().set_weights(columns, coefficients, intercept)
            return
        served_coefficients, served_intercept = self.get_weights(columns)
        changes = coefficients - served_coefficients, intercept - served_intercept
        for learner in self._get_learners():
            weights = map(np.add, SparseLearner.get_weights(learner, columns), changes)
            SparseLearner.set_weights(learner, columns, *weights)
        self.end_block()

    def resize(self, feature_count: int, output_shape: tuple[int, ...]) -> None:
        if output_shape != self.output_shape:
            self.end_block()
        for learner in self._get_learners():
            SparseLearner.resize(learner, feature_count, output_shape)

    def to_serving_record(self) -> dict[str, Any] | None:
        """Return the state beyond a `SparseLearner`'s, as dictionaries of arrays."""
        if self.serving_options is None:
            return None
        record = {"options": self.serving_options._asdict(), "mixture": self.mixture}
        record["cleared_restart_count"] = self.cleared_restart_count
        for name, frozen in (("frozen", self.frozen), ("block_frozen", self.block_frozen)):
            record[name] = frozen and self._copy_all_columns(frozen)
        return records.to_record(record | {"steady": self.steady and self.steady.to_record()})

    def load_serving_record(self, record: dict[str, Any] | None) -> None:
        if record is None:
            return
        self.serving_options = options = ServingOptions.from_record(record["options"])
        template = _init_mixture(2 + self.track, options.calibrates, self.dtype)
        self.mixture = jax.tree.map(np.asarray, records.restore(record["mixture"], template))
        self.cleared_restart_count = float(record["cleared_restart_count"])
        if self.track:
            self.steady = self._make_learner(track=False)
            self.steady.load_record(record["steady"])
        for name in {"frozen", "block_frozen"} & {*record}:
            fields = jax.tree.map(np.asarray, record[name])
            fields["combination"] = mixture.Combination(**fields["combination"])
            setattr(self, name, FrozenCandidates(None, **fields))
