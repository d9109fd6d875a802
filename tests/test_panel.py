"""`run_panel` equals a loop over `run_linear`, on one device, on a mesh and on two hosts."""

import pickle
import re

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.sharding import AxisType

import metagrad_optax as mg
from metagrad_optax.panel import execution
from tests import panel_hosts, two_hosts
from tests.meshes import make_cpu_mesh
from tests.panel_hosts import FEATURE_COUNT, ROW_COUNT, SERIES_COUNT, make_panel

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
TX, (X, Y) = mg.metagrad(), make_panel()


def run_panel(X=X, y=Y, **options):
    return mg.run_panel(TX, X, y, "squared", **options)


def assert_close(actual, expected):
    tolerance = 2e-4 if np.asarray(actual).dtype == np.float32 else 1e-9
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def assert_matches_run(panel, index, run, rows=slice(None)):
    assert_close(np.asarray(panel.losses)[index, rows], run.losses)
    assert_close(np.asarray(panel.predictions)[index, rows], run.predictions)
    assert_close(np.asarray(panel.params)[index], run.params)
    assert np.asarray(panel.rounds)[index] == run.rounds


def mask_rows(rows):
    """Return the panel with NaN outside `rows`. It has the same shape, and so the same program."""
    is_kept = np.zeros(Y.shape, bool)
    is_kept[:, rows] = True
    return np.where(is_kept[:, :, None], X, np.nan), np.where(is_kept, Y, np.nan)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_each_series_equals_run_linear(dtype):
    with jax.enable_x64(dtype == "float64"):
        panel = run_panel()
        assert panel.params.dtype == dtype
        for index in range(SERIES_COUNT):
            assert_matches_run(panel, index, mg.run_linear(TX, X[index], Y[index], "squared"))
    assert np.mean(np.asarray(panel.losses)[:, -20:]) < 0.05 * np.mean(Y**2)


def test_resumed_and_pickled_calls_equal_one_call_with_no_compilation(compilations):
    expected, panel, predictions = run_panel(), None, []
    compilations.clear()
    for rows in np.split(np.arange(ROW_COUNT), [0, 1, 2, 30]):
        panel = pickle.loads(pickle.dumps(run_panel(*mask_rows(rows), resume=panel)))
        predictions.append(np.asarray(panel.predictions)[:, rows])
    assert not compilations
    np.testing.assert_array_equal(np.hstack(predictions), expected.predictions)
    jax.tree.map(np.testing.assert_array_equal, panel.end, expected.end)


def test_series_may_differ_in_length_and_be_data_frames():
    lengths = [ROW_COUNT, 0, 1, 2, 17, 40, 59, 3]
    frames = [pd.DataFrame(x[:n], columns=[*"abc"]) for x, n in zip(X, lengths, strict=True)]
    frames[4] = frames[4][[*"cab"]]
    panel = run_panel(frames, [y[:n].tolist() for y, n in zip(Y, lengths, strict=True)])
    for index, length in enumerate(lengths):
        run = mg.run_linear(TX, X[index, :length], Y[index, :length], "squared")
        if length:
            assert_matches_run(panel, index, run, slice(length))
        assert np.isnan(np.asarray(panel.predictions)[index, length:]).all()
    assert not np.asarray(panel.params)[1].any()


def test_a_row_with_no_target_is_predicted_and_not_learned(rng):
    is_missing, weights = rng.random(Y.shape) < 0.3, rng.uniform(0.5, 2, Y.shape)
    is_missing[0, 0] = is_missing[:, -1] = True
    panel = run_panel(y=np.where(is_missing, np.nan, Y), sample_weight=weights)
    np.testing.assert_array_equal(np.isnan(panel.losses), is_missing)
    for index, is_kept in enumerate(~is_missing):
        rows = X[index, is_kept], Y[index, is_kept]
        run = mg.run_linear(TX, *rows, "squared", sample_weight=weights[index, is_kept])
        assert_matches_run(panel, index, run, is_kept)
        next_run = mg.run_linear(TX, X[index, -1:], Y[index, -1:], "squared", resume=run)
        assert_close(np.asarray(panel.predictions)[index, -1], next_run.predictions[0])


@pytest.mark.parametrize("row", [0, 31, ROW_COUNT - 1])
@pytest.mark.parametrize(
    ("array_index", "value"), [(0, np.nan), (0, 1e300), (1, np.inf), (1, 1e30), (2, -1)]
)
def test_a_failed_series_is_named_and_keeps_its_state(array_index, value, row):
    first, arrays = run_panel(), [X.copy(), Y.copy(), np.ones_like(Y)]
    expected = run_panel(resume=first)
    arrays[array_index][5, row] = value
    with pytest.warns(RuntimeWarning, match=f"1 series failed.*series 5 at row {row}\\."):
        panel = run_panel(*arrays[:2], sample_weight=arrays[2], resume=first)
    assert panel.find_failures() == {5: row}
    expected_losses = np.array(expected.losses)
    expected_losses[5, row:] = np.nan
    np.testing.assert_array_equal(panel.losses, expected_losses)
    for actual, before, after in zip(
        *(map(np.asarray, jax.tree.leaves(x.end)) for x in (panel, first, expected)), strict=True
    ):
        np.testing.assert_array_equal(actual[5], before[5])
        np.testing.assert_array_equal(np.delete(actual, 5, 0), np.delete(after, 5, 0))


