"""`run_linear`: an online linear model with any optimizer."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.algorithms.metagrad import factory
from metagrad_optax.core import validation
from metagrad_optax.linear_model import extrapolation, losses, quantiles, routing
from metagrad_optax.linear_model.chunks import LinearChunkReader
from metagrad_optax.linear_model.dense_learner import fits_single_kernel
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving import dense
from metagrad_optax.linear_model.serving.schedule import ServingOptions, check_horizon
from metagrad_optax.linear_model.serving.sparse import ServingSparseLearner
from metagrad_optax.linear_model.sparse_runner import SparseRunner
from metagrad_optax.serialization.results import upgrade_result
from metagrad_optax.streaming import compilation, loop, runner
from metagrad_optax.streaming.block_runner import BlockRunner
from metagrad_optax.streaming.result import Carry, Result


def get_objective(loss: Any, quantile: Any, delta: float) -> Objective:
    """Return the objective for the arguments of `run_linear` or `run_panel`."""
    if quantiles.convert_levels(quantile):
        raise ValueError(
            f"`quantile` must be a single level, got {quantile!r}. Make one run for each level, "
            "or pass the list to `MetaGradRegressor`."
        )
    return _get_cached_objective(loss, float(quantile), float(delta))


@functools.lru_cache(compilation.CACHE_SIZE)
def _get_cached_objective(loss: Any, quantile: float, delta: float) -> Objective:
    """Return one object per loss, so that loop configurations with its methods compare equal."""
    if callable(loss):
        return Objective(losses.Loss(losses.CustomLossFunction(loss), "real"))
    return Objective.from_name(losses.resolve_name(loss), quantile, delta)


def prepare_dense_run(
    tx: Any,
    objective: Objective,
    resume: Result | None,
    params_spec: Any,
    record: bool,
    horizon: int,
) -> tuple[loop.LoopConfig, Result]:
    """Return the loop's configuration, and the run to continue."""
    if resume:
        initial = upgrade_result(resume, tx, is_linear=True)
    else:
        initial = runner.init_result(tx, np.zeros(params_spec.shape, params_spec.dtype))
    single_kernel = (
        not isinstance(objective.loss.function, losses.CustomLossFunction)  # It may call a library.
        and not record
        and not validation.is_traced(jnp.zeros(()))  # Under `jit`, even a constant is traced.
        and jax.default_backend() == "cpu"
        and fits_single_kernel(tx, initial.params.size)
    )
    functions = objective, objective.compute_features, objective.evaluate_row
    options = ServingOptions.select(horizon, dense.can_calibrate(tx, objective))
    # `metagrad` would adapt its parameters to one row, but they are served for many.
    tx_options = factory.get_options(tx) if horizon > 1 else None
    config = loop.LoopConfig(
        tx,
        *functions,
        lookahead=tx_options is None,
        prepare_fn=extrapolation.shrink_point if tx_options and tx_options.domain is None else None,
        record=record,
        single_kernel=single_kernel,
        server=options and dense.DenseServer(objective),
    )
    return config, _configure_result(tx, initial, options)


def _configure_result(tx: Any, result: Result, options: ServingOptions | None) -> Result:
    """Return `result`, with its carries ready to serve with `options`."""
    end, rewind = dense.configure_carry(tx, result.end, options), result.rewind
    if rewind is not None and _get_horizon(end) != _get_horizon(result.end):
        rewind = None  # The last row belongs to the earlier horizon, so it is not repeated.
    elif rewind is not None:
        rewind = dense.configure_carry(tx, rewind[0], options), rewind[1]
    return result._replace(end=end, rewind=rewind)


def _get_horizon(carry: Carry) -> int | None:
    """Return the horizon that `carry` serves, or None if it is traced."""
    horizon = 1 if carry.serving is None else carry.serving.mixture.schedule.horizon
    return None if validation.is_traced(horizon) else int(horizon)


def _make_sparse_runner(
    tx: Any,
    objective: Objective,
    resume: Result | None,
    params_spec: Any,
    comparator: Any,
    record: bool,
    horizon: int,
) -> SparseRunner:
    options = factory.get_options(tx)
    assert options is not None
    if resume:
        learner, round_count = resume.end.make_learner(), resume.rounds
    else:
        shape, round_count = params_spec.shape, 0
        learner = ServingSparseLearner(
            shape[-1], shape[:-1], False, options.track, params_spec.dtype
        )
    if horizon != (learner.serving_options.horizon if learner.serving_options else 1):
        learner.end_block()
    learner.set_serving(ServingOptions.select(horizon, calibrates=False))
    objective = objective.add_penalty(options.weight_decay)
    return SparseRunner(learner, round_count, objective, comparator, record)


