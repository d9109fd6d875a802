"""Final wealth from an initial wealth of 1, rebalancing daily with no transaction costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize

import metagrad_optax as mg
from benchmarks.tasks import load_price_relatives

# The rate that Helmbold, Schapire, Singer and Warmuth used on the New York data.
EXPONENTIATED_GRADIENT_RATE = 0.05


def compute_log_loss(weights: jax.Array, relatives: jax.Array) -> jax.Array:
    return -jnp.log(jnp.sum(weights * relatives))


def run_exponentiated_gradient(relatives: np.ndarray) -> float:
    weights, wealth = np.ones(relatives.shape[1]), 1.0
    for daily_relatives in relatives:
        weights = weights / weights.sum()
        wealth *= weights @ daily_relatives
        weights = weights * np.exp(
            EXPONENTIATED_GRADIENT_RATE * daily_relatives / (weights @ daily_relatives)
        )
    return wealth


def run_online_newton_step(relatives: np.ndarray, delta: float) -> float:
    """Return the final wealth of Agarwal, Hazan, Kale and Schapire's (2006) method, with β = 1.

    Their experiments use `delta` = 1/8.
    """
    asset_count = relatives.shape[1]
    weights, wealth = np.full(asset_count, 1 / asset_count), 1.0
    curvature, gradient_sum = np.eye(asset_count), np.zeros(asset_count)
    for daily_relatives in relatives:
        wealth *= weights @ daily_relatives
        gradient = daily_relatives / (weights @ daily_relatives)
        curvature += np.outer(gradient, gradient)
        gradient_sum += 2 * gradient
        # The projection is non-negative least squares, with a penalty row that enforces sum = 1.
        cholesky_factor = np.linalg.cholesky(curvature).T
        penalty = 1e4 * np.abs(cholesky_factor).max()
        target = np.linalg.solve(cholesky_factor.T, delta * gradient_sum)
        matrix = np.r_[cholesky_factor, np.full((1, asset_count), penalty)]
        weights = optimize.nnls(matrix, np.r_[target, penalty])[0]
        weights /= weights.sum()
    return wealth


def compute_best_constant_wealth(relatives: np.ndarray, uniform: np.ndarray) -> float:
    solution = optimize.minimize(
        lambda w: (-np.log(relatives @ w).sum(), -relatives.T @ (1 / (relatives @ w))),
        uniform,
        jac=True,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(np.ones_like(uniform), 1, 1),
    )
    return float(np.exp(-solution.fun))


def measure_final_wealth(relatives: np.ndarray) -> dict[str, float]:
    uniform = np.full(relatives.shape[1], 1 / relatives.shape[1])
    optimizers = {
        "metagrad": mg.metagrad(mg.Simplex()),
        "metagrad_full": mg.metagrad_full(mg.Simplex()),
    }
    runs = {
        name: mg.run_online(tx, compute_log_loss, uniform, relatives)
        for name, tx in optimizers.items()
    }
    return {name: np.exp(-np.asarray(run.losses, float).sum()) for name, run in runs.items()} | {
        "uniform": np.prod(relatives @ uniform),
        "exponentiated gradient": run_exponentiated_gradient(relatives),
        "Online Newton Step, δ = 1/8": run_online_newton_step(relatives, 1 / 8),
        "δ = 1": run_online_newton_step(relatives, 1),
        "best constant": compute_best_constant_wealth(relatives, uniform),
    }


def main() -> None:
    table = {
        name: measure_final_wealth(load_price_relatives(name))
        for name in ("djia", "msci", "nyse_o")
    }
    print(pd.DataFrame(table).T.round(3).to_string())


if __name__ == "__main__":
    main()
