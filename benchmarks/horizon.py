"""The default estimators when a block of rows is predicted before any of its labels arrives."""

import argparse
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, signal
from sklearn.metrics import mean_pinball_loss

from benchmarks.drift import FIRST_ROW, load_drift_tasks
from benchmarks.peers.kalman import tune_kalman
from benchmarks.tasks import DATA_DIRECTORY, LinearTask, summarize_ratios
from metagrad_optax import river
from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor

BLOCK_SIZES = 24, 168
# Narrower tables are padded with zeros to this many columns, so that they share one compilation.
PADDED_COLUMN_COUNT = 15
LEVELS, INTERVAL_HORIZONS, REFIT_ROWS = (0.05, 0.95), (1, 48), 960


def get_features(task: LinearTask) -> np.ndarray:
    """Return the task's columns for an estimator, which has its own intercept."""
    X = task.X[:, :-1].astype(float)
    return np.pad(X, [(0, 0), (0, max(PADDED_COLUMN_COUNT - X.shape[1], 0))])


def predict_in_blocks(model: Any, X: Any, y: np.ndarray, block_size: int) -> np.ndarray:
    """Predict each block and then learn it. Return the scores, with NaN for the first block."""
    is_classifier = isinstance(model, MetaGradClassifier)
    predict = model.decision_function if is_classifier else model.predict
    options = {"classes": np.unique(y)} if is_classifier else {}
    blocks = []
    for start in range(0, len(y), block_size):
        rows = slice(start, start + block_size)
        if start:
            blocks.append(predict(X[rows]))
        model.partial_fit(X[rows], y[rows], **options)
    return np.concatenate([np.full_like(blocks[0], np.nan), *blocks])


def measure_block_loss(task: LinearTask, block_size: int, **options: Any) -> float:
    is_logistic = task.loss == "logistic"
    model = (MetaGradClassifier if is_logistic else MetaGradRegressor)(**options)
    rows = slice(max(FIRST_ROW, 2 * block_size), None)
    scores, y = predict_in_blocks(model, get_features(task), task.y, block_size)[rows], task.y[rows]
    return np.mean(np.logaddexp(0, -y * scores) if is_logistic else (scores - y) ** 2)


def measure_kalman_loss(task: LinearTask, block_size: int) -> float:
    X = task.X[:, :-1].astype(float)
    return tune_kalman(X, task.y, task.loss, max(FIRST_ROW, 2 * block_size), block_size)


