"""The scikit-learn estimators."""

import collections
import functools
import gzip
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import datasets, metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor, passes
from tests import streams

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

X, Y = streams.make_correlated_data(np.random.default_rng(0), 3000, 4, 0.3)
LABELS = np.array(["low", "middle", "top"])[np.digitize(Y, [-0.3, 0.3])]
MODELS = [(MetaGradRegressor, Y), (MetaGradClassifier, Y > 0), (MetaGradClassifier, LABELS)]
parametrize_models = pytest.mark.parametrize(
    ("estimator_type", "y"), MODELS, ids=["regress", "binary", "multi"]
)


def get_weights(model):
    return np.r_[model.coef_.ravel(), model.intercept_]


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator_type",
    [pytest.param(MetaGradClassifier, marks=pytest.mark.exhaustive), MetaGradRegressor],
)
def test_scikit_learn_estimator_checks(estimator_type):
    reason = "An online learner takes one larger step for a sample weight, not repeated steps."
    names = (f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse"))
    results = check_estimator(
        estimator_type(), expected_failed_checks=dict.fromkeys(names, reason), on_skip=None
    )
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "peer", "data"),
    [
        (MetaGradClassifier(), LogisticRegression(), datasets.load_breast_cancer(return_X_y=True)),
        (MetaGradClassifier("hinge"), LogisticRegression(), datasets.load_wine(return_X_y=True)),
        (MetaGradRegressor(), Ridge(), datasets.load_diabetes(return_X_y=True, scaled=False)),
    ],
)
def test_raw_data_scores_like_a_scaled_batch_solver(model, peer, data):
    folds = KFold(5, shuffle=True, random_state=0)
    actual = cross_val_score(make_pipeline(model), *data, cv=folds).mean()
    assert (
        actual
        > cross_val_score(make_pipeline(StandardScaler(), peer), *data, cv=folds).mean() - 0.03
    )


@parametrize_models
@pytest.mark.parametrize("horizon", [1, 48])
@pytest.mark.slow
def test_chunks_and_pickles_equal_one_pass(estimator_type, y, horizon, compilations):
    single_pass = estimator_type(max_iter=1, shuffle=False, horizon=horizon).fit(X, y)
    compilations.clear()
    model, options = (
        estimator_type(horizon=horizon),
        {} if estimator_type is MetaGradRegressor else {"classes": np.unique(y)},
    )
    for rows in np.split(np.arange(len(y)), [1, 2, 9, 500, 2999]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], **options)))
    assert not compilations
    np.testing.assert_array_equal(get_weights(model), get_weights(single_pass))
    assert model.progressive_loss_ == pytest.approx(single_pass.progressive_loss_)


@parametrize_models
def test_an_invalid_batch_leaves_the_model_unchanged(estimator_type, y):
    model = estimator_type().fit(X[:100], y[:100])
    before, too_large = pickle.dumps(model), X.copy()
    too_large[2500, 0] = 1e300
    for call in (model.partial_fit, model.fit):
        for batch in (
            (too_large, y),
            (X * np.nan, y),
            (X[:, :2], y[1:]),
            (X, np.full(len(y), None)),
        ):
            with pytest.raises((ValueError, TypeError)):
                call(*batch)
    assert pickle.dumps(model) == before


def test_unknown_labels_and_losses_are_rejected():
    with pytest.raises(ValueError, match="not among the classes"):
        MetaGradClassifier().fit(X, Y > 0).partial_fit(X, LABELS)
    with pytest.raises(ValueError, match="Unknown loss"):
        MetaGradRegressor("hinge").fit(X, Y)
    assert not hasattr(MetaGradClassifier("hinge"), "predict_proba")


@parametrize_models
def test_all_input_formats_give_the_same_model(estimator_type, y):
    counts = np.round(X[:200]).astype(int)
    clean = get_weights(estimator_type().fit(counts.astype(float), y[:200]))
    for form in (counts, counts.tolist(), pd.DataFrame(counts), sparse.csc_array(counts)):
        np.testing.assert_array_equal(get_weights(estimator_type().fit(form, list(y[:200]))), clean)


