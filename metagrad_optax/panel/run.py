"""`run_panel`: an online linear model for each of many series."""

import dataclasses
import itertools
import warnings
from typing import Any

import jax
import numpy as np
import optax

from metagrad_optax.linear_model import run as linear
from metagrad_optax.linear_model.chunks import LinearChunkReader
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving.schedule import check_horizon
from metagrad_optax.panel import execution, inputs, series
from metagrad_optax.panel.result import PanelResult, SeriesState
from metagrad_optax.streaming import devices

# A warning names at most this many series.
MAX_NAMED_SERIES = 10


def _check_resume(resume: PanelResult, horizon: int, expected: SeriesState) -> None:
    """Raise unless `resume` has this horizon, and the structure and the shapes of `expected`."""
    if resume.horizon != horizon:
        raise ValueError(f"`horizon` must be {resume.horizon}, as in `resume`, got {horizon}.")
    if resume.params.shape != expected.params.shape:
        raise ValueError(
            f"`X` must have the series and the features of `resume`, whose `params` have the shape "
            f"{resume.params.shape}, but it implies {expected.params.shape}. Give a series with no "
            "new rows a row of NaN."
        )
    actual, template = (jax.tree.flatten(jax.tree.map(np.shape, x)) for x in (resume.end, expected))
    if actual != template:
        raise ValueError(
            "`tx` and `loss` must be those of `resume`, whose state does not fit them."
        )


def _run_rows(
    tx: Any,
    objective: Objective,
    horizon: int,
    rows: tuple,
    params_spec: jax.ShapeDtypeStruct,
    resume: PanelResult | None,
    mesh: Any,
) -> tuple[SeriesState, series.SeriesLog]:
    loop_config, initial = linear.prepare_dense_run(
        tx, objective, None, params_spec, False, horizon
    )
    state = execution.repeat_state(series.init_state(initial.end), len(rows[0]))
    if resume is not None:
        _check_resume(resume, horizon, state)
        state = resume.end
    config = series.SeriesConfig(
        dataclasses.replace(loop_config, single_kernel=False),
        keeps_unlabeled_rows=horizon > 1,
        min_target=0 if objective.loss.target_type == "count" else -np.inf,
    )
    rows = inputs.cast_rows(rows, jax.dtypes.canonicalize_dtype(state.params.dtype))
    return execution.run_all_series(config, state, rows, mesh)


def _warn_of_failures(failures: dict[int, int]) -> None:
    named = itertools.islice(failures.items(), MAX_NAMED_SERIES)
    names = ", ".join(f"series {index} at row {row}" for index, row in named)
    warnings.warn(
        f"{len(failures)} series failed, and learned nothing in this call: {names}"
        f"{', ...' * (len(failures) > MAX_NAMED_SERIES)}. Each such row has a target but a feature "
        "that is not finite, has an invalid target or sample weight, or made the loss or the "
        "parameters overflow. Repair it, or set its target to NaN. The result's `find_failures()` "
        "lists them all, and the other series are not affected.",
        RuntimeWarning,
        stacklevel=3,
    )


def run_panel(
    tx: optax.GradientTransformation,
    X: Any,
    y: Any,
    loss: Any = "logistic",
    *,
    quantile: float = 0.5,
    delta: float = 1.0,
    horizon: int = 1,
    sample_weight: Any = None,
    classes: Any = None,
    resume: PanelResult | None = None,
    mesh: Any = None,
) -> PanelResult:
    """Run `run_linear` on each series of a panel, with separate weights, in one compiled call.

    A row whose target is NaN is predicted but not learned. A series that fails does not affect the
    others: it is left as it was before the call, and a `RuntimeWarning` names it.

    >>> import numpy as np, metagrad_optax as mg
    >>> X = np.random.default_rng(0).normal(size=(3, 200, 1))
    >>> run = mg.run_panel(mg.metagrad(), X, X[:, :, 0] * [[1], [20], [300]], loss="squared")
    >>> [round(float(weight)) for weight in run.params[:, 0]]
    [1, 20, 300]

    Args:
        tx: Any Optax transformation.
        X: The features, of shape (series, rows, features). Or a list with a matrix or a data frame
            for each series, which may differ in length.
        y: The targets, of shape (series, rows), or a list with a vector for each series.
        loss: As for `run_linear`.
        quantile: As for `run_linear`.
        delta: As for `run_linear`.
        horizon: As for `run_linear`. A row with features but no target counts towards its block.
        sample_weight: A factor on each row's loss, in the form of `y`.
        classes: All labels of all series, if the first call may lack some.
        resume: The result of an earlier call on the same series, to continue from.
        mesh: The mesh over all of whose devices the series are split. By default it is that of
            `X`, `resume` or `jax.set_mesh`. With none, the run is on the default device.

    Returns:
        A `PanelResult`.

    Raises:
        StreamError: If the arrays' shapes do not match, or float32 cannot resolve a column.
        ValueError: If `resume` is a run of other series, or with other options.
    """
    check_horizon(horizon)
    if not isinstance(resume, PanelResult | None):
        raise TypeError(f"`resume` must be a `PanelResult`, got a {type(resume).__name__}.")
    objective = linear.get_objective(loss, quantile, delta)
    reader = LinearChunkReader(objective.loss, classes, resume)  # type: ignore[arg-type]
    rows, params_spec = inputs.read_panel(reader, X, y, sample_weight, resume is None)
    mesh = execution.select_mesh(mesh, X, resume and resume.params)
    state, log = devices.call_without_mesh(
        _run_rows, tx, objective, horizon, rows, params_spec, resume, mesh
    )
    result = PanelResult(*log, state, int(horizon), **reader.get_metadata())
    if failures := result.find_failures():
        _warn_of_failures(failures)
    return result