def run_linear(
    tx: optax.GradientTransformation,
    X: Any,
    y: Any = None,
    loss: Any = "logistic",
    *,
    quantile: float = 0.5,
    delta: float = 1.0,
    horizon: int = 1,
    sample_weight: Any = None,
    classes: Any = None,
    resume: Result | None = None,
    comparator: Any = None,
    record: bool = False,
    progress: bool = False,
) -> Result:
    """Run the linear model `X @ weights` over a stream, from zero weights and with no intercept.

    It works like `run_online`. `tx` also receives each round's loss and features, and the next
    round's features unless it is `metagrad` with `horizon` above 1. The run is in float64 if JAX
    has that enabled, unless `X` has a narrower floating-point dtype.

    If the first chunk is a SciPy sparse matrix of more than 512 columns, and `tx` is `metagrad()`
    or `metagrad(rank=0)`, the run is that of `rank=0` and a row's cost is proportional to its
    non-zeros.

    >>> import numpy as np, metagrad_optax as mg
    >>> X = np.random.default_rng(0).normal(size=(1000, 2)) * [1e-3, 1e4]
    >>> run = mg.run_linear(mg.metagrad(), X, X @ [2000, 3e-4], loss="squared")
    >>> [f"{weight:.0e}" for weight in run.params]
    ['2e+03', '3e-04']

    Args:
        tx: Any Optax transformation.
        X: The features, a row for each round: an array, list, data frame or sparse matrix.
            Or an iterator of `(X, y)` or `(X, y, sample_weight)` chunks.
        y: The targets. For hinge and logistic loss, any two labels; the larger counts as +1.
        loss: "logistic" or "hinge" for two classes; "softmax" or "multiclass_hinge" for any
            number, with a row of weights for each; "squared", "absolute", "quantile", "huber"
            or "poisson"; or a function of a prediction and a target.
        quantile: The level of the quantile loss.
        delta: The error at which the Huber loss changes from quadratic to linear.
        horizon: The number of rows that are predicted before their labels arrive. Each block of
            this many rows is predicted with the `params` from before it, and then learned. For
            `metagrad`, those are a mixture of weights that suits the horizon, and an outlying
            feature is clipped.
        sample_weight: A factor on each row's loss.
        classes: All labels of the stream, if the first chunk may lack some.
        resume: As for `run_online`.
        comparator: As for `run_online`.
        record: As for `run_online`.
        progress: As for `run_online`.

    Returns:
        A `Result`, with each round's `predictions`.

    Raises:
        StreamError: As for `run_online`, and for a column that float32 cannot resolve, such as
            a year of Unix timestamps.
        ValueError: For wide sparse rows, if `tx` wraps a `metagrad()` that has no explicit `rank`.
    """
    check_horizon(horizon)
    objective = get_objective(loss, quantile, delta)
    if isinstance(X, Iterator) != (y is None) or (y is None and sample_weight is not None):
        raise ValueError(
            "Pass either `X` and `y`, or an iterator of `(X, y)` or `(X, y, sample_weight)` chunks."
        )
    reader = LinearChunkReader(objective.loss, classes, resume)

    if y is not None and validation.is_traced(X, y, sample_weight):
        data = reader.read_traced(X, y, sample_weight)
        spec = reader.get_params_spec(data[0])
        config, initial = prepare_dense_run(tx, objective, resume, spec, record, horizon)
        rows = tuple(jnp.asarray(array, initial.params.dtype) for array in data)
        comparator = runner.convert_comparator(comparator, initial.params)
        return runner.run_traced(config, initial, rows, comparator)

    chunks: Any = map(reader.read_chunk, X if y is None else [(X, y, sample_weight)])
    if resume:
        params_spec, is_sparse = None, routing.resumes_sparse_run(tx, resume.end, comparator)
    else:
        if (first := next(chunks, None)) is None:
            raise ValueError(
                "The iterator `X` has no chunks, so the number of features is unknown."
            )
        chunks, params_spec = itertools.chain([first], chunks), reader.get_params_spec(first[0])
        is_sparse = routing.starts_sparse_run(tx, first[0], params_spec, comparator)

    chunk_runner: runner.ChunkRunner
    if is_sparse:
        chunk_runner = _make_sparse_runner(
            tx, objective, resume, params_spec, comparator, record, horizon
        )
    else:
        config, initial = prepare_dense_run(tx, objective, resume, params_spec, record, horizon)
        comparator = runner.convert_comparator(comparator, initial.params)
        chunk_runner = BlockRunner(config, initial, comparator, initial.params.dtype)
        if not resume and initial.params.dtype == np.float32:
            chunks = reader.check_resolution(chunks)
    chunks = chunks if y is None else list(chunks)  # A list gives the progress bar a total.
    return runner.run_chunks(chunk_runner, chunks, progress, reader.get_metadata)
