"""Sparse rows, at a cost proportional to their non-zeros."""

import pickle
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import metagrad_optax as mg
from benchmarks import sparse as benchmark
from benchmarks.tasks import compute_geometric_mean
from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor

DIAGONAL = mg.metagrad(rank=0)


def make_word_counts(row_count, column_count=600, row_length=10, seed=0):
    """Return word counts with Zipf frequencies, and a noisy linear score."""
    rng = np.random.default_rng(seed)
    columns = (column_count ** rng.random(row_count * row_length)).astype(int)
    rows = np.arange(columns.size) // row_length
    X = sparse.coo_array((np.ones(columns.size), (rows, columns)), (row_count, column_count))
    return X.tocsr(), X @ rng.normal(size=column_count) / 2 + 0.3 * rng.normal(size=row_count)


X, Y = make_word_counts(400)
THREE_CLASSES = np.digitize(Y, np.quantile(Y, [1 / 3, 2 / 3]))
TARGETS = {
    "logistic": np.median(Y) < Y,
    "softmax": THREE_CLASSES,
    "squared": Y,
    "poisson": THREE_CLASSES,
}


def pad_columns(X, columns):
    return sparse.csr_array((X.data, X.indices, X.indptr), (X.shape[0], columns))


def assert_close(actual, expected, tolerance=2e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("loss", ["logistic", "softmax", "squared"])
def test_a_sparse_run_equals_the_dense_diagonal_run(loss, rng):
    shape = (3, 600) if loss == "softmax" else (600,)
    options = {"sample_weight": rng.integers(3, size=400), "comparator": rng.normal(size=shape)}
    actual = mg.run_linear(mg.metagrad(), X, TARGETS[loss], loss, **options)
    dense = mg.run_linear(DIAGONAL, X.toarray(), TARGETS[loss], loss, **options)
    assert np.abs(dense.params).max() > 0.1
    for name in ("losses", "predictions", "params", "average", "regret", "variance"):
        assert_close(getattr(actual, name), getattr(dense, name))
    assert_close(mg.read_master(actual.state).weights, mg.read_master(dense.state).weights, 0.02)


@pytest.mark.slow
def test_history_and_float64(dtype):
    actual, dense = (
        mg.run_linear(DIAGONAL, A, Y[:30], "squared", record=True)
        for A in (X[:30], X[:30].toarray())
    )
    assert actual.params.dtype == actual.losses.dtype == dtype
    tolerance = 1e3 * np.finfo(dtype).eps
    assert_close(actual.history.params, dense.history.params, tolerance)
    assert_close(actual.history.gradients, dense.history.gradients, tolerance)
    assert_close(actual.history.master.weights, dense.history.master.weights, tolerance)


@pytest.mark.parametrize("decay", [0.0, 0.01])
def test_mixed_chunks_and_resumed_runs_equal_one_pass(decay, capsys):
    tx = mg.metagrad(weight_decay=decay)
    single_pass = mg.run_linear(tx, X, Y, "squared", progress=True)
    assert "400/400" in capsys.readouterr().err
    parts = [(X[:7], Y[:7]), (X[:0], Y[:0]), (X[7:9].toarray(), Y[7:9]), (X[9:].tocsc(), Y[9:])]
    chunked, resumed = mg.run_linear(tx, iter(parts), loss="squared"), None
    for part in parts:
        resumed = pickle.loads(pickle.dumps(mg.run_linear(tx, *part, "squared", resume=resumed)))
    np.testing.assert_array_equal(chunked.losses, single_pass.losses)
    for run in (chunked, resumed):
        assert run.rounds == 400
        np.testing.assert_array_equal(
            [run.params, run.average], [single_pass.params, single_pass.average]
        )


def test_resuming_does_not_modify_the_earlier_result():
    first = mg.run_linear(DIAGONAL, X, Y, "squared")
    before = pickle.dumps(first)
    mg.run_linear(DIAGONAL, X, Y, "squared", resume=first)
    assert pickle.dumps(first) == before
    with pytest.raises(ValueError, match="sparse rows"):
        mg.run_linear(mg.metagrad(rank=3), X, Y, "squared", resume=first)


@pytest.mark.slow
def test_noncanonical_matrices_give_the_same_run_and_are_not_modified(rng):
    entries = X.tocoo()
    rows = np.r_[entries.row, entries.row, np.arange(400)]
    columns = np.r_[entries.col, entries.col, rng.integers(600, size=400)].astype(np.int64)
    values = np.r_[entries.data + 1, -np.ones(X.nnz), np.zeros(400)]
    order = np.lexsort((rng.random(len(rows)), rows))
    starts = np.searchsorted(rows[order], np.arange(401))
    noncanonical = sparse.csr_array((values[order], columns[order], starts), X.shape)
    expected = mg.run_linear(DIAGONAL, X, Y, "squared").losses
    for matrix in (noncanonical, sparse.csr_matrix(X, dtype=np.int8), X.tolil()):
        np.testing.assert_array_equal(
            mg.run_linear(DIAGONAL, matrix, Y, "squared").losses, expected
        )
    np.testing.assert_array_equal(noncanonical.indices, columns[order])
    assert_close(
        MetaGradRegressor().partial_fit(noncanonical, Y).predict(noncanonical),
        MetaGradRegressor().partial_fit(X, Y).predict(X),
        1e-9,
    )


@pytest.mark.exhaustive
def test_rows_of_any_length_need_few_compilations(rng, compilations):
    lengths = rng.permutation(np.r_[0, 0, 10_000, np.geomspace(1, 1500, 60).astype(int)])
    rows = np.array([rng.permutation(12_000) < length for length in lengths]) / 10
    y = rng.normal(size=len(rows))
    chunks = ((sparse.csr_array(rows[i : i + 3]), y[i : i + 3]) for i in range(0, len(y), 3))
    actual = mg.run_linear(DIAGONAL, chunks, loss="absolute")
    assert len(compilations) <= 7
    assert_close(actual.losses, mg.run_linear(DIAGONAL, rows, y, "absolute").losses)


@pytest.mark.parametrize(("value", "target", "message"), [(np.nan, 0, "column"), (1, 3e38, "made")])
def test_an_invalid_row_raises_with_its_index_and_the_partial_result(value, target, message):
    corrupted, y = X.copy(), Y.copy()
    corrupted.data[X.indptr[300]], y[300] = value, target
    with pytest.raises(mg.StreamError, match=f"Row 300 .*{message}") as caught:
        mg.run_linear(DIAGONAL, corrupted, y, "squared")
    repaired = mg.run_linear(DIAGONAL, X[300:], Y[300:], "squared", resume=caught.value.result)
    np.testing.assert_array_equal(repaired.params, mg.run_linear(DIAGONAL, X, Y, "squared").params)


def test_an_overflow_leaves_the_estimator_unchanged():
    more, y = make_word_counts(3000, seed=1)
    model = MetaGradRegressor().partial_fit(X[:150], Y[:150])
    before, y[2900] = pickle.dumps(model), 3e38
    with pytest.raises(ValueError, match="row 2900"):
        model.partial_fit(more, y)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("y", [Y, THREE_CLASSES], ids=["regress", "classes"])
@pytest.mark.parametrize("horizon", [1, 48])
@pytest.mark.slow
def test_estimators_in_chunks_equal_one_pass(y, horizon):
    estimator_type, options = (
        (MetaGradRegressor, {}) if y is Y else (MetaGradClassifier, {"classes": [0, 1, 2]})
    )
    single_pass, model = (
        estimator_type(alpha=1e-3, horizon=horizon, max_iter=1, shuffle=False).fit(X, y),
        estimator_type(alpha=1e-3, horizon=horizon),
    )
    for rows in np.split(np.arange(400), [1, 2, 9, 200, 201]):
        part = X[rows].toarray() if len(rows) == 7 else X[rows]
        model = pickle.loads(pickle.dumps(model.partial_fit(part, y[rows], **options)))
    scores = getattr(model, "decision_function", model.predict)(X)
    assert_close(scores, X @ single_pass.coef_.T + single_pass.intercept_, 1e-5)
    dense = estimator_type(alpha=1e-3, horizon=horizon, rank=0).partial_fit(X.toarray(), y)
    np.testing.assert_array_equal(dense.coef_, single_pass.coef_)


@pytest.mark.slow
def test_memory_is_proportional_to_the_columns_seen():
    wide, labels = pad_columns(X, 2**24), TARGETS["logistic"]
    model = MetaGradClassifier().partial_fit(wide, labels)
    model.partial_fit(wide[[0]], labels[:1]).predict(wide[[0]])
    tracemalloc.start()
    model.partial_fit(wide[[0]], labels[:1]).predict(wide[[0]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(pickle.dumps(model)) < 2**17
    assert len(pickle.dumps(mg.run_linear(mg.metagrad(), wide, labels))) < 2**17


def test_the_size_limit_raises_before_allocating():
    labels = np.arange(400)
    tracemalloc.start()
    with pytest.raises(ValueError, match="fewer columns"):
        mg.run_linear(mg.metagrad(), pad_columns(X, 2**40), labels > 9)
    with pytest.raises(ValueError, match=r"columns seen.*fewer classes"):
        mg.run_linear(
            mg.metagrad(), sparse.kron(sparse.eye_array(400), np.ones((1, 300))), labels, "softmax"
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_the_lazy_penalty_reaches_the_batch_solution():
    y, alpha = TARGETS["logistic"], 0.01

    def compute_objective(model):
        return metrics.log_loss(y, model.predict_proba(X)) + alpha / 2 * np.sum(model.coef_**2)

    exact = LogisticRegression(alpha=alpha * 400, tol=1e-8).fit(X, y)
    assert compute_objective(MetaGradClassifier(alpha=alpha).fit(X, y)) < 1.01 * compute_objective(
        exact
    )


WRAPPERS = {
    "chain": lambda **options: optax.chain(optax.clip(1e3), mg.metagrad(**options)),
    "named_chain": lambda **options: optax.named_chain(("learner", mg.metagrad(**options))),
    "apply_if_finite": lambda **options: optax.apply_if_finite(mg.metagrad(**options), 3),
    "masked": lambda **options: optax.masked(mg.metagrad(**options), True),
    "multi_steps": lambda **options: optax.MultiSteps(mg.metagrad(**options), 2),
    "rebuilt": lambda **options: optax.GradientTransformationExtraArgs(*mg.metagrad(**options)),
    "inject_hyperparams": lambda **options: optax.inject_hyperparams(
        mg.metagrad, ("rank", "track")
    )(**options),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_default_metagrad_is_rejected_on_wide_sparse_rows(wrap):
    with pytest.raises(ValueError, match=r"Pass `mg.metagrad\(\)` directly.*rank=0"):
        mg.run_linear(wrap(), X, Y, "squared")


def test_the_wrapper_check_covers_classes_steady_models_and_any_width():
    for tx, features, y, loss in (
        (WRAPPERS["chain"](track=False), X, THREE_CLASSES, "softmax"),
        (WRAPPERS["chain"](), pad_columns(X, 2**26), Y, "squared"),
    ):
        with pytest.raises(ValueError, match="no chain or wrapper"):
            mg.run_linear(tx, iter([(features, y)]), loss=loss)
    with pytest.raises(ValueError, match="no traced `weight_decay`"):
        jax.vmap(lambda decay: mg.run_linear(mg.metagrad(weight_decay=decay), X, Y, "squared"))(
            np.ones(2)
        )


@pytest.mark.parametrize("rank", [0, 4, 30])
def test_a_wrapped_metagrad_with_an_explicit_rank_is_accepted(rank):
    """At this width the default rank is 30 too."""
    no_rows = pad_columns(X[:0], 2000)
    assert mg.run_linear(WRAPPERS["chain"](rank=rank), no_rows, Y[:0], "squared").rounds == 0


def test_other_optimizers_accept_wide_sparse_rows():
    actual, expected = (mg.run_linear(optax.sgd(0.01), A, Y, "squared") for A in (X, X.toarray()))
    np.testing.assert_array_equal(actual.losses, expected.losses)
    assert actual.losses[200:].mean() < 0.8 * np.mean(Y[200:] ** 2)


def test_growing_the_table_needs_bounded_extra_memory():
    features, y = make_word_counts(20_000, 2**22)
    model = MetaGradRegressor().partial_fit(features[:200], y[:200])
    tracemalloc.start()
    for start in range(200, 20_000, 200):
        model.partial_fit(features[start : start + 200], y[start : start + 200])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(pickle.dumps(model))


def test_edits_to_coef_are_kept():
    model = MetaGradRegressor().partial_fit(X, Y)
    unseen = np.flatnonzero(model.coef_ == 0)[-1]
    model.coef_[unseen] = 7
    assert model.partial_fit(X[:5], Y[:5]).coef_[unseen] == 7


@pytest.mark.exhaustive
def test_real_streams_have_lower_loss_than_tuned_adagrad(data):
    ratios = benchmark.measure_loss_ratios()["metagrad"]
    assert compute_geometric_mean(ratios) < 0.97
    assert ratios.max() < 1.05
