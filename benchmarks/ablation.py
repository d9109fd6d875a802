"""Disables each rule of `metagrad()` in turn, to measure its effect. Lower is better."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import metagrad_optax as mg
from benchmarks import drift, methods
from benchmarks.tasks import compute_geometric_mean, load_linear_tasks
from metagrad_optax.algorithms.metagrad import (
    averages,
    change_detection,
    coupled,
    feature_scaling,
    gradient_scaling,
    initial_radius,
    loss_baseline,
    loss_model,
    mixture,
)

# These have nine columns, as the synthetic problems do, which keeps compilation short.
STATIONARY_TASKS = "abalone", "abalone_scale", "diabetes", "diabetes_scale"
DRIFTING_TASKS = "air_quality", "noaa_weather"
HUGE = 1e9


def _patch_constant(module: Any, name: str, value: Any = None) -> dict[str, Any]:
    """Returns `name` with a patch of that constant. By default it removes a family's weight."""
    value = getattr(module, name)._replace(prior_weight=1 / HUGE**2) if value is None else value
    return {name: mock.patch.object(module, name, value)}


ABLATIONS = {
    "nothing": contextlib.nullcontext(),
    **_patch_constant(averages, "CLIP_RATIO", HUGE**2),
    "restarts": mock.patch.object(change_detection, "update", lambda state, *_, track: state),
    "baseline": mock.patch.object(loss_baseline, "_estimate_level", lambda x, _: 0 * x.level),
    **_patch_constant(averages, "RECENCY", 1.0),
    **_patch_constant(feature_scaling, "RESCALE_RATIO", 1.0),
    **_patch_constant(feature_scaling, "RESET_RATIO", HUGE),
    "EXTRAPOLATION_LIMIT": mock.patch.object(feature_scaling, "compute_shrinkage", lambda *_: 1),
    **_patch_constant(loss_model, "CURVATURE_RANGE", HUGE),
    **_patch_constant(coupled, "WIDE_PRIOR"),
    **_patch_constant(coupled, "NARROW_PRIOR"),
    **_patch_constant(coupled, "SHORT_MEMORY"),
    **_patch_constant(coupled, "KALMAN"),
    **_patch_constant(coupled, "KALMAN_DECAY_ROUNDS", HUGE),
    **_patch_constant(mixture, "SMALL_RADIUS_DECAY", 0.0),
    **_patch_constant(mixture, "NEWTON_PRIOR", mixture.HEURISTIC_PRIOR),
    **_patch_constant(mixture, "HEURISTIC_PRIOR", mixture.NEWTON_PRIOR),
    "fixed share": mock.patch.object(mixture.master, "apply_fixed_share", lambda x, *_: x),
    **_patch_constant(gradient_scaling, "INITIAL_FLOOR", 0.0),
    **_patch_constant(gradient_scaling, "FLOOR_DECAY", 0.0),
    **_patch_constant(gradient_scaling, "FLOOR_REDUCTION", 1.0),
    **_patch_constant(initial_radius, "MAX_FIRST_STEP", 1e3),
    **_patch_constant(initial_radius, "MAX_RELATIVE_FIRST_STEP", HUGE),
}


def measure_stationary(tx: Any) -> float:
    tasks = (task for task in load_linear_tasks(*STATIONARY_TASKS) if task.loss != "hinge")
    return compute_geometric_mean(
        [task.compute_ratio(methods.measure_regret(tx, task)) for task in tasks]
    )


def measure_drifting(tx: Any) -> float:
    return compute_geometric_mean(
        [drift.measure_loss_ratio(tx, t) for t in drift.load_drift_tasks(*DRIFTING_TASKS)]
    )


def _make_problem(rows: int) -> tuple[np.random.Generator, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(rows, 8)), np.ones(rows)].astype(np.float32)
    return rng, X, X @ rng.normal(size=9)


def _measure_error_after_outliers(
    tx: Any, targets: Any = slice(0), features: Any = slice(0)
) -> float:
    """Returns the final squared error with noise 1, after outliers in the rows given.

    They are targets of 10⁹, or features that are 10⁴ times too large.
    """
    rng, X, y = _make_problem(5000)
    y += rng.normal(size=len(y))
    rows, labels = X.copy(), y.copy()
    rows[features, :8] *= 1e4
    labels[targets] = 1e9
    return np.mean((X @ mg.run_linear(tx, rows, labels, "squared").params - y) ** 2)