@pytest.mark.parametrize("row", [10, ROW_COUNT - 1])
def test_an_update_that_overflows_is_reported_at_its_own_row(row):
    y = np.zeros_like(Y)
    y[2, row] = 1e18
    with pytest.warns(RuntimeWarning, match="series 2"):
        panel = mg.run_panel(optax.sgd(1e25), X, y, "squared")
    assert panel.find_failures() == {2: row}
    assert np.isfinite(panel.params).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"loss": "squared"}, {"loss": "quantile", "quantile": 0.9}], ids=str
)
def test_a_horizon_equals_run_linear_and_counts_rows_with_no_target(options, rng):
    is_missing, panel, predictions = rng.random(Y.shape) < 0.2, None, []
    for rows in (slice(25), slice(25, None)):
        features, y = mask_rows(rows)
        y[is_missing] = np.nan
        panel = mg.run_panel(TX, features, y, horizon=7, resume=panel, **options)
        predictions.append(np.asarray(panel.predictions)[:, rows])
    for index, is_kept in enumerate(~is_missing):
        y = Y[index] * is_kept
        run = mg.run_linear(TX, X[index], y, horizon=7, sample_weight=is_kept, **options)
        assert_close(np.hstack(predictions)[index], run.predictions)
        assert_close(np.asarray(panel.params)[index], run.params)


def test_another_optimizer_with_labels_of_many_classes():
    tx = optax.chain(optax.add_noise(1e-3, 0.5, key=jax.random.key(0)), optax.adam(0.1))
    labels = np.array(["low", "middle", "top"], object)[np.digitize(Y, [-1, 1])]
    labels[:, 9] = None
    panel, rows = mg.run_panel(tx, X, labels.tolist(), "softmax"), np.arange(ROW_COUNT) != 9
    assert panel.classes == ("low", "middle", "top")
    for index in (0, 7):
        run = mg.run_linear(
            tx, X[index, rows], labels[index, rows], "softmax", classes=panel.classes
        )
        assert_matches_run(panel, index, run, rows)


@pytest.mark.parametrize("convert", [np.ma.asarray, list], ids=["array", "list"])
def test_a_masked_label_is_missing(convert):
    tx, labels = optax.sgd(0.1), np.ma.array(Y > 0, float)
    labels[:, 9] = np.ma.masked
    panel, expected = (mg.run_panel(tx, X, y) for y in (convert(labels), labels.filled(np.nan)))
    np.testing.assert_array_equal(panel.losses, expected.losses)


@pytest.mark.slow
def test_batches_of_series_equal_one_batch():
    expected, indices = run_panel(), np.arange(1009) % SERIES_COUNT
    panel = run_panel(X[indices], Y[indices])
    assert sum(x.size for x in jax.tree.leaves(panel.end)) > 3 * execution.CPU_BATCH_ELEMENTS
    assert_close(panel.predictions, np.asarray(expected.predictions)[indices])


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)], ids=str
)
def test_a_mesh_splits_the_series_with_no_communication(axis_type, monkeypatch, default_cpu):
    mesh = make_cpu_mesh(axis_type, x=4, y=2)
    expected, programs, compile_panel = run_panel(resume=run_panel()), [], execution.compile_panel

    def record_program(*options):
        def run(*arguments):
            programs.append(compile_panel(*options).lower(*arguments).compile())
            return programs[-1](*arguments)

        return run

    monkeypatch.setattr(execution, "compile_panel", record_program)
    with jax.set_mesh(mesh):
        first = run_panel()
    sharded_features = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    for panel in (run_panel(resume=first), run_panel(sharded_features, resume=first)):
        assert_close(panel.predictions, expected.predictions)
        leaves = jax.tree.leaves((panel.losses, panel.end))
        assert {x.sharding.shard_shape(x.shape)[0] for x in leaves} == {1}
    assert not re.search(r"all-(gather|reduce|to-all)|collective", programs[0].as_text())

    uneven = run_panel(X[:5], Y[:5], mesh=mesh, resume=run_panel(X[:5], Y[:5], mesh=mesh))
    assert_close(uneven.predictions, np.asarray(expected.predictions)[:5])


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    results = two_hosts.run_processes("tests.panel_hosts", tmp_path)
    with pytest.warns(RuntimeWarning, match="series 6"):
        expected = panel_hosts.run_two_calls(lambda array: array, None)
    assert_close(results["predictions"], expected.predictions)
    assert_close(results["params"], expected.params)
    np.testing.assert_array_equal(results["failed_rows"], expected.failed_rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[0], "y": Y[0]}, "use `run_linear`"),
        ({"y": Y.T}, r"\(series, rows\)"),
        ({"sample_weight": Y[0]}, r"\(series, rows\)"),
        ({"X": list(X), "y": [Y[0, :5], *Y[1:]]}, "In series 0"),
        ({"X": [X[0, :, :2], *X[1:]]}, "same columns"),
        ({"X": np.tile(X, (1, 2, 1)) + 1.7e9, "y": np.tile(Y, 2)}, "too little for float32"),
        ({"horizon": 0}, "`horizon` must be a positive integer"),
        ({"quantile": [0.1, 0.9]}, "`quantile` must be a single level"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_panel(**arguments)


def test_a_resumed_call_must_match_the_first():
    first = run_panel()
    with pytest.raises(ValueError, match="`horizon` must be 1"):
        run_panel(resume=first, horizon=2)
    with pytest.raises(ValueError, match=rf"\({SERIES_COUNT}, {FEATURE_COUNT}\), but it implies"):
        run_panel(X[:3], Y[:3], resume=first)
    with pytest.raises(ValueError, match="`tx` and `loss` must be those of `resume`"):
        mg.run_panel(optax.adam(0.1), X, Y, "squared", resume=first)
