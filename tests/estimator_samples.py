"""The fitted estimators and results that `tests/saved/*/fitted` holds.

`python tests/estimator_samples.py OUTPUT_DIRECTORY` uses the installed release to write the
samples that the directory lacks. It never overwrites a file. The predictions and the subsequent
losses of that release go to `expected*.npz`.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pandas as pd
from scipy import sparse

import metagrad_optax as mg
from metagrad_optax import river
from metagrad_optax.sklearn import ForecastCombiner, MetaGradClassifier, MetaGradRegressor

# The rows learned before a sample is saved, and after it is loaded.
SAVED_ROW_COUNT, RESUMED_ROW_COUNT = 1500, 200


def make_data(name):
    rng, row_count = np.random.default_rng(0), SAVED_ROW_COUNT + RESUMED_ROW_COUNT
    X = rng.normal(size=(row_count, 4))
    y = X @ [1, -2, 0.5, 3] + rng.normal(size=row_count)
    if "wide" in name:
        return sparse.csr_array(np.c_[X, rng.random((row_count, 516)) < 0.01]), y
    if name == "regressor":
        return pd.DataFrame(X * [1, 1e3, 1, 1e-3] + [1.7e9, 0, 0, 0], columns=[*"abcd"]), y + 1e8
    if "classes" in name:
        return X, np.array(["low", "middle", "top"])[np.digitize(y, [-2, 2])]
    if name == "combiner":
        forecasts = y[:, None] + X * [0.2, 1, 2, 4]
        forecasts[::3, 1] = np.nan
        return forecasts, y
    return X, y > 0 if name == "binary" else y


class EstimatorSample(NamedTuple):
    make: Callable
    row_count: int = SAVED_ROW_COUNT
    suffixes: tuple = (".pickle",)


ESTIMATORS = {
    "regressor": EstimatorSample(MetaGradRegressor, suffixes=(".pickle", ".joblib")),
    "binary": EstimatorSample(
        lambda: MetaGradClassifier(alpha=0.001), suffixes=(".pickle", ".joblib")
    ),
    "classes": EstimatorSample(MetaGradClassifier, suffixes=(".pickle", ".joblib")),
    "wide": EstimatorSample(MetaGradRegressor, suffixes=(".joblib",)),
    "warmup": EstimatorSample(MetaGradRegressor, 40),
    "warmup_wide": EstimatorSample(lambda: MetaGradRegressor(alpha=0.01), 40),
    "combiner": EstimatorSample(ForecastCombiner, 100),
    "river_warmup": EstimatorSample(river.MetaGradRegressor, 40),
    "river_classes": EstimatorSample(lambda: river.MetaGradClassifier(track=False), 200),
    "river_wide": EstimatorSample(river.MetaGradRegressor, 1000),
}


def to_dicts(X):
    rows = X.toarray() if sparse.issparse(X) else X
    return [{f"x{index}": value for index, value in enumerate(row) if value} for row in rows]


def learn_rows(model, X, y):
    """Return the summed loss of the rows, each predicted before it is learned."""
    if not hasattr(model, "learn_one"):
        return model.partial_fit(X, y).progressive_loss_ * len(y)
    total = 0.0
    for x, target in zip(to_dicts(X), y.tolist(), strict=True):
        if hasattr(model, "predict_proba_one"):
            total -= np.log(model.predict_proba_one(x).get(target, 1.0))
        else:
            total += (model.predict_one(x) - target) ** 2
        model.learn_one(x, target)
    return total


def compute_resumed_loss(name, model):
    """Return the mean progressive loss on the rows that follow the saved ones."""
    (X, y), start = make_data(name), ESTIMATORS[name].row_count
    rows = slice(start, start + RESUMED_ROW_COUNT)
    if hasattr(model, "learn_one"):
        return learn_rows(model, X[rows], y[rows]) / RESUMED_ROW_COUNT
    saved_total = model.progressive_loss_ * start
    total = model.partial_fit(X[rows], y[rows]).progressive_loss_ * rows.stop
    return (total - saved_total) / RESUMED_ROW_COUNT


def compute_scores(name, model):
    X = make_data(name)[0][SAVED_ROW_COUNT:]
    if hasattr(model, "predict_proba_one"):
        return np.array([model.predict_proba_one(x)["top"] for x in to_dicts(X)])
    if hasattr(model, "predict_one"):
        return np.array([model.predict_one(x) for x in to_dicts(X)])
    return getattr(model, "decision_function", model.predict)(X)


def squared_loss(weights, row):
    return (jnp.sum(weights * row[0]) - row[1]) ** 2


def bind_run_linear(tx, **options):
    return lambda X, y, resume=None: mg.run_linear(tx, X, y, "squared", resume=resume, **options)


def bind_run_online(tx, features=None):
    return lambda X, y, resume=None: mg.run_online(
        tx, squared_loss, np.zeros(4), (X, y), resume=resume, features=features
    )


RUNS = {
    "linear": lambda X, y, resume=None: mg.run_linear(mg.metagrad(), X, y > 0, resume=resume),
    "bounded": bind_run_linear(
        mg.metagrad_full(mg.PredictionBound(20.0), 4.0, num_slaves=8), record=True
    ),
    "online": bind_run_online(optax.chain(optax.clip(100.0), mg.metagrad())),
    "informed": bind_run_online(mg.metagrad(), lambda row: row[0]),
    "adam": bind_run_online(optax.adam(0.02)),
    "diagonal": bind_run_linear(mg.metagrad(rank=0), record=True, comparator=np.ones(4)),
    "wide_run": bind_run_linear(mg.metagrad(weight_decay=0.001)),
}


def write_estimator(name, output_directory):
    (X, y), sample = make_data(name), ESTIMATORS[name]
    model = sample.make()
    learn_rows(model, X[: sample.row_count], y[: sample.row_count])
    if ".pickle" in sample.suffixes:
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
    if ".joblib" in sample.suffixes:
        joblib.dump(model, output_directory / f"{name}.joblib", compress=name == "wide")
    return {f"{name}_scores": compute_scores(name, model), name: compute_resumed_loss(name, model)}


def write_result(name, output_directory):
    (X, y), run = make_data(name), RUNS[name]
    # The last call has five rows, which keeps the saved history small.
    split, stop = SAVED_ROW_COUNT - 5, SAVED_ROW_COUNT
    saved = run(X[split:stop], y[split:stop], run(X[:split], y[:split]))
    (output_directory / f"{name}.result").write_bytes(pickle.dumps(saved))
    return {name: np.mean(run(X[stop:], y[stop:], saved).losses)}


def run_panel(rows, resume=None):
    """Run two series, with opposite targets, on these rows at a horizon of 5."""
    X, y = (array[rows] for array in make_data("panel"))
    X, y = np.stack([X, X]), np.stack([y, -y])
    return mg.run_panel(mg.metagrad(), X, y, "squared", horizon=5, resume=resume)


def write_panel(name, output_directory):
    saved = run_panel(slice(SAVED_ROW_COUNT))
    (output_directory / f"{name}.panel").write_bytes(pickle.dumps(saved))
    return {name: np.mean(run_panel(slice(SAVED_ROW_COUNT, None), saved).losses)}


def write_unfitted(name, output_directory):
    (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(MetaGradClassifier(alpha=0.5)))
    return {}


def load_expected(directory):
    return {key: x for path in directory.glob("expected*.npz") for key, x in np.load(path).items()}


def write_samples(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    writers = dict.fromkeys(ESTIMATORS, write_estimator) | dict.fromkeys(RUNS, write_result)
    expected = {}
    for name, write in (writers | {"panel": write_panel, "unfitted": write_unfitted}).items():
        if not any(output_directory.glob(f"{name}.*")):
            expected |= write(name, output_directory)
    if expected:
        file_count = len(list(output_directory.glob("expected*.npz")))
        suffix = f"_{file_count + 1}" if file_count else ""
        np.savez(output_directory / f"expected{suffix}.npz", **expected)


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