@pytest.mark.slow
def test_a_sparse_matrix_is_never_made_dense(rng):
    wide = sparse.random_array((3000, 5000), density=0.001, format="csr", rng=rng)
    model = MetaGradRegressor(max_iter=1).fit(wide, Y)  # Compiles the loop before the measurement.
    tracemalloc.start()
    model.fit(wide, Y).predict(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 5000 * 4 / 10


def test_centering_preserves_timestamps():
    with_timestamps = X + np.array([1.7e9, 0, 0, 0])
    model = MetaGradRegressor().fit(with_timestamps, Y + 1e8)
    assert model.score(with_timestamps, Y + 1e8) > Ridge().fit(X, Y).score(X, Y) - 0.001


def test_the_progressive_loss_is_predict_then_learn():
    model, weights = MetaGradRegressor(alpha=0.1).partial_fit(X[:1], Y[:1]), [1.0]
    losses = [Y[0] ** 2]
    for t in range(1, 30):
        weights.append(1.0 + t % 3)
        losses.append((model.predict(X[t : t + 1])[0] - Y[t]) ** 2)
        model.partial_fit(X[t : t + 1], Y[t : t + 1], weights[-1:])
    assert model.progressive_loss_ == pytest.approx(np.average(losses, weights=weights), 1e-4)


def test_weights_and_penalty_reach_the_batch_solution(rng):
    weights = np.where(X[:, 0] > 0, 4.0, rng.integers(2, size=len(Y)))
    y = Y + np.abs(X[:, 0])
    actual = MetaGradRegressor(alpha=0.6).fit(X, y, weights)
    exact = Ridge(alpha=0.3 * weights.sum()).fit(X, y, weights)
    np.testing.assert_allclose(get_weights(actual), get_weights(exact), atol=0.04)


def test_probabilities_match_multinomial_regression():
    actual = MetaGradClassifier().fit(X, LABELS).predict_proba(X)
    exact = LogisticRegression(alpha=0.01).fit(X, LABELS).predict_proba(X)
    assert metrics.log_loss(LABELS, actual) < 1.005 * metrics.log_loss(LABELS, exact)


@pytest.mark.parametrize(("loss", "level"), [("quantile", 0.9), ("absolute", 0.5)])
@pytest.mark.slow
def test_quantiles(loss, level):
    model = MetaGradRegressor(loss, quantile=level).fit(X, Y)
    assert np.mean(model.predict(X) > Y) == pytest.approx(level, abs=0.02)


def test_no_intercept_and_progress(capsys):
    model = MetaGradRegressor(fit_intercept=False, max_iter=5, progress=True).fit(X, Y + 5)
    assert model.intercept_ == 0
    assert "15000/15000" in capsys.readouterr().err


@pytest.mark.parametrize("row", [0, 1, 2, 100])
@pytest.mark.parametrize("column", [0, 4], ids=["timestamp", "target"])
def test_one_outlier_does_not_determine_the_offsets(row, column):
    clean = np.c_[X, Y] + [1.7e9, 0, 0, 0, 1e8]
    corrupted = clean.copy()
    corrupted[row, column] = 0 if column == 0 else 1e8 + 999
    model = MetaGradRegressor("absolute").partial_fit(corrupted[:, :4], corrupted[:, 4])
    assert model.score(clean[:, :4], clean[:, 4]) > Ridge().fit(X, Y).score(X, Y) - 0.002


@pytest.mark.parametrize("summed_in", ["float64", "float32"])
def test_a_column_that_is_constant_up_to_rounding_has_zero_weight(summed_in, rng):
    ones = rng.dirichlet(np.ones(7), len(Y)).astype(summed_in).sum(axis=1)
    assert len(np.unique(ones)) > 2
    model = MetaGradRegressor().fit(np.c_[X[:, :3], ones], Y)
    assert model.coef_[3] == 0


def test_timestamps_are_rejected_without_an_intercept():
    with pytest.raises(ValueError, match="Column 0 "):
        MetaGradRegressor(fit_intercept=False).fit(X + np.array([1.7e9, 0, 0, 0]), Y)


def compute_objective(model, X, y, loss, alpha):
    scores = X @ np.ravel(model.coef_) + model.intercept_
    losses = {
        "logistic": lambda: np.logaddexp(0, np.where(y, -scores, scores)),
        "squared": lambda: (scores - y) ** 2,
        "poisson": lambda: special.kl_div(y, np.exp(scores)),
    }
    return losses[loss]().mean() + alpha / 2 * np.sum(model.coef_**2)


@pytest.mark.parametrize("alpha", [1e-3, 1.0])
@pytest.mark.parametrize("form", ["scaled", "raw", "sorted"])
@pytest.mark.slow
def test_a_penalized_fit_reaches_the_optimum(form, alpha):
    X, y = datasets.load_breast_cancer(return_X_y=True)
    X = X if form == "raw" else StandardScaler().fit_transform(X)
    X, y = X[np.argsort(y)], np.sort(y)
    actual = MetaGradClassifier("log_loss", alpha=alpha, shuffle=form != "sorted").fit(X, y)
    exact = LogisticRegression(alpha=alpha * len(y), solver="newton-cholesky", tol=1e-9).fit(X, y)
    values = [compute_objective(model, X, y, "logistic", alpha) for model in (actual, exact)]
    assert values[0] < 1.01 * values[1]


def test_poisson_regression_predicts_the_mean(rng):
    counts = rng.poisson(20 * np.exp(Y))
    actual, exact = (
        estimator_type(alpha=0.1).fit(X, counts)
        for estimator_type in (functools.partial(MetaGradRegressor, "poisson"), PoissonRegressor)
    )
    values = [compute_objective(model, X, counts, "poisson", 0.1) for model in (actual, exact)]
    assert values[0] < 1.01 * values[1]
    assert actual.predict(X).mean() == pytest.approx(counts.mean(), 0.005)


def test_the_huber_loss_resists_outliers():
    corrupted = Y + 50 * (np.arange(len(Y)) % 20 == 0)
    assert MetaGradRegressor("huber", delta=0.2).fit(X, corrupted).score(X, Y) > 0.96


def test_a_fit_that_cannot_converge_warns(monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASSES", 2)
    X, y = datasets.load_breast_cancer(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="After 2 passes"):
        MetaGradClassifier(alpha=1e-3).fit(X, y)


def test_a_large_sorted_sample_matches_least_squares():
    order = np.argsort(Y)
    actual = MetaGradRegressor("squared_error", shuffle=False).fit(X[order], Y[order])
    errors = [metrics.mean_squared_error(Y, m.predict(X)) for m in (actual, Ridge(0).fit(X, Y))]
    assert errors[0] < 1.01 * errors[1]
    same = MetaGradRegressor(shuffle=False, max_iter=actual.n_iter_).fit(X[order], Y[order])
    np.testing.assert_array_equal(get_weights(same), get_weights(actual))


@pytest.mark.slow
def test_few_rows_of_text_are_not_overfitted(data):
    text = gzip.decompress((data / "nets" / "shakespeare.txt.gz").read_bytes()).decode()
    speeches = [part.split(":\n", 1) for part in text.split("\n\n") if ":\n" in part]
    frequent_speakers = dict(
        collections.Counter(speaker for speaker, _ in speeches).most_common(12)
    )
    speaker, lines = (
        np.random.default_rng(0).permutation([s for s in speeches if s[0] in frequent_speakers]).T
    )
    words = TfidfVectorizer().fit_transform(lines)
    default, one_pass = (
        metrics.log_loss(
            speaker[1200:], model.fit(words[:1200], speaker[:1200]).predict_proba(words[1200:])
        )
        for model in (MetaGradClassifier(), MetaGradClassifier(max_iter=1))
    )
    assert default <= one_pass < 2.1


def test_every_alpha_and_quantile_share_one_compilation(compilations):
    MetaGradRegressor("quantile", alpha=0.1).fit(X[:300], Y[:300])
    MetaGradRegressor("quantile", max_iter=2).fit(X[:300], Y[:300])
    compilations.clear()
    for alpha, level in ((0, 0.5), (0.01, 0.3), (0.2, 0.9)):
        MetaGradRegressor("quantile", quantile=level, alpha=alpha).fit(X[:300], Y[:300])
    assert not compilations


@parametrize_models
@pytest.mark.parametrize("rows", [0, 10, 500])
def test_learning_continues_from_edited_weights(estimator_type, y, rows):
    best, classes = estimator_type().partial_fit(X, y), {} if y is Y else {"classes": np.unique(y)}
    model = (
        estimator_type().partial_fit(X[:rows], np.roll(y, 1)[:rows], **classes)
        if rows
        else estimator_type()
    )
    model.coef_, model.intercept_ = best.coef_.copy(), best.intercept_
    model.coef_[..., 3] = 50
    model = pickle.loads(pickle.dumps(model))
    model.partial_fit(X[:1] * [1, 1, 1, 0], y[:1], **classes)
    assert np.all(model.coef_[..., 3] > 45)


def test_fit_continues_only_with_warm_start():
    warm = MetaGradRegressor(warm_start=True, max_iter=1, shuffle=False, horizon=24)
    warm.fit(X[:500], Y[:500]).fit(X[500:], Y[500:])
    np.testing.assert_array_equal(
        get_weights(warm), get_weights(MetaGradRegressor(horizon=24).partial_fit(X, Y))
    )
    warm.set_params(warm_start=False).fit(X[:9], Y[:9])
    np.testing.assert_array_equal(
        get_weights(warm), get_weights(MetaGradRegressor(horizon=24).partial_fit(X[:9], Y[:9]))
    )


def test_class_weights_are_sample_weights():
    y = Y > 1
    factors = {label: len(y) / 2 / np.sum(y == label) for label in (False, True)}
    expected = get_weights(
        MetaGradClassifier().fit(X, y, np.where(y, factors[True], factors[False]))
    )
    for option in ("balanced", factors):
        np.testing.assert_allclose(
            get_weights(MetaGradClassifier(class_weight=option).fit(X, y)), expected, 1e-4
        )
    with pytest.raises(ValueError, match="dictionary"):
        MetaGradClassifier(class_weight="balanced").partial_fit(X, y)


def test_log_probabilities_do_not_underflow():
    model = MetaGradClassifier(max_iter=1).fit(X, Y > 0)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert -np.inf < model.predict_log_proba(1e4 * X).min() < -1000


def test_tracking_follows_a_jump_and_can_be_turned_off():
    y = np.where(np.arange(len(Y)) < 2700, Y, -Y)
    models = [MetaGradRegressor(track=track, horizon=1) for track in (True, False)]
    scores = [model.partial_fit(X, y).score(X, -Y) for model in models]
    assert scores[0] > max(0.95, scores[1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shuffle", "no"),
        ("fit_intercept", 2),
        ("track", None),
        ("rank", -1),
        ("horizon", 0),
        ("horizon", 2.5),
        ("horizon", True),
        ("max_iter", 0),
        ("progress", "yes"),
        ("alpha", -1),
    ],
)
def test_invalid_options_are_rejected(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        MetaGradRegressor(**{name: value}).fit(X, Y)


def test_an_unused_quantile_warns():
    with pytest.warns(UserWarning, match='loss="quantile"') as caught:
        MetaGradRegressor(quantile=0.95).partial_fit(X[:5], Y[:5])
    assert caught[0].filename == __file__


def test_errors_report_the_original_row_and_column():
    frame = pd.DataFrame(X, columns=[*"abcd"])
    frame.loc[77, "c"] = 1e37
    dates = np.array([["2024-01-01"], ["2024-01-02"], ["NaT"]], "M8[s]")
    for features, y, message in (
        (frame, Y, r"row 77, column 2 \('c'\)"),
        (sparse.csr_array(frame), Y, "row 77, column 2"),
        (dates, Y[:3], "NaT in row 2, column 0"),
        (X, [None, *Y[1:]], "row 0"),
        (X, np.where(np.arange(len(Y)) == 55, 3e38, Y), "row 55"),
    ):
        with pytest.raises(ValueError, match=message):
            MetaGradRegressor().fit(features, y)
