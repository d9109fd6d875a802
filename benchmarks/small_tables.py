"""Test error of the default `fit` on small regression tables, over that of least squares."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

from benchmarks.tasks import compute_geometric_mean
from metagrad_optax.sklearn import MetaGradRegressor

WEIGHTS, TEST_ROW_COUNT, SEED_COUNT = np.array([1, -2, 0.5, 3, -1]), 1000, 20

Table = tuple[np.ndarray, np.ndarray]


def make_monthly_table(rng: np.random.Generator, row_count: int) -> Table:
    """Return months with a trend and a season. The test rows are the following year."""
    months = np.arange(row_count + 12)
    X = np.column_stack([months, np.sin(months * np.pi / 6), np.cos(months * np.pi / 6)])
    return X, 100 + X @ [2, 10, 5] + rng.normal(size=len(X))


def make_normal_table(
    rng: np.random.Generator, row_count: int, noise: float = 1, shared_factor: float = 0
) -> Table:
    """Return five normal columns, to each of which a multiple of the first is added."""
    X = rng.normal(size=(row_count + TEST_ROW_COUNT, len(WEIGHTS)))
    X += shared_factor * X[:, :1]
    return X, X @ WEIGHTS + noise * rng.normal(size=len(X))


# Each table's generator and number of training rows.
TABLES: dict[str, tuple[Callable[..., Table], int]] = {
    "12 months": (make_monthly_table, 12),
    "12 rows": (make_normal_table, 12),
    "50 rows": (make_normal_table, 50),
    "200 rows": (make_normal_table, 200),
    "20 rows, noise 0.01": (functools.partial(make_normal_table, noise=0.01), 20),
    "20 rows, correlated": (functools.partial(make_normal_table, shared_factor=10), 20),
    "20 rows, noise 4": (functools.partial(make_normal_table, noise=4), 20),
    "20 rows, noise 20": (functools.partial(make_normal_table, noise=20), 20),
}


def measure_error_ratios(name: str, seeds: Iterable[int], **options: object) -> np.ndarray:
    """Return the ratio for each seed, for a regressor with these options."""
    (make_table, row_count), ratios = TABLES[name], []
    for seed in seeds:
        X, y = make_table(np.random.default_rng(seed), row_count)
        actual, exact = (
            np.mean((model.fit(X[:row_count], y[:row_count]).predict(X) - y)[row_count:] ** 2)
            for model in (MetaGradRegressor(progress=False, **options), LinearRegression())
        )
        ratios.append(actual / exact)
    return np.array(ratios)


def main() -> None:
    rows, seeds = {}, range(SEED_COUNT)
    for name in TABLES:
        ratios, one_pass = (measure_error_ratios(name, seeds, max_iter=n) for n in (None, 1))
        rows[name] = compute_geometric_mean(ratios), ratios.max(), compute_geometric_mean(one_pass)
    table = pd.DataFrame(rows, ["geometric mean", "worst", "one pass"]).T
    print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
