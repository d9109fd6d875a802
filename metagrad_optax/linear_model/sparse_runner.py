"""Connects `run_linear` to `SparseLearner`, and computes the regret and the history on the host."""

import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving.sparse import ServingSparseLearner
from metagrad_optax.linear_model.slot_table import check_element_count
from metagrad_optax.linear_model.sparse_learner import SparseState
from metagrad_optax.serialization.results import register_result_type
from metagrad_optax.streaming import batching, conversion, errors, finite, loop
from metagrad_optax.streaming.result import LogChain, Result, RoundLog, build_result, unroll_logs


@register_result_type("sparse_carry")
class SparseCarry(NamedTuple):
    """`Result.end` for a run over sparse rows. Dense weights are computed only on request."""

    state: SparseState
    feature_count: int
    track: bool
    serving: dict[str, Any] | None = None

    def make_learner(self) -> ServingSparseLearner:
        cells, track = self.state.cells, bool(self.track)
        learner = ServingSparseLearner(
            int(self.feature_count), cells.shape[1:-1], False, track, cells.dtype
        )
        learner.load_state(self.state)
        learner.load_serving_record(self.serving)
        return learner

    def get_served_params(self) -> jax.Array:
        return jax.device_put(_get_params(self.make_learner()))

    def compute_average(self, round_count: int) -> jax.Array:
        return jax.device_put(_get_params(self.make_learner(), average=True))


def _get_params(learner: ServingSparseLearner, average: bool = False) -> np.ndarray:
    return learner.get_weights(None, average)[0].T.astype(learner.dtype)


class _SparseCheckpoint(NamedTuple):
    """The run after a block. It is replaced in one assignment, which makes it interrupt-safe."""

    learner: ServingSparseLearner
    row_count: int = 0
    logs: LogChain | None = None


class SparseRunner:
    """Continues a run of `round_count` rounds with `learner`. Chunks may also be dense."""

    def __init__(
        self,
        learner: ServingSparseLearner,
        round_count: int,
        objective: Objective,
        comparator: Any,
        record: bool,
    ) -> None:
        self.learner, self.initial_round_count = learner, round_count
        self.objective, self.record = objective, record
        self.params_shape = (*learner.output_shape, learner.table.feature_count)
        self.comparator = None
        if comparator is not None:
            self.comparator = np.asarray(conversion.to_dense(comparator), learner.dtype)
            if self.comparator.shape != self.params_shape:
                raise ValueError(
                    f"`comparator` must have the parameters' shape {self.params_shape}, got "
                    f"{self.comparator.shape}."
                )
        self.checkpoint = _SparseCheckpoint(learner.take_snapshot())

    def run_chunk(self, chunk: tuple) -> Generator[int, None, None]:
        X, y, sample_weight = chunk
        batching.check_row_shapes(self.params_shape[-1], X.shape[1])
        X, first_row = conversion.to_canonical_csr(X), self.checkpoint.row_count
        _, invalid_entry = finite.convert_values((X, y, sample_weight), [self.learner.dtype] * 3)
        row_count = invalid_entry[0] if invalid_entry else len(y)
        if self.record:
            element_count = 2 * (first_row + row_count) * math.prod(self.params_shape)
            check_element_count(element_count, "The history", "Pass `record=False`.")
        self.learner.select_loop(X[:1] if self.record else X)
        step = 1 if self.record else max(row_count, 1)  # The history needs each round's weights.
        for start in range(0, row_count, step):
            rows = slice(start, start + step)
            try:
                yield from self._run_rows(
                    X if step == len(y) else X[rows], y[rows], sample_weight[rows]
                )
            except errors.DivergenceError as error:
                raise errors.make_divergence_error(first_row + start + error.row) from None
        if invalid_entry:
            raise errors.make_nonfinite_input_error(first_row + row_count, *invalid_entry[1:])

    def _run_rows(self, X: Any, y: np.ndarray, sample_weight: np.ndarray) -> Iterator[int]:
        learner, objective, start = self.learner, self.objective, 0
        previous = None
        if self.record:
            params = learner.get_block_coefficients().T.astype(learner.dtype)
            previous = params, jax.device_put(learner.global_state)
        decays = np.full(len(y), objective.alpha)
        for log in learner.learn_blocks(X, y, sample_weight, decays, objective):
            row_count = len(log.losses)
            if self.record or self.comparator is not None:
                rows = slice(start, start + row_count)
                log = self._extend_log(log, X[rows], y[rows], sample_weight[rows], previous)
            _, total, logs = self.checkpoint
            snapshot = learner.take_snapshot()
            self.checkpoint = _SparseCheckpoint(snapshot, total + row_count, LogChain(logs, log))
            start += row_count
            yield row_count

    def _extend_log(
        self, log: RoundLog, X: Any, y: np.ndarray, sample_weight: np.ndarray, previous: Any
    ) -> RoundLog:
        """Add the regret terms and the history. `previous` is the parameters and state before."""
        dtype, evaluate_scores = self.learner.dtype, self.objective.evaluate_scores
        derivatives = (sample_weight * evaluate_scores(log.predictions, y)[1].T).T
        if self.comparator is not None:
            scores = X @ self.comparator.T
            regrets = (derivatives * (log.predictions - scores)).reshape(len(y), -1).sum(axis=1)
            losses = sample_weight * evaluate_scores(scores, y)[0]
            log = log._replace(
                comparator_losses=losses.astype(dtype), linear_regrets=regrets.astype(dtype)
            )
        if self.record:
            params, state = previous
            gradient = np.multiply.outer(derivatives[0], X.toarray()[0]).astype(dtype)
            entry = loop.make_history_entry(params, gradient, state)
            log = log._replace(history=jax.tree.map(lambda x: np.asarray(x)[None], entry))
        return log

    def finish_run(self) -> tuple[Result, None]:
        learner, row_count, logs = self.checkpoint
        state = learner.export_state()._replace(global_state=jax.device_put(learner.global_state))
        end = SparseCarry(state, self.params_shape[-1], learner.track, learner.to_serving_record())
        round_count = self.initial_round_count + row_count
        return build_result(unroll_logs(logs), round_count, end, self.comparator), None