def measure_outlier(tx: Any) -> float:
    return _measure_error_after_outliers(tx, targets=[1])


def measure_initial_outliers(tx: Any) -> float:
    return _measure_error_after_outliers(tx, features=[0, 1, 2])


def measure_target_outliers(tx: Any) -> float:
    return _measure_error_after_outliers(tx, targets=[999, 1999, 2999, 3999])


def measure_burst(tx: Any) -> float:
    return _measure_error_after_outliers(tx, targets=slice(500, 700))


def measure_rare_targets(tx: Any) -> float:
    """Returns the true mean over the mean prediction."""
    rng, X, _ = _make_problem(50_000)
    y = (rng.random(len(X)) < 0.01) * rng.lognormal(5, 1.5, len(X))
    return y.mean() / np.mean(X @ mg.run_linear(tx, X, y, "squared").params)


def measure_random_walk(tx: Any) -> float:
    """Returns the squared error on a unit random walk from 10⁵, with seasonal features."""
    rng, X, _ = _make_problem(5000)
    X[:, :8] = np.sin(np.arange(5000)[:, None] * np.geomspace(0.02, 1, 8))
    y = 1e5 + np.cumsum(rng.normal(size=len(X)))
    return np.mean(mg.run_linear(tx, X, y, "squared").losses[100:])


def _network_loss(params: list, batch: tuple) -> jax.Array:
    logits = jax.nn.relu(batch[0] @ params[0]) @ params[1]
    return jnp.mean(jax.nn.logsumexp(logits, 1) - jnp.sum(logits * batch[1], 1))


def measure_network(tx: Any) -> float:
    """Returns the mean loss of a 64-6-10 network over 1,000 steps on the digits, on three seeds."""
    X, y = load_digits(return_X_y=True)

    def train(rng: np.random.Generator) -> float:
        params = [rng.normal(size=(64, 6)) / 8, rng.normal(size=(6, 10)) / 3]
        rows = rng.integers(len(y), size=(1000, 32))
        return mg.run_online(tx, _network_loss, params, (X[rows] / 16, np.eye(10)[y[rows]])).losses

    return np.mean([train(np.random.default_rng(seed)) for seed in range(3)])


def _squared_loss(weights: jax.Array, row: tuple) -> jax.Array:
    return (weights @ row[0] - row[1]) ** 2


def measure_mixed_scales(tx: Any) -> float:
    """Returns the last squared errors, with noise 1 and features of scales 1 to 10⁻⁴."""
    rng, X, y = _make_problem(5000)
    stream = X * np.geomspace(1, 1e-4, 9), y + rng.normal(size=len(y))
    return np.mean(mg.run_online(tx, _squared_loss, rng.normal(size=9), stream).losses[-1000:])


def measure_fine_tuning(tx: Any) -> float:
    """Returns the largest squared error over the noise variance, from optimal small weights."""
    rng, X, _ = _make_problem(200)
    weights = 0.01 * rng.normal(size=9)
    stream = X, X @ weights + 0.001 * rng.normal(size=len(X))
    return np.max(mg.run_online(tx, _squared_loss, weights, stream).losses) / 1e-6


def _measure_or_inf(measure: Callable[[Any], float], tx: Any) -> float:
    try:
        return float(measure(tx))
    except mg.StreamError:
        return np.inf


def main() -> None:
    informed, plain = mg.metagrad(), methods.GRADIENTS_ONLY
    measures = (
        measure_stationary,
        measure_drifting,
        measure_outlier,
        measure_initial_outliers,
        measure_burst,
        measure_rare_targets,
        measure_random_walk,
    )
    columns = {f.__name__.removeprefix("measure_"): (f, informed) for f in measures}
    columns |= {
        f"plain {f.__name__.removeprefix('measure_')}": (f, plain)
        for f in (
            measure_stationary,
            measure_target_outliers,
            measure_burst,
            measure_network,
            measure_mixed_scales,
            measure_fine_tuning,
        )
    }
    rows = {}
    for rule, patch in ABLATIONS.items():
        with patch:
            jax.clear_caches()
            rows[rule] = {name: _measure_or_inf(*column) for name, column in columns.items()}
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
