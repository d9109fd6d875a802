"""The recomputed peers agree with closed forms, with Optax and with the recorded tables."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import metagrad_optax as mg
from benchmarks.peers import __main__ as command
from benchmarks.peers import comparator, gradient_methods, kalman, tables
from benchmarks.peers.scoring import compute_losses
from metagrad_optax.demo import build_adagrad


@pytest.mark.parametrize("block_size", [1, 7])
def test_kalman_filter_without_process_noise_is_ridge_regression(block_size, rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    expected = []
    for index, x in enumerate(X):
        rows = slice(index - index % block_size)
        expected.append(x @ np.linalg.solve(np.eye(3) + X[rows].T @ X[rows], X[rows].T @ y[rows]))
    predictions = kalman.predict_kalman(X, y, "squared", block_size)
    np.testing.assert_allclose(predictions[:, 0], expected, atol=1e-12)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "absolute", "squared"])
def test_no_perturbation_lowers_the_comparators_loss(loss, rng):
    X = rng.normal(size=(80, 3))
    y = np.sign(X @ [1, -2, 0.5] + 2 * rng.normal(size=80))
    weights = comparator.fit_comparator(X, y, loss)
    perturbed = weights + 0.01 * rng.normal(size=(100, 3))
    perturbed_losses = compute_losses(loss, perturbed @ X.T, y).sum(axis=1)
    assert compute_losses(loss, X @ weights, y).sum() <= perturbed_losses.min()


@pytest.mark.parametrize(
    ("loss", "labels"), [("squared", [0.5, 3]), ("logistic", [-1, 1]), ("softmax", [0, 1, 2])]
)
def test_sparse_adagrad_equals_optax(loss, labels, rng):
    X, y = rng.normal(size=(60, 5)) * (rng.random((60, 5)) < 0.5), rng.choice(labels, 60)
    expected = mg.run_linear(build_adagrad(0.25), X, y, loss).losses.mean()
    mean_loss = gradient_methods.measure_sparse_adagrad(sparse.csr_array(X), y, loss, 0.25)
    assert mean_loss == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "dataset", "columns", "tolerance"),
    [
        ("experts", "french_load", "uniform best_expert mlpol fixed_share_tuned", 1e-5),
        ("experts", "trump_approval", "uniform best_expert mlpol fixed_share_tuned", 1e-5),
        ("drift", "air_quality", "kalman_tuned river", 1e-5),
        ("drift", "keystroke", "kalman_tuned", 0.02),
        ("drift_blocks", "air_quality", "kalman_tuned", 1e-5),
        ("sparse", "criteo", "adagrad_tuned", 1e-5),
        pytest.param(
            "tasks",
            "heart",
            "best_loss u_norm2 u_norm_inf max_prediction adagrad_tuned adam_tuned cocob dog river",
            1e-4,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_recomputed_values_equal_the_recorded_ones(name, dataset, columns, tolerance, data):
    computed = tables.TABLES[name].compute_frame([dataset], run_vowpal_wabbit=False)
    recorded = pd.read_csv(data / f"{name}.csv", index_col=computed.index.names)
    expected = recorded.loc[computed.index, columns.split()]
    np.testing.assert_allclose(computed[columns.split()], expected, rtol=tolerance)


def write_forecasts(data_directory):
    """Write two forecasters with errors of 1 and -3, whose mean has a squared error of 1."""
    (data_directory / "experts").mkdir()
    y = np.arange(50.0)
    table = pd.DataFrame({"high": y + 1, "low": y - 3, "target": y})
    table.to_csv(data_directory / "experts" / "biased.csv.gz", index=False)


def test_environment_variable_selects_a_directory_with_no_recorded_table(tmp_path):
    write_forecasts(tmp_path)
    subprocess.run(
        [sys.executable, "-m", "benchmarks.peers", "experts", "--output", tmp_path / "experts.csv"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"METAGRAD_DATA_DIR": str(tmp_path)},
        check=True,
    )
    table = pd.read_csv(tmp_path / "experts.csv", index_col="dataset")
    assert list(table.index) == ["biased"]
    assert table.loc["biased", "uniform"] == 1
    assert table.loc["biased", "fixed_share_tuned"] < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drift"], "Set METAGRAD_DATA_DIR"),
        (["experts", "absent"], "got ['absent']"),
        (["experts", "--output", "experts/biased.csv.gz"], "must be a new file"),
        (["experts", "--output", "absent/experts.csv"], "in an existing directory"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, tmp_path, monkeypatch, capsys):
    write_forecasts(tmp_path)
    monkeypatch.chdir(tmp_path)
    for module in (command, tables):
        monkeypatch.setattr(module, "DATA_DIRECTORY", tmp_path)
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
