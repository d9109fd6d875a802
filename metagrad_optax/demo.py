"""Regret on unscaled data sets from scikit-learn: `python -m metagrad_optax.demo`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

import metagrad_optax as mg

ADAGRAD_RATES = 2.0 ** np.arange(-24, 12)


def build_adagrad(rate: jax.Array) -> optax.GradientTransformation:
    return optax.adagrad(rate, initial_accumulator_value=0.0, eps=1e-30)


def load_problems() -> Iterator[tuple]:
    """Yield the name, features, targets and loss of each problem."""
    yield "diabetes", *datasets.load_diabetes(return_X_y=True, scaled=False), "squared"
    wine = datasets.load_wine().data
    yield "wine (alcohol)", wine[:, 1:], wine[:, 0], "squared"
    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True), "logistic"


def fit_best_weights(X: np.ndarray, y: np.ndarray, loss: str) -> np.ndarray:
    """Return the comparator. A small penalty keeps it finite when the classes are separable."""
    if loss == "squared":
        return np.linalg.lstsq(X, y)[0]
    model = LogisticRegression(alpha=0.01, fit_intercept=False, solver="newton-cholesky")
    return model.fit(X, y).coef_[0]


def measure_regrets(X: np.ndarray, y: np.ndarray, loss: str) -> list[jax.Array]:
    """Return the regrets of `metagrad`, `metagrad_full`, OGD and AdaGrad at its best rate."""
    order = np.random.default_rng(0).permutation(len(y))
    X, y = np.c_[X, np.ones(len(y))][order], y[order]
    best_weights = fit_best_weights(X, y, loss)
    radius, prediction_bound = np.linalg.norm(best_weights), 3 * np.abs(X @ best_weights).max()

    def measure_regret(tx: optax.GradientTransformation) -> jax.Array:
        return mg.run_linear(tx, X, y, loss, comparator=best_weights).regret[-1]

    return [
        measure_regret(mg.metagrad()),
        measure_regret(mg.metagrad_full(mg.PredictionBound(prediction_bound), radius)),
        measure_regret(mg.ogd(mg.Ball(radius))),
        jnp.nanmin(jax.vmap(lambda rate: measure_regret(build_adagrad(rate)))(ADAGRAD_RATES)),
    ]


def main() -> None:
    print("Regret in one pass over unscaled data: the total loss minus the best fixed model's.")
    print("metagrad_full and OGD are given that model's norm. AdaGrad gets its best of 36 rates.\n")
    names = "metagrad()", "metagrad_full", "OGD", "AdaGrad"
    print(f"{'':26}", *(f"{name:>16}" for name in names))
    for name, X, y, loss in load_problems():
        print(
            f"{name + ', ' + loss:26}",
            *(f"{value:16,.0f}" for value in measure_regrets(X, y, loss)),
        )


if __name__ == "__main__":
    main()