def generate_series(seed: int, row_count: int = 6000) -> Iterator[LinearTask]:
    """Yield regression streams with different kinds of drift."""
    rng, t = np.random.default_rng(seed), np.arange(row_count)

    def sample_noise(correlation: float = 0.0) -> np.ndarray:
        scale = np.sqrt(1 - correlation**2)
        return signal.lfilter([scale], [1, -correlation], rng.normal(size=row_count))

    weights, X = np.array([1, -2, 0.5, 3, -1]), rng.normal(size=(row_count, 5))
    smooth = np.stack([sample_noise(0.98) for _ in weights], axis=1)
    daily = np.c_[np.sin(2 * np.pi * t / 24), np.cos(2 * np.pi * t / 24)]
    walking_weights = weights + 0.03 * np.cumsum(rng.normal(size=X.shape), axis=0)
    series = {
        "stationary": (X, X @ weights),
        "linear trend": (daily, daily @ [3, 1] + 0.02 * t),
        "quadratic trend": (np.c_[daily, t], daily @ [3, 1] + (t / 500) ** 2),
        "random-walk level": (X, X @ weights + 0.3 * np.cumsum(sample_noise())),
        "random-walk weights": (X, np.sum(X * walking_weights, axis=1)),
        "sign changes": (X, X @ weights * (-1) ** (t // 1500)),
        "correlated noise": (smooth, smooth @ weights + 3 * sample_noise(0.95)),
        "smooth level": (smooth, smooth @ weights + 0.05 * np.cumsum(sample_noise(0.99))),
        "omitted seasons": (X, X @ weights + 5 * daily[:, 0] + 4 * np.sin(t / 200)),
        "level shifts": (smooth, smooth @ weights + 5 * rng.normal(size=row_count)[t // 400]),
        "heavy tails": (X, X @ weights + rng.standard_t(2.5, row_count) + 2 * sample_noise(0.999)),
    }
    for name, (features, y) in series.items():
        yield LinearTask(name, "squared", np.c_[features, t >= 0], y + sample_noise(), {})


def compare_blocks(tasks: Iterable[LinearTask], **variants: dict[str, Any]) -> pd.DataFrame:
    """Return each variant's loss over the Kalman filter's, for each task and block size."""
    rows = {}
    for task in tasks:
        for size in BLOCK_SIZES:
            if task.reference:
                table = pd.read_csv(DATA_DIRECTORY / "drift_blocks.csv", index_col=[0, 1])
                kalman_loss = table["kalman_tuned"][task.name, size]
            else:
                kalman_loss = measure_kalman_loss(task, size)
            rows[f"{task.name}, {size}"] = {
                name: measure_block_loss(task, size, **options) / kalman_loss
                for name, options in variants.items()
            }
    return pd.DataFrame(rows).T


def fit_quantile(X: np.ndarray, y: np.ndarray, level: float) -> np.ndarray:
    """Return the exact weights of quantile regression, from the dual of its linear programme."""
    zeros, bounds = np.zeros(X.shape[1]), (level - 1, level)
    solution = optimize.linprog(-y, A_eq=X.T, b_eq=zeros, bounds=bounds, method="highs-ipm")
    return -solution.eqlin.marginals


def predict_refitted_interval(task: LinearTask) -> np.ndarray:
    """Return the levels from row `REFIT_ROWS` on, refitted on all rows so far at that interval."""
    X, blocks = task.X.astype(float), []
    for start in range(REFIT_ROWS, len(X), REFIT_ROWS):
        weights = [fit_quantile(X[:start], task.y[:start], level) for level in LEVELS]
        blocks.append(X[start : start + REFIT_ROWS] @ np.transpose(weights))
    return np.concatenate(blocks)


def predict_interval(task: LinearTask, horizon: int) -> np.ndarray:
    model = MetaGradRegressor("quantile", quantile=LEVELS)
    return predict_in_blocks(model, get_features(task), task.y, horizon)[REFIT_ROWS:]


def score_interval(task: LinearTask, predictions: np.ndarray) -> tuple[float, float]:
    """Return the coverage and the mean pinball loss, from row `REFIT_ROWS` on."""
    y, (low, high) = task.y[REFIT_ROWS:], predictions.T
    pairs = zip(predictions.T, LEVELS, strict=True)
    loss = np.mean([mean_pinball_loss(y, column, alpha=level) for column, level in pairs])
    return np.mean((low <= y) & (y <= high)), loss


def compare_intervals() -> pd.DataFrame:
    rows = {}
    for task in load_drift_tasks():
        if task.loss == "squared":
            coverage, peer_loss = score_interval(task, predict_refitted_interval(task))
            row = rows[task.name] = {"refitted: coverage": coverage, "refitted: loss": peer_loss}
            for horizon in INTERVAL_HORIZONS:
                coverage, loss = score_interval(task, predict_interval(task, horizon))
                row |= {f"{horizon}: coverage": coverage, f"{horizon}: ratio": loss / peer_loss}
    return pd.DataFrame(rows).T


def compare_times() -> pd.DataFrame:
    """Return the microseconds per row to predict and then learn, by default and at `horizon=1`."""
    task = next(generate_series(seed=0, row_count=2000))
    X, y = get_features(task), task.y
    dictionaries = [dict(enumerate(x)) for x in task.X[:, :-1].tolist()]

    def run_river(horizon: int | None) -> None:
        model = river.MetaGradRegressor(horizon=horizon)
        for x, target in zip(dictionaries, y.tolist(), strict=True):
            model.predict_one(x)
            model.learn_one(x, target)

    def run_interface(block_size: int | None, horizon: int | None) -> float:
        start = time.perf_counter()
        if block_size is None:
            run_river(horizon)
        else:
            predict_in_blocks(MetaGradRegressor(horizon=horizon), X, y, block_size)
        return 1e6 * (time.perf_counter() - start) / len(y)

    interfaces = {"river": None} | {f"partial_fit, {size} rows": size for size in (1, 24, 1000)}
    return pd.DataFrame(
        {
            label: {
                name: min(run_interface(size, horizon) for _ in range(4))
                for name, size in interfaces.items()
            }
            for label, horizon in (("default", None), ("horizon=1", 1))
        }
    )


def _tabulate_blocks(tasks: Iterable[LinearTask]) -> pd.DataFrame:
    table = compare_blocks(tasks, **{"default": {}, "horizon=1": {"horizon": 1}})
    return pd.concat([table, summarize_ratios(table).T])


TABLES = {
    "real": lambda: _tabulate_blocks(load_drift_tasks()),
    "synthetic": lambda: _tabulate_blocks(generate_series(seed=0)),
    "intervals": compare_intervals,
    "times": compare_times,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="By default, all of them.")
    for name in parser.parse_args().tables or TABLES:
        print(TABLES[name]().to_string(float_format="{:.4g}".format), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
