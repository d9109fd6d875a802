"""Runs any optimizer over blocks of dense rows, and rolls back to before a row that diverges."""

import collections
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from metagrad_optax.core import introspection, validation
from metagrad_optax.streaming import batching, errors, finite, loop
from metagrad_optax.streaming.result import Carry, LogChain, Result, build_result, unroll_logs


class _Checkpoint(NamedTuple):
    """A point in the run. It is replaced in one assignment, so an interrupt cannot corrupt it.

    Attributes:
        carry: The carry before `pending_row`.
        pending_row: With lookahead, the last row, whose update needs the next row's features.
        row_count: The number of rows read in this call, including `pending_row`.
        logs: The logs of the blocks so far.
        is_finite: Whether the losses and the parameters have stayed finite.
    """

    carry: Carry
    pending_row: Any
    row_count: int = 0
    logs: LogChain | None = None
    is_finite: bool = True


class BlockRunner:
    """Continues the run `initial`. Rows are cast to `dtype`, if it is given."""

    def __init__(
        self, config: loop.LoopConfig, initial: Result, comparator: Any, dtype: Any = None
    ) -> None:
        self.config, self.initial, self.comparator, self.dtype = config, initial, comparator, dtype
        rewind = initial.rewind if config.lookahead else None
        self.checkpoint = _Checkpoint(*(rewind or (initial.end, None)))
        self.replayed_row_count = int(rewind is not None)
        # The last two blocks, each with the checkpoint before it. The row that is pending at the
        # start of the last block belongs to the one before.
        self.recent_blocks: collections.deque[tuple[_Checkpoint, Any]] = collections.deque(maxlen=2)
        # With `optax.apply_if_finite`, a non-finite round is skipped and must not end the run.
        self.checks_finite = not introspection.find_states(initial.state, "notfinite_count")
        self.block_size = 0

    def run_chunk(self, chunk: Any) -> Generator[int, None, None]:
        if not self.block_size:
            recorded = (self.initial.params, self.initial.state) if self.config.record else ()
            self.block_size = batching.choose_block_size(chunk, 2 * optax.tree.size(recorded))
        first_row = self.checkpoint.row_count
        for block in batching.iterate_blocks(chunk, self.block_size, self.dtype, first_row):
            checkpoint = self._run_block(self.checkpoint, block)
            self.recent_blocks.append((self.checkpoint, block))
            if not checkpoint.is_finite:
                raise self._roll_back()
            self.checkpoint = checkpoint
            yield batching.count_rows(block)

    def finish_run(self) -> tuple[Result, errors.StreamError | None]:
        end, error = self._flush_pending_row(self.checkpoint), None
        if not end.is_finite:
            error = self._roll_back()
            end = self._flush_pending_row(self.checkpoint)
        initial, checkpoint = self.initial, self.checkpoint
        if not checkpoint.row_count:
            return build_result([], initial.rounds, initial.end, None, initial.rewind), error
        logs = unroll_logs(end.logs)
        logs[0] = batching.slice_rows(logs[0], self.replayed_row_count)
        rewind = (checkpoint.carry, checkpoint.pending_row) if self.config.lookahead else None
        round_count = initial.rounds + checkpoint.row_count
        return build_result(logs, round_count, end.carry, self.comparator, rewind), error

    def _run_loop(self, start: _Checkpoint, padded_block: Any, row_count: int) -> _Checkpoint:
        program = loop.compile_loop(self.config)
        carry, log = program(start.carry, self.comparator, padded_block, row_count)
        # The log is traced if `tx` or the parameters are, as in a sweep under `vmap`.
        if validation.is_traced(log):
            log, is_finite = batching.slice_rows(log, 0, row_count), True
        else:
            log = jax.tree.map(lambda x: np.asarray(x)[:row_count].copy(), log)
            outputs = jax.tree.leaves((log.losses, carry.params, carry.get_served_params()))
            is_finite = not self.checks_finite or finite.is_finite(*outputs)
        logs = LogChain(start.logs, log) if row_count else start.logs
        return start._replace(carry=carry, logs=logs, is_finite=start.is_finite and is_finite)

    def _run_block(self, start: _Checkpoint, block: Any) -> _Checkpoint:
        row_count = batching.count_rows(block)
        ready_count = row_count - int(self.config.lookahead)
        pending = start.pending_row
        pending = batching.slice_rows(block, 0, 0) if pending is None else pending
        padded = batching.concatenate_and_pad(pending, block, self.block_size + 1)
        end = self._run_loop(start, padded, batching.count_rows(pending) + ready_count)
        pending = jax.tree.map(np.copy, batching.slice_rows(block, ready_count))
        return end._replace(pending_row=pending, row_count=start.row_count + row_count)

    def _flush_pending_row(self, start: _Checkpoint) -> _Checkpoint:
        """Return the checkpoint after the pending row, with zeros for the next row."""
        if not (self.config.lookahead and start.row_count):
            return start
        no_rows = batching.slice_rows(start.pending_row, 0, 0)
        padded = batching.concatenate_and_pad(start.pending_row, no_rows, self.block_size + 1)
        return self._run_loop(start, padded, 1)

    def _roll_back(self) -> errors.StreamError:
        """Restore the longest run that ends finite, and return the error for the next row."""
        start, block = self.recent_blocks[-1]
        if not self._flush_pending_row(start).is_finite:
            start, block = self.recent_blocks[0]

        def run_prefix(row_count: int) -> _Checkpoint | None:
            end = self._run_block(start, batching.slice_rows(block, 0, row_count))
            return end if self._flush_pending_row(end).is_finite else None

        end, _ = finite.run_finite_prefix(run_prefix, batching.count_rows(block))
        self.checkpoint = end or start
        return errors.make_divergence_error(self.checkpoint.row_count)
