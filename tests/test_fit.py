"""When an unpenalised `fit` runs to the exact solution, and when it stops before it."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.linear_model import LinearRegression, QuantileRegressor

from benchmarks import small_tables
from benchmarks.small_tables import WEIGHTS
from metagrad_optax.sklearn import MetaGradRegressor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.arange(5), 2 * np.arange(5) + 1),
        (np.arange(2), np.array([3, -1])),
        (np.arange(2020, 2024), np.array([1e6, 2.1e6, 2.9e6, 4e6])),
    ],
)
def test_a_few_points_give_the_least_squares_line(x, y):
    model = MetaGradRegressor().fit(x[:, None], y)
    np.testing.assert_allclose([model.coef_[0], model.intercept_], np.polyfit(x, y, 1), 1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("12 months", marks=pytest.mark.slow),
        "12 rows",
        "50 rows",
        "200 rows",
        "20 rows, noise 0.01",
        "20 rows, correlated",
    ],
)
def test_a_small_table_with_a_clear_signal_matches_least_squares(name):
    assert small_tables.measure_error_ratios(name, range(4)).max() < 1.05


def test_a_small_table_with_a_weak_signal_is_not_overfitted():
    assert small_tables.measure_error_ratios("20 rows, noise 20", range(10)).mean() < 0.9


def test_constant_and_repeated_columns_do_not_prevent_convergence(rng):
    X = rng.normal(size=(15, 5))
    X[:, 2:] = np.column_stack([X[:, 0], np.full(15, 0.1), np.zeros(15)])
    y = X[:, :2] @ [3, -2] + 0.1 * rng.normal(size=15)
    predictions = [
        model.fit(X, y).predict(X) for model in (MetaGradRegressor(), LinearRegression())
    ]
    np.testing.assert_allclose(*predictions, atol=0.01)


def test_the_pass_count_reproduces_a_fit_with_restarts(rng):
    X, y = (x[:20] for x in small_tables.make_normal_table(rng, 20, noise=1e-3))
    model = MetaGradRegressor().fit(X, y)
    assert model.n_iter_ < 100
    np.testing.assert_allclose(model.coef_, WEIGHTS, atol=2e-3)
    repeated = MetaGradRegressor(max_iter=model.n_iter_).fit(X, y)
    np.testing.assert_array_equal(repeated.coef_, model.coef_)


@pytest.mark.slow
def test_a_small_median_regression_matches_the_exact_solver(rng):
    X, y = small_tables.make_normal_table(rng, 15, noise=0.3)
    actual, exact = (
        metrics.mean_absolute_error(y[15:], model.fit(X[:15], y[:15]).predict(X[15:]))
        for model in (MetaGradRegressor("absolute"), QuantileRegressor(alpha=0))
    )
    assert actual < 1.05 * exact


@pytest.mark.parametrize("scale", [1e3, 1e6])
def test_large_counts_reach_the_poisson_noise_level(scale):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(6000, 5))
        y = rng.poisson(scale * np.exp(X @ WEIGHTS / 5))
        model = MetaGradRegressor("poisson").fit(X[:3000], y[:3000])
        assert metrics.mean_poisson_deviance(y[3000:], model.predict(X[3000:])) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [500, 1500])
def test_a_regression_on_rare_words_is_not_overfitted(row_count, rng):
    frequencies = 0.5 / np.arange(1, 801) ** 0.8
    X = sparse.csr_array(rng.random((row_count + 2000, 800)) < frequencies, dtype=float)
    y = X[:, :5] @ (3 * WEIGHTS) + rng.normal(size=X.shape[0])
    actual, exact = (
        metrics.mean_squared_error(
            y[row_count:], model.fit(X[:row_count], y[:row_count]).predict(X[row_count:])
        )
        for model in (MetaGradRegressor(), LinearRegression())
    )
    assert actual < 0.8 * exact
