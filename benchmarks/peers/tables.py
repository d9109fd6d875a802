"""The rows of each recorded table, computed from one data file and nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.drift import FIRST_ROW
from benchmarks.horizon import BLOCK_SIZES
from benchmarks.peers.comparator import describe_comparator
from benchmarks.peers.fixed_share import tune_fixed_share
from benchmarks.peers.gradient_methods import measure_total_losses, tune_sparse_adagrad
from benchmarks.peers.kalman import tune_kalman
from benchmarks.peers.libraries import (
    VOWPAL_WABBIT_FLAGS,
    measure_river_losses,
    measure_vowpal_wabbit_losses,
)
from benchmarks.sparse import load_dataset
from benchmarks.spoiled_forecasts import predict_mlpol
from benchmarks.tasks import DATA_DIRECTORY, load_linear_dataset

type Rows = Iterator[dict[str, Any]]

# A drifting table's target is a class index if it has at most this many values.
MAX_CLASS_COUNT = 6
# These columns of tasks.csv hold the paper's published results, so they are left empty.
PUBLISHED_COLUMNS = "metagrad_full", "metagrad_sketch", "metagrad_coordinate"


def _load_csv(subdirectory: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    table = pd.read_csv(DATA_DIRECTORY / subdirectory / f"{name}.csv.gz")
    y = table.pop("target").to_numpy(float)
    return table.to_numpy(float), y


def _load_drift_dataset(name: str) -> tuple[np.ndarray, np.ndarray, str]:
    X, y = _load_csv("drift", name)
    value_count = len(np.unique(y))
    if value_count > MAX_CLASS_COUNT:
        return X, y, "squared"
    return X, np.where(y >= value_count / 2, 1.0, -1.0), "logistic"


def compute_linear_rows(name: str, vw_columns: Sequence[str]) -> Rows:
    X, y = load_linear_dataset(name)
    for loss in ("hinge", "logistic") if len(np.unique(y)) == 2 else ("absolute", "squared"):
        comparator = describe_comparator(X, y, loss)
        totals = measure_total_losses(X, y, loss)
        totals["river"] = measure_river_losses(X[:, :-1], y, loss).sum()
        for column in vw_columns:
            totals[column] = measure_vowpal_wabbit_losses(X[:, :-1], y, loss, column).sum()
        regrets = {column: total - comparator["best_loss"] for column, total in totals.items()}
        yield {"loss": loss} | comparator | regrets | dict.fromkeys(PUBLISHED_COLUMNS, np.nan)


def compute_drift_rows(name: str, vw_columns: Sequence[str]) -> Rows:
    X, y, loss = _load_drift_dataset(name)
    losses = {column: measure_vowpal_wabbit_losses(X, y, loss, column) for column in vw_columns}
    losses["river"] = measure_river_losses(X, y, loss)
    means = {column: values[FIRST_ROW:].mean() for column, values in losses.items()}
    yield {"loss": loss, "kalman_tuned": tune_kalman(X, y, loss, FIRST_ROW)} | means


def compute_block_rows(name: str, vw_columns: Sequence[str]) -> Rows:
    X, y, loss = _load_drift_dataset(name)
    for block_size in BLOCK_SIZES:
        mean_loss = tune_kalman(X, y, loss, max(FIRST_ROW, 2 * block_size), block_size)
        yield {"block_size": block_size, "kalman_tuned": mean_loss}


def compute_sparse_rows(name: str, vw_columns: Sequence[str]) -> Rows:
    X, y = load_dataset(name)
    labels = np.unique(y)
    if len(labels) == 2:
        loss, y = "logistic", np.where(y == labels[1], 1.0, -1.0)
    else:
        loss = "softmax" if np.array_equal(labels, np.arange(len(labels))) else "squared"
    adagrad_loss = tune_sparse_adagrad(sparse.hstack([X, np.ones((len(y), 1))], "csr"), y, loss)
    yield {"loss": loss, "adagrad_tuned": adagrad_loss} | {
        column: measure_vowpal_wabbit_losses(X, y, loss, column).mean() for column in vw_columns
    }


def compute_expert_rows(name: str, vw_columns: Sequence[str]) -> Rows:
    forecasts, y = _load_csv("experts", name)
    yield {
        "uniform": np.mean((forecasts.mean(axis=1) - y) ** 2),
        "best_expert": np.mean((forecasts - y[:, None]) ** 2, axis=0).min(),
        "mlpol": np.mean((predict_mlpol(forecasts, y) - y) ** 2),
        "fixed_share_tuned": tune_fixed_share(forecasts, y),
    }


class Table(NamedTuple):
    """A recorded table. Its rows are identified by `dataset` and `key_columns`."""

    subdirectory: str
    compute_rows: Callable[[str, Sequence[str]], Rows]
    key_columns: tuple[str, ...] = ()
    vw_columns: tuple[str, ...] = ()

    def list_datasets(self) -> list[str]:
        paths = (DATA_DIRECTORY / self.subdirectory).glob("*.gz")
        return sorted(path.name.rsplit(".", 2)[0] for path in paths)

    def compute_frame(self, datasets: Sequence[str], run_vowpal_wabbit: bool) -> pd.DataFrame:
        """Return the rows of `datasets`. The columns of a peer that is not run are NaN."""
        rows = [
            {"dataset": name} | row
            for name in datasets
            for row in self.compute_rows(name, self.vw_columns if run_vowpal_wabbit else ())
        ]
        frame = pd.DataFrame(rows).set_index(["dataset", *self.key_columns])
        return (
            frame if run_vowpal_wabbit else frame.assign(**dict.fromkeys(self.vw_columns, np.nan))
        )


TABLES = {
    "tasks": Table("linear", compute_linear_rows, ("loss",), tuple(VOWPAL_WABBIT_FLAGS)),
    "drift": Table("drift", compute_drift_rows, ("loss",), ("vw", "vw_coin")),
    "drift_blocks": Table("drift", compute_block_rows, ("block_size",)),
    "sparse": Table("sparse", compute_sparse_rows, ("loss",), ("vw", "vw_coin")),
    "experts": Table("experts", compute_expert_rows),
}
