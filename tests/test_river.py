"""The river estimators."""

import copy
import pickle

import numpy as np
import pytest
from river import checks, datasets, evaluate, feature_extraction, metrics, preprocessing

from benchmarks import estimators
from metagrad_optax import sklearn
from metagrad_optax.linear_model import dense_learner, sparse_program
from metagrad_optax.river import MetaGradClassifier, MetaGradRegressor
from tests import streams

X, Y = streams.make_correlated_data(np.random.default_rng(0), 600, 4, 0.3)
ROWS = [dict(zip("abcd", x, strict=True)) for x in X.tolist()]


def learn_rows(model, rows, y):
    for x, target in zip(rows, y, strict=True):
        model.learn_one(x, target)
    return model


def count_loop_compilations():
    caches = dense_learner._compile_loop, sparse_program.compile_loop
    return np.array([cache.cache_info().misses for cache in caches])


@pytest.mark.slow
@pytest.mark.parametrize("estimator_type", [MetaGradClassifier, MetaGradRegressor])
def test_river_estimator_checks(estimator_type):
    checks.check_estimator(estimator_type())


@pytest.mark.slow
def test_bundled_data_is_learned_as_well_as_by_river():
    """Phishing's accuracy and Bananas' loss are ties, to within a few rows."""
    table = estimators.run_progressive_validation()
    for (_, metric), (score, peer_score) in table.iterrows():
        assert score > peer_score - 0.005 if metric == "Accuracy" else score < 1.005 * peer_score


def test_predictions_equal_those_of_the_scikit_learn_estimator():
    padded = np.pad(X, [(0, 0), (0, 11)])
    expected = sklearn.MetaGradRegressor(horizon=1).partial_fit(padded, Y).predict(padded[:1])
    assert learn_rows(MetaGradRegressor(), ROWS, Y).predict_one(ROWS[0]) == pytest.approx(
        expected[0], 1e-9
    )


def test_predictions_before_the_first_label():
    assert MetaGradRegressor().predict_one({"a": 1}) == 0
    model = MetaGradClassifier()
    assert (model.predict_proba_one({"a": 1}), model.predict_one({})) == ({}, None)
    assert learn_rows(model, [{}], ["spam"]).predict_proba_one({"b": 2}) == {"spam": 1}
    assert learn_rows(MetaGradClassifier(), [{}], [True]).predict_proba_one({}).keys() == {
        True,
        False,
    }


@pytest.mark.parametrize("first", [50, 300])
@pytest.mark.parametrize("keys", [20, 600])
def test_new_features_keep_what_was_learned(first, keys):
    model = learn_rows(MetaGradRegressor(), ROWS[:first], Y[:first])
    model.learn_one(ROWS[first] | dict.fromkeys(range(keys), 0.0), Y[first])
    errors = []
    for x, target in zip(ROWS[first + 1 :], Y[first + 1 :], strict=True):
        errors.append(model.predict_one(x) - target)
        model.learn_one(x, target)
        if len(errors) > 100:
            model.learn_one({"late": 1.0}, 5.0)
    assert np.mean(np.square(errors[:50])) < 0.03
    assert model.predict_one({"late": 1.0, "unseen": 9.0}) == pytest.approx(5, abs=0.05)


def test_classes_may_appear_late():
    signs = np.where(Y > 0, "up", "down")
    model = learn_rows(MetaGradClassifier(), ROWS[:300], signs[:300])
    model.learn_one({"e": 1.0}, "third")
    later = zip(ROWS[300:330], signs[300:330], strict=True)
    assert evaluate.progressive_val_score(later, model, metrics.Accuracy()).get() > 0.85
    learn_rows(model, [{"e": 1.0}, {"f": 1.0}] * 50, ["third", "fourth"] * 50)
    assert [model.predict_one({key: 1.0}) for key in "ef"] == ["third", "fourth"]
    assert sum(model.predict_proba_one(ROWS[0]).values()) == pytest.approx(1)


@pytest.mark.slow
def test_text_in_a_pipeline_takes_the_sparse_path_and_pickles(rng):
    labels = rng.random(600) < 0.5
    words = rng.integers(10**5, size=(600, 10))
    words[:, 0] = rng.integers(5, size=600) + 5 * labels
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    model = feature_extraction.BagOfWords() | MetaGradClassifier()
    score = evaluate.progressive_val_score(
        zip(texts, labels, strict=True), model, metrics.Accuracy()
    )
    assert score.get() > 0.9
    saved = pickle.dumps(model)
    assert len(saved) < 200 * 6000
    assert pickle.loads(saved).predict_proba_one(texts[0]) == model.predict_proba_one(texts[0])


def test_text_compiles_one_loop(rng):
    misses = count_loop_compilations()
    rows = [dict.fromkeys(rng.integers(10**5, size=rng.integers(16, 200)), 1.0) for _ in range(30)]
    model = learn_rows(MetaGradRegressor("huber"), rows * 3, list(range(30)) * 3)
    assert np.corrcoef([model.predict_one(x) for x in rows], range(30))[0, 1] > 0.9
    assert np.all(count_loop_compilations() - misses <= [0, 1])


def test_one_hot_rows_end_in_the_dense_form(rng):
    """The first rows have mostly new keys, as text does."""
    columns = rng.integers(3, size=(200, 10)) + 3 * np.arange(10)
    columns[:3] = np.arange(30).reshape(10, 3).T
    matrix = np.eye(31)[columns].sum(axis=1)
    y = matrix @ rng.normal(size=31)
    rows = [dict.fromkeys(row, 1.0) for row in columns.tolist()]
    model = pickle.loads(pickle.dumps(learn_rows(MetaGradRegressor(), rows[:1], y[:1])))
    model = pickle.loads(pickle.dumps(learn_rows(model, rows[1:50], y[1:50])))
    learn_rows(model, rows[50:], y[50:])
    expected = sklearn.MetaGradRegressor(horizon=1).partial_fit(matrix, y).predict(matrix)
    np.testing.assert_allclose([model.predict_one(x) for x in rows], expected, atol=1e-3)


def test_the_regressor_works_after_a_scaler():
    model = preprocessing.StandardScaler() | MetaGradRegressor("absolute")
    assert (
        evaluate.progressive_val_score(datasets.TrumpApproval(), model, metrics.MAE()).get() < 0.4
    )


def test_invalid_rows_raise_and_leave_the_model_unchanged():
    model = learn_rows(MetaGradRegressor(), ROWS[:200], Y[:200])
    unchanged = copy.deepcopy(model)
    for x, y, message in (
        ({"a": "red"}, 1, "'a' is 'red'"),
        ({"z": float("nan")}, 1, "'z' is nan"),
        ({"a": None}, 1, "'a' is None"),
        ({"a": 1}, float("nan"), "target.*Got nan"),
        ({"a": 1}, 3e38, "overflowed"),
        (dict.fromkeys(range(20), 1), 3e38, "overflowed"),
    ):
        with pytest.raises(ValueError, match=message):
            model.learn_one(x, y)
    for estimator in (model, unchanged):
        learn_rows(estimator, ROWS[200:210], Y[200:210])
    assert model.predict_one(ROWS[0]) == unchanged.predict_one(ROWS[0])


def test_many_small_models_share_one_compilation(compilations):
    learn_rows(MetaGradRegressor(), ROWS[:2], Y[:2])
    compilations.clear()
    for index in range(200):
        x = dict.fromkeys(range(1 + index % 12), 1.0)
        assert (
            learn_rows(MetaGradRegressor(alpha=index * 1e-6), [x] * 4, [3.0] * 4).predict_one(x)
            > 2.99
        )
    assert not compilations
