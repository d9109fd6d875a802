"""Estimators and results that any release pickled must load, and continue with the same loss."""

import copy
import io
import pickle
from pathlib import Path

import jax
import joblib
import numpy as np
import pytest
from sklearn.base import clone

import metagrad_optax as mg
from metagrad_optax.core.pickling import FORMAT
from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor
from tests import estimator_samples as samples
from tests import streams
from tests.estimator_samples import RESUMED_ROW_COUNT, SAVED_ROW_COUNT

SAVED_DIRECTORY = Path(__file__).parent / "saved"
# The limit on the loss after loading, relative to that of the release that saved the sample.
MAX_LOSS_RATIO = 1.05
PUBLIC_MODULES = ("metagrad_optax", "metagrad_optax.sklearn", "metagrad_optax.river")


def parametrize_paths(*patterns):
    paths = sorted(path for pattern in patterns for path in SAVED_DIRECTORY.glob(pattern))
    paths = [path for path in paths if path.stem != "unfitted"]
    ids = [str(path.relative_to(SAVED_DIRECTORY)) for path in paths]
    return pytest.mark.parametrize("path", paths, ids=ids)


class PublicUnpickler(pickle.Unpickler):
    """Fails on any reference to a private name of the package, or to an unexpected library."""

    def find_class(self, module, name):
        if module.startswith("metagrad_optax"):
            assert module in PUBLIC_MODULES, (module, name)
        else:
            assert module.split(".")[0] in ("numpy", "jax", "optax", "builtins"), (module, name)
        return super().find_class(module, name)


def copy_through_pickle(value):
    return PublicUnpickler(io.BytesIO(pickle.dumps(value))).load()


@parametrize_paths("*/fitted/*.pickle", "*/fitted/*.joblib")
@pytest.mark.slow
def test_a_saved_estimator_predicts_the_same_and_continues(path):
    name, expected = path.stem, samples.load_expected(path.parent)
    model = joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())
    unfitted = model.clone() if hasattr(model, "learn_one") else clone(model)
    expected_model = samples.ESTIMATORS[name].make()
    if path.parts[-3] in ("format_1", "format_2") and name != "combiner":
        expected_model.horizon = 1
    assert repr(unfitted) == repr(expected_model)
    copied = copy_through_pickle(model)
    # A sparse weight is a float32 sum, which format 2 computed in another order.
    tolerance = 2e-6 if path.parts[-3] == "format_2" and "wide" in name else 0
    for estimator in (model, copied):
        scores = samples.compute_scores(name, estimator)
        np.testing.assert_allclose(scores, expected[f"{name}_scores"], 1e-12, tolerance)
    loss = samples.compute_resumed_loss(name, model)
    assert loss < MAX_LOSS_RATIO * expected[name]
    assert loss == samples.compute_resumed_loss(name, copied)
    assert not np.array_equal(samples.compute_scores(name, model), scores)


def test_a_wide_model_of_format_1_stays_dense():
    model = joblib.load(SAVED_DIRECTORY / "format_1" / "fitted" / "wide.joblib")
    assert model.__getstate__()["_record"]["model"]["config"]["rank"] is None


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_an_estimator_saved_after_few_rows_continues(name):
    X, y = streams.make_correlated_data(np.random.default_rng(0), 200, 3)
    model, expected = pickle.loads((SAVED_DIRECTORY / "format_1" / f"{name}.pickle").read_bytes())
    model.partial_fit(X[190:], (y > 0 if name == "classifier" else y)[190:])
    assert np.linalg.norm(model.coef_ - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("*/fitted/unfitted.pickle")))
def test_an_unfitted_estimator_loads(path):
    model = pickle.loads(path.read_bytes())
    horizon = 1 if path.parts[-3] in ("format_1", "format_2") else None
    assert model.get_params() == MetaGradClassifier(alpha=0.5, horizon=horizon).get_params()
    assert not hasattr(model, "coef_")


@parametrize_paths("*/fitted/*.result")
def test_a_saved_result_resumes(path):
    saved, (X, y) = pickle.loads(path.read_bytes()), samples.make_data(path.stem)
    assert isinstance(saved, mg.Result)
    assert saved.rounds == SAVED_ROW_COUNT
    assert np.all(np.sign(saved.average[:4]) == np.sign(saved.params[:4]))
    run = samples.RUNS[path.stem](X[SAVED_ROW_COUNT:], y[SAVED_ROW_COUNT:], saved)
    assert (run.rounds, len(run.losses)) == (SAVED_ROW_COUNT + RESUMED_ROW_COUNT, RESUMED_ROW_COUNT)
    assert np.mean(run.losses) < MAX_LOSS_RATIO * samples.load_expected(path.parent)[path.stem]
    assert not np.array_equal(run.params, saved.params)
    copied = copy_through_pickle(run)
    assert copied.format == FORMAT
    jax.tree.map(np.testing.assert_array_equal, copied, run)


@parametrize_paths("*/fitted/*.panel")
def test_a_saved_panel_resumes(path):
    saved = PublicUnpickler(io.BytesIO(path.read_bytes())).load()
    assert isinstance(saved, mg.PanelResult)
    run = samples.run_panel(slice(SAVED_ROW_COUNT, None), saved)
    np.testing.assert_array_equal(run.rounds, [SAVED_ROW_COUNT + RESUMED_ROW_COUNT] * 2)
    assert np.mean(run.losses) < MAX_LOSS_RATIO * samples.load_expected(path.parent)[path.stem]


@pytest.mark.parametrize("name", ["linear", "wide_run"])
def test_the_master_of_a_format_2_result_is_readable(name):
    saved = pickle.loads((SAVED_DIRECTORY / "format_2" / "fitted" / f"{name}.result").read_bytes())
    assert mg.read_master(saved.state).weights.sum() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_every_pickle_protocol_and_copy_gives_an_independent_model(protocol):
    X, y = (array[:200] for array in samples.make_data("runs"))
    model = MetaGradRegressor().partial_fit(X, y)
    expected = model.predict(X)
    for copied in (pickle.loads(pickle.dumps(model, protocol)), copy.copy(model)):
        np.testing.assert_array_equal(copied.predict(X), expected)
        copied.partial_fit(X, -y)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_a_later_format_is_rejected():
    with pytest.raises(ValueError, match="later release"):
        MetaGradRegressor().__setstate__({"_format": FORMAT + 1})
    tx, X, y = mg.metagrad(), np.ones((0, 4)), np.ones(0)
    later = mg.run_linear(tx, X, y, "squared")._replace(format=FORMAT + 1)
    with pytest.raises(ValueError, match="later release"):
        mg.run_linear(tx, X, y, "squared", resume=later)
