"""Mean loss from row 100 on, divided by that of a Kalman filter tuned in hindsight."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import metagrad_optax as mg
from benchmarks.methods import GRADIENTS_ONLY
from benchmarks.tasks import DATA_DIRECTORY, LinearTask, summarize_ratios

FIRST_ROW = 100
PEERS = ["vw_coin", "river"]


def load_drift_tasks(*names: str) -> Iterator[LinearTask]:
    """Yield the tasks on the data sets in `names`, or on all data sets if none is named."""
    for row in pd.read_csv(DATA_DIRECTORY / "drift.csv").to_dict("records"):
        if names and row["dataset"] not in names:
            continue
        table = pd.read_csv(DATA_DIRECTORY / "drift" / f"{row['dataset']}.csv.gz")
        y = table.pop("target").to_numpy(float)
        if row["loss"] == "logistic":
            y = np.where(y >= len(np.unique(y)) / 2, 1.0, -1.0)
        X = np.c_[table.to_numpy(float), np.ones(len(y))].astype(np.float32)
        yield LinearTask(row["dataset"], row["loss"], X, y, row)


def measure_loss_ratio(tx: Any, task: LinearTask) -> float:
    losses = np.asarray(mg.run_linear(tx, task.X, task.y, task.loss).losses, float)
    return losses[FIRST_ROW:].mean() / task.reference["kalman_tuned"]


def measure_last_label_ratio(task: LinearTask) -> float:
    """Return the loss ratio of predicting the previous target.

    A class is predicted with the constant probability that is best in hindsight.
    """
    changes = np.diff(task.y)[FIRST_ROW - 1 :]
    if task.loss == "squared":
        return np.mean(changes**2) / task.reference["kalman_tuned"]
    probabilities = np.array([np.mean(changes != 0), np.mean(changes == 0)])
    return -probabilities @ np.log(probabilities) / task.reference["kalman_tuned"]


def main() -> None:
    optimizers = {
        "metagrad()": mg.metagrad(),
        "gradients alone": GRADIENTS_ONLY,
        "track=False": mg.metagrad(track=False),
        "rank=0": mg.metagrad(rank=0),
    }
    rows = {
        task.name: {name: measure_loss_ratio(tx, task) for name, tx in optimizers.items()}
        | {"last label": measure_last_label_ratio(task)}
        | {peer: task.reference[peer] / task.reference["kalman_tuned"] for peer in PEERS}
        for task in load_drift_tasks()
    }
    table = pd.DataFrame(rows).T
    print(pd.concat([table, summarize_ratios(table).T]).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
