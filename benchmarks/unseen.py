"""The regret of `metagrad` on held-out unscaled data, other row orders and rescaled problems."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import linprog

import metagrad_optax as mg
from benchmarks import held_out, methods
from benchmarks.tasks import LinearTask, load_linear_tasks, make_stream, summarize_ratios
from metagrad_optax import demo
from metagrad_optax.linear_model import losses

OPTIMIZERS = {"run_linear": mg.metagrad(), "gradients only": methods.GRADIENTS_ONLY}
SHUFFLE_COUNT = 10
SCALE_FACTORS = {"loss × 1e6": (1e6, 1), "loss × 1e-6": (1e-6, 1)}
SCALE_FACTORS |= {"features × 1e6": (1, 1e6), "features × 1e-6": (1, 1e-6)}


def compute_best_loss(X: np.ndarray, y: np.ndarray, loss: str) -> float:
    X = X / np.maximum(np.abs(X).max(axis=0), 1e-300)
    if loss in ("hinge", "absolute"):  # The dual linear programme.
        bounds = np.c_[-np.ones_like(y), np.ones_like(y)]
        bounds = np.sort(np.c_[0 * y, y]) if loss == "hinge" else bounds
        return -linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds).fun
    return float(losses.LOSSES[loss].function(X @ demo.fit_best_weights(X, y, loss), y, None).sum())


def build_held_out_task(name: str, X: np.ndarray, y: np.ndarray, loss: str) -> LinearTask:
    X, y = make_stream(X, y)
    compute_total_losses = jax.vmap(
        lambda rate: mg.run_linear(demo.build_adagrad(rate), X, y, loss).losses.sum()
    )
    best_loss = compute_best_loss(X, y, loss)
    adagrad_regret = float(jnp.nanmin(compute_total_losses(demo.ADAGRAD_RATES))) - best_loss
    return LinearTask(name, loss, X, y, {"best_loss": best_loss, "adagrad_tuned": adagrad_regret})


def load_held_out_tasks() -> Iterator[LinearTask]:
    for name, X, y in held_out.load_classification_datasets():
        for loss in ("hinge", "logistic"):
            yield build_held_out_task(name, X, y == np.unique(y)[1], loss)
    for name, X, y in held_out.load_regression_datasets():
        for loss in ("absolute", "squared"):
            yield build_held_out_task(name, X, y, loss)


def measure_regret_ratios(task: LinearTask) -> dict[str, float]:
    return {
        name: task.compute_ratio(methods.measure_regret(tx, task))
        for name, tx in OPTIMIZERS.items()
    }


@dataclasses.dataclass(frozen=True)
class ScaledLoss:
    """A linear model's loss, multiplied by the factor in the row's third entry."""

    loss: str

    def __call__(self, weights: jax.Array, row: tuple) -> jax.Array:
        return row[2] * losses.LOSSES[self.loss].function(jnp.sum(weights * row[0]), row[1], None)


def get_features(row: tuple) -> jax.Array:
    return row[0]


def measure_rescaling_effect(task: LinearTask) -> dict[str, float]:
    """Return the regret under each of `SCALE_FACTORS`, divided by the unscaled regret."""

    def measure_ratio(tx: Any, loss_factor: float, feature_factor: float) -> float:
        stream = feature_factor * task.X, task.y, np.full(len(task.y), loss_factor, float)
        run = mg.run_online(tx, ScaledLoss(task.loss), 0 * task.X[0], stream, features=get_features)
        return task.compute_ratio(task.compute_regret(np.asarray(run.losses, float) / loss_factor))

    unscaled_ratios = {name: measure_ratio(tx, 1, 1) for name, tx in OPTIMIZERS.items()}
    return {
        f"{name}, {change}": measure_ratio(tx, *factors) / unscaled_ratios[name]
        for name, tx in OPTIMIZERS.items()
        for change, factors in SCALE_FACTORS.items()
    }


def main() -> None:
    table = pd.DataFrame(
        {f"{task.name} {task.loss}": measure_regret_ratios(task) for task in load_held_out_tasks()}
    ).T
    print(f"Held-out data: regret over tuned AdaGrad's\n{table.round(2)}")
    print(summarize_ratios(table).round(2))

    shuffled_ratios, factors = {}, []
    for task in load_linear_tasks():
        jax.clear_caches()
        factors.append(measure_rescaling_effect(task))
        for seed in range(1, SHUFFLE_COUNT + 1):
            shuffled_ratios[seed, f"{task.name} {task.loss}"] = measure_regret_ratios(
                task.shuffle_rows(seed)
            )
    table = pd.DataFrame(shuffled_ratios).T
    print(f"\nThe 44 tasks in {SHUFFLE_COUNT} other orders\n{summarize_ratios(table).round(2)}")
    print(f"\nThe worst task in each order\n{table.groupby(level=0).max().round(2).T.to_string()}")
    print(f"\nThe worst order and task\n{table.idxmax()}")
    print("\nRegret when rescaled, over the unscaled regret")
    print(summarize_ratios(pd.DataFrame(factors)).round(2))


if __name__ == "__main__":
    main()
