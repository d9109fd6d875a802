"""The data directory, and the 44 linear tasks and three portfolio data sets that it holds."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

_DEFAULT_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
# docs/data.md lists the files that the benchmarks and tests read from this directory.
DATA_DIRECTORY = Path(os.environ.get("METAGRAD_DATA_DIR") or _DEFAULT_DIRECTORY).expanduser()
MAX_ROWS = 8192
# Regret can be zero or negative, so ratios are clipped here before their geometric mean is taken.
MIN_RATIO = 0.05


class LinearTask(NamedTuple):
    """A stream of rows and its loss.

    `reference` holds the recorded results: the best fixed weights' loss and those of the peers.
    """

    name: str
    loss: str
    X: np.ndarray
    y: np.ndarray
    reference: dict[str, Any]

    def compute_regret(self, losses: Any) -> float:
        """Return the sum of `losses` minus that of the best fixed weights."""
        return float(np.asarray(losses, float).sum() - self.reference["best_loss"])

    def compute_ratio(self, regret: float) -> float:
        """Return `regret` divided by tuned AdaGrad's, and at least `MIN_RATIO`."""
        return max(regret / self.reference["adagrad_tuned"], MIN_RATIO)

    def shuffle_rows(self, seed: int) -> Self:
        """Return a copy of the task with its rows permuted."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        return self._replace(X=self.X[order], y=self.y[order])


def make_stream(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle the rows, keep `MAX_ROWS`, append a column of ones and map binary labels to ±1."""
    if len(np.unique(y)) == 2:
        y = np.where(y == y.max(), 1.0, -1.0)
    indices = np.random.default_rng(0).permutation(len(y))[:MAX_ROWS]
    return np.c_[X[indices], np.ones(len(indices))], y[indices]


@functools.cache
def load_linear_dataset(name: str) -> tuple[np.ndarray, np.ndarray]:
    X, y = load_svmlight_file(str(DATA_DIRECTORY / "linear" / f"{name}.svm.gz"))
    return make_stream(X.toarray(), y)


def load_linear_tasks(*names: str) -> Iterator[LinearTask]:
    """Yield the tasks on the data sets in `names`, or on all data sets if none is named."""
    for row in pd.read_csv(DATA_DIRECTORY / "tasks.csv").to_dict("records"):
        if not names or row["dataset"] in names:
            yield LinearTask(row["dataset"], row["loss"], *load_linear_dataset(row["dataset"]), row)


def load_price_relatives(name: str) -> np.ndarray:
    """Return each day's prices divided by the previous day's, with one column for each asset."""
    prices = pd.read_csv(DATA_DIRECTORY / "portfolio" / f"{name}.csv.gz").to_numpy()
    return prices[1:] / prices[:-1]


def compute_geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(np.asarray(values)))))


def summarize_ratios(ratios: pd.DataFrame) -> pd.DataFrame:
    """Return the geometric mean and the maximum of each column of `ratios`."""

    def summarize_column(values: Any) -> dict[str, Any]:
        return {"geometric mean": compute_geometric_mean(values), "worst": values.max(skipna=False)}

    return pd.DataFrame({name: summarize_column(values) for name, values in ratios.items()}).T
