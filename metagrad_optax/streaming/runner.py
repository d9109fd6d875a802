"""Runs a stream of any length, in chunks of any size, through the compiled loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core import trees, validation
from metagrad_optax.serialization.results import upgrade_result
from metagrad_optax.streaming import batching, loop
from metagrad_optax.streaming.block_runner import BlockRunner
from metagrad_optax.streaming.conversion import ChunkReader
from metagrad_optax.streaming.errors import StreamError
from metagrad_optax.streaming.progress import show_progress
from metagrad_optax.streaming.result import Result, build_result


class ChunkRunner(Protocol):
    """Learns from one chunk of rows at a time."""

    def run_chunk(self, chunk: Any) -> Generator[int, None, None]:
        """Learn from `chunk`, and yield the row count of each completed block."""

    def finish_run(self) -> tuple[Result, StreamError | None]:
        """Return the run so far, and an error if its last row diverged and was dropped."""


def init_result(tx: optax.GradientTransformation, params: Any, state: Any = None) -> Result:
    """Return a run of zero rounds."""
    params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p, 1.0).name), params)
    return build_result([], 0, loop.init_carry(params, tx.init(params) if state is None else state))


def run_chunks(
    runner: ChunkRunner,
    chunks: Iterable[Any],
    progress: bool,
    get_metadata: Callable[[], dict[str, Any]],
) -> Result:
    """Run chunks of host arrays. An exception that stops the run gets the run so far as `result`.

    `get_metadata` returns the fields of the result that come from reading the chunks.
    """
    total_rows = sum(map(batching.count_rows, chunks)) if isinstance(chunks, list) else None
    try:
        with show_progress(progress, total_rows) as report_progress:
            for chunk in chunks:
                with contextlib.closing(runner.run_chunk(chunk)) as row_counts:
                    for row_count in row_counts:
                        report_progress(row_count)
        result, final_row_error = runner.finish_run()
        if final_row_error:
            raise final_row_error
        return result._replace(**get_metadata())
    except BaseException as error:
        result = vars(error)["result"] = runner.finish_run()[0]._replace(**get_metadata())
        if result.rounds and not isinstance(error, StreamError):
            error.add_note(f"This exception's `result` is the run's first {result.rounds} rounds.")
        raise


def run_traced(config: loop.LoopConfig, initial: Result, data: Any, comparator: Any) -> Result:
    """Run a traced stream as one block, since it cannot be split or validated on the host."""
    if initial.rounds:
        raise ValueError("`resume` is not supported for a traced stream. Pass `state=` instead.")
    row_count = batching.count_rows(data)
    block = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x[:1])]), data)
    end, log = loop.run_rows(config, initial.end, comparator, block, row_count)
    return build_result([batching.slice_rows(log, 0, row_count)], row_count, end, comparator)


def convert_comparator(comparator: Any, params: Any) -> Any:
    """Return `comparator` in the dtypes of `params`. A list of numbers is accepted for an array."""
    if comparator is None:
        return None
    comparator = jnp.asarray(comparator) if isinstance(params, jax.Array) else comparator
    trees.check_same_shapes("`comparator`'s leaves", comparator, params, "parameters")
    return jax.tree.map(lambda u, p: jnp.asarray(u, p.dtype), comparator, params)


def run_online(
    tx: optax.GradientTransformation,
    loss_fn: Callable[[Any, Any], jax.Array],
    params: Any,
    stream: Any,
    *,
    resume: Result | None = None,
    state: Any = None,
    features: Callable[[Any], Any] | None = None,
    comparator: Any = None,
    record: bool = False,
    progress: bool = False,
) -> Result:
    """Evaluate `loss_fn(params, row)` for each row of a stream, and update `params` after each.

    The run does not depend on how the stream is split into chunks and resumed calls. A second call
    with the same `tx`, `loss_fn` and row shape does not recompile.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> loss = lambda w, x: jnp.abs(w - x)
    >>> first = mg.run_online(mg.metagrad(), loss, 0.0, jnp.full(500, 7.0))
    >>> chunks = (jnp.full(100, 7.0) for _ in range(5))
    >>> run = mg.run_online(mg.metagrad(), loss, None, chunks, resume=first)
    >>> run.rounds, round(float(run.params))
    (1000, 7)

    Args:
        tx: Any Optax transformation. It receives the extra arguments `value`, `grad` and
            `value_fn`.
        loss_fn: Takes the parameters and one row, and returns a scalar.
        params: The initial parameters. Not used with `resume`.
        stream: An array, or a tuple or dictionary of arrays, with a row for each round along
            the first axis. Or an iterator of such chunks, which is read in constant memory.
        resume: The result of an earlier call, to continue from.
        state: The optimizer state to start from, in place of `tx.init(params)`.
        features: For a linear model, a function from a row to its features, in a tree like the
            parameters. `tx` then also receives `features` and `next_features`.
        comparator: Fixed parameters to measure `Result.regret` and `Result.variance` against.
        record: Keep the parameters, gradients and master of every round in `Result.history`.
        progress: Show a progress bar.

    Returns:
        A `Result`.

    Raises:
        StreamError: At a row that is not finite, at a row that makes the loss or the parameters
            non-finite, and at arrays whose shapes do not match. Its `result` attribute holds the
            run before that row. Any other exception that stops the run, including
            `KeyboardInterrupt`, has that attribute too.
    """
    features_fn = None if features is None else _RowFunction(features)
    config = loop.LoopConfig(tx, loss_fn, features_fn, lookahead=bool(features_fn), record=record)
    initial = upgrade_result(resume, tx) if resume else init_result(tx, params, state)
    comparator = convert_comparator(comparator, initial.params)
    is_iterator = isinstance(stream, Iterator)
    if not is_iterator and validation.is_traced(stream):
        return run_traced(config, initial, stream, comparator)
    reader = ChunkReader(initial.columns)
    chunks = map(reader.read_chunk, stream) if is_iterator else [reader.read_chunk(stream)]
    runner = BlockRunner(config, initial, comparator)
    return run_chunks(runner, chunks, progress, lambda: {"columns": reader.columns})


@dataclasses.dataclass(frozen=True)
class _RowFunction:
    """Adapts `function(row)` to the signature `(params, row)`. Equal functions compare equal."""

    function: Callable[[Any], Any]

    def __call__(self, params: Any, row: Any) -> Any:
        return self.function(row)
