"""The stream runners, their results and the plots."""

import gc
import pickle
import tracemalloc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse, special

import metagrad_optax as mg
from benchmarks import methods
from tests import reference, streams
from tests.optimizers import make_gradients, make_params, parametrize_cases, run_steps
from tests.streams import distance_loss

BOUNDED = mg.metagrad_full(mg.PredictionBound(0.5), 5.0)
X, Y = streams.make_correlated_data(np.random.default_rng(0), 5000, 3)


def get_final_values(run):
    return run.params, run.state, run.average, run.rounds


@pytest.mark.parametrize("tx", [BOUNDED, mg.metagrad(), optax.adam(0.1)])
def test_chunked_and_resumed_runs_equal_one_pass(tx, compilations):
    single_pass = mg.run_linear(tx, X, Y, "squared")
    compilations.clear()
    parts = list(zip(*(np.split(a, [1, 1, 8, 2500, 4999]) for a in (X, Y)), strict=True))
    chunked, resumed, losses = mg.run_linear(tx, iter(parts), loss="squared"), None, []
    for part in parts:
        resumed = pickle.loads(pickle.dumps(mg.run_linear(tx, *part, "squared", resume=resumed)))
        losses.append(np.asarray(resumed.losses))
    assert not compilations
    np.testing.assert_array_equal(chunked.losses, single_pass.losses)
    np.testing.assert_array_equal(np.concatenate(losses), single_pass.losses)
    chex.assert_trees_all_equal(
        get_final_values(single_pass), get_final_values(chunked), get_final_values(resumed)
    )


def test_run_online_equals_a_python_loop_on_a_pytree():
    tx, rows = optax.adam(0.1), make_gradients(make_params(), 20)
    stream = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    run = mg.run_online(tx, optax.tree.vdot, make_params(), stream, record=True)
    chex.assert_trees_all_close(
        (run.params, run.state), run_steps(tx, make_params(), rows), atol=1e-5
    )
    means = jax.tree.map(lambda round_values: round_values.mean(axis=0), run.history.params)
    chex.assert_trees_all_close(run.average, means, atol=1e-6)

    first = mg.run_online(tx, optax.tree.vdot, make_params(), jax.tree.map(lambda x: x[:5], stream))
    rest = jax.tree.map(lambda x: x[5:], stream)
    resumed = mg.run_online(tx, optax.tree.vdot, first.params, rest, state=first.state)
    chex.assert_trees_all_close(resumed.params, run.params, atol=1e-6)


def test_line_searches_receive_their_extra_arguments():
    run = mg.run_online(optax.lbfgs(), lambda w, x: (w - x) ** 2, 0, [3.0] * 5)
    assert run.params == pytest.approx(3)


def test_the_average_is_accurate_after_a_million_rounds():
    run = mg.run_online(optax.set_to_zero(), distance_loss, 0.1, np.zeros(1_000_000))
    assert run.average == pytest.approx(0.1, rel=1e-6)


def test_an_iterator_is_read_in_constant_memory():
    def make_chunks(count):
        return ((np.ones((100, 1000)), np.ones(100)) for _ in range(count))

    tx = optax.sgd(1e-4)
    mg.run_linear(tx, make_chunks(1))
    tracemalloc.start()
    mg.run_linear(tx, make_chunks(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 100 * 1000 * 8


@pytest.mark.parametrize("loss", reference.LOSSES)
def test_losses_and_their_derivatives(loss, dtype):
    # The first step puts the second row exactly where the hinge or absolute loss has no derivative.
    features, y, w, expected = np.array([1.0, 1, 2, -1, 1]), np.array([1.0, 1, -1, 1, 1]), 0, []
    for x, target in zip(features, y, strict=True):
        value, slope = reference.LOSSES[loss](w * x, target)
        expected.append(value)
        w -= slope * x
    run = mg.run_linear(optax.sgd(1.0), features[:, None], y, loss)
    assert run.losses.dtype == dtype
    np.testing.assert_allclose(run.losses, expected, rtol=1e-6)


def test_quantile_and_callable_losses(rng):
    ones, y = np.ones((5000, 1)), rng.random(5000)
    upper = mg.run_linear(mg.metagrad(), ones, y, "quantile", quantile=0.9)
    assert upper.params[0] == pytest.approx(0.9, abs=0.02)
    custom = mg.run_linear(mg.metagrad(), ones, y, optax.huber_loss)
    assert custom.params[0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("huber", lambda p, y: special.huber(0.7, p - y)),
        ("poisson", lambda p, y: special.kl_div(y, np.exp(p))),
        ("softmax", lambda p, y: -special.log_softmax(p, axis=1)[np.arange(len(y)), y]),
        (
            "multiclass_hinge",
            lambda p, y: np.max(p + 1 - np.eye(3)[y], axis=1) - p[np.arange(len(y)), y],
        ),
    ],
)
def test_losses_are_the_weighted_losses_of_the_predictions(loss, expected, rng):
    y, weights = np.digitize(Y[:300], [-0.3, 0.3]), rng.random(300)
    run = mg.run_linear(
        optax.sgd(0.1), X[:300], y, loss, delta=0.7, sample_weight=weights, record=True
    )
    round_values = np.einsum("t...d,td->t...", run.history.params, X[:300])
    np.testing.assert_allclose(run.predictions, round_values, atol=1e-5)
    np.testing.assert_allclose(run.losses, weights * expected(round_values, y), atol=1e-5)
    assert run.losses[150:].sum() < 0.97 * (weights * expected(0 * round_values, y))[150:].sum()


@pytest.mark.parametrize("mean", [0.05, 1e6])
def test_poisson_regression_on_small_and_large_counts(mean, rng):
    features = np.c_[rng.normal(size=(20_000, 2)), np.ones(20_000)]
    true_weights = [0.5, -0.3, np.log(mean)]
    run = mg.run_linear(
        mg.metagrad(), features, rng.poisson(np.exp(features @ true_weights)), "poisson"
    )
    np.testing.assert_allclose(run.params, true_weights, atol=0.1)


def test_classes_declares_labels_that_the_first_chunk_lacks():
    labels = np.array(["low", "middle", "top"])[np.digitize(Y, [-0.3, 0.3])]
    single_pass = mg.run_linear(optax.sgd(0.1), X, labels, "softmax")
    chunks = iter([(X[:1], labels[:1]), (X[1:], labels[1:])])
    run = mg.run_linear(optax.sgd(0.1), chunks, loss="softmax", classes=["top", "low", "middle"])
    assert run.classes == ("low", "middle", "top")
    np.testing.assert_array_equal(run.params, single_pass.params)


def test_all_input_formats_give_the_same_run(rng):
    counts = rng.integers(3, size=(60, 3)) * [1, 1, 2**32]
    labels = counts[:, 0] > 0
    expected = mg.run_linear(mg.metagrad(), counts.astype("f4"), np.where(labels, 1.0, -1.0)).losses
    string_labels = np.where(labels, "yes", "no")
    input_formats = [
        (counts, labels),
        (counts.tolist(), string_labels.tolist()),
        (pd.DataFrame(counts), pd.Series(string_labels, dtype="category")),
        (pd.DataFrame(counts).convert_dtypes(), pd.Series(string_labels)),
        (sparse.coo_matrix(counts), 2 + 2 * labels),
        (jnp.asarray(counts, float), 1 * labels[:, None]),
    ]
    for features, y in input_formats:
        np.testing.assert_array_equal(mg.run_linear(mg.metagrad(), features, y).losses, expected)
    first = mg.run_linear(mg.metagrad(), counts[:59], string_labels[:59])
    assert (
        mg.run_linear(mg.metagrad(), counts[59:], string_labels[59:], resume=first).losses
        == expected[-1]
    )


def test_a_nan_row_raises_with_its_index_and_the_partial_result():
    corrupted = X.copy()
    corrupted[3000, 1] = np.nan
    chunks = zip(np.split(corrupted, 4), np.split(Y, 4), strict=True)
    with pytest.raises(mg.StreamError, match=r"Row 3000 .* not finite") as caught:
        mg.run_linear(BOUNDED, chunks, loss="squared")
    repaired = mg.run_linear(BOUNDED, X[3000:], Y[3000:], "squared", resume=caught.value.result)
    chex.assert_trees_all_equal(
        get_final_values(repaired), get_final_values(mg.run_linear(BOUNDED, X, Y, "squared"))
    )


@pytest.mark.parametrize("row", [0, 2047, 2048, 3000, 4999])
def test_an_overflow_raises_with_its_row_and_the_partial_result(row):
    y = np.where(np.arange(5000) == row, 3e38, Y)
    with pytest.raises(mg.StreamError, match=f"Row {row} .*NaN") as caught:
        mg.run_linear(mg.metagrad(), X, y, "squared")
    before = mg.run_linear(mg.metagrad(), X[:row], Y[:row], "squared")
    chex.assert_trees_all_equal(get_final_values(caught.value.result), get_final_values(before))
    np.testing.assert_array_equal(caught.value.result.losses, before.losses)


def test_a_nan_loss_stops_the_run_except_under_apply_if_finite():
    def unstable_loss(w, x):
        return -jnp.log(1 / (1 + jnp.exp(-w * x)))

    stream = np.where(np.arange(100) == 70, -1e4, 1.0)
    with pytest.raises(mg.StreamError, match="Row 70 ") as caught:
        mg.run_online(optax.sgd(0.1), unstable_loss, 0.0, stream)
    assert caught.value.result.rounds == 70
    skipping = mg.run_online(optax.apply_if_finite(optax.sgd(0.1), 5), unstable_loss, 0.0, stream)
    assert skipping.params > caught.value.result.params > 1


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_any_exception_has_the_partial_result(error_type):
    def make_chunks(*parts):
        yield from parts
        raise error_type

    with pytest.raises(error_type) as caught:
        mg.run_linear(BOUNDED, make_chunks((X[:3000], Y[:3000])), loss="squared")
    with pytest.raises(error_type) as again:
        mg.run_linear(BOUNDED, make_chunks(), loss="squared", resume=caught.value.result)
    rest = mg.run_linear(BOUNDED, X[3000:], Y[3000:], "squared", resume=again.value.result)
    chex.assert_trees_all_equal(
        get_final_values(rest), get_final_values(mg.run_linear(BOUNDED, X, Y, "squared"))
    )


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=[*"abc"])
    single_pass = mg.run_linear(BOUNDED, X, Y, "squared")
    chunks = iter([(frame[:10], Y[:10]), (frame[10:20][[*"cab"]], Y[10:20])])
    first = mg.run_linear(BOUNDED, chunks, loss="squared")
    run = mg.run_linear(BOUNDED, frame[20:][[*"bca"]], Y[20:], "squared", resume=first)
    np.testing.assert_array_equal(run.params, single_pass.params)
    with pytest.raises(mg.StreamError, match="same columns"):
        mg.run_linear(BOUNDED, frame.rename(columns={"a": "z"}), Y, "squared", resume=first)
    sums = mg.run_online(optax.sgd(-1.0), jnp.dot, np.zeros(3), iter([frame, frame[[*"cba"]]]))
    np.testing.assert_allclose(sums.params, 2 * X.sum(axis=0), 1e-4)


@pytest.mark.parametrize("step", [1, 60, 3600, 86_400])
@pytest.mark.parametrize("chunks", [1, 60])
def test_timestamps_that_float32_cannot_resolve_are_rejected(step, chunks):
    frame = pd.DataFrame({"one": 1, "time": 1_700_000_000 + step * np.arange(600)})
    frame.loc[3, "time"] = 0
    parts = ((frame.iloc[rows], rows / 2) for rows in np.split(np.arange(600), chunks))
    with pytest.raises(mg.StreamError, match=r"Column 1 \('time'\)"):
        mg.run_linear(mg.metagrad(), parts, loss="squared")


def test_a_column_that_is_constant_up_to_rounding_acts_as_constant(rng):
    ones = rng.dirichlet(np.ones(7), 5000).sum(axis=1)
    runs = [
        mg.run_linear(mg.metagrad(), np.c_[X[:, :2], c], Y, "squared") for c in (ones, 0 * Y + 1)
    ]
    np.testing.assert_array_equal(runs[0].params, runs[1].params)


@pytest.mark.slow
def test_the_loop_cache_releases_old_functions_and_optimizers():
    def run_with_new_functions():
        loss, tx = (lambda w, x: (w - x) ** 2), optax.sgd(0.1)
        mg.run_online(tx, loss, 0.0, np.ones(3))
        return weakref.ref(loss), weakref.ref(tx.update)

    references = run_with_new_functions()
    for _ in range(40):
        run_with_new_functions()
    gc.collect()
    assert [ref() for ref in references] == [None, None]


@pytest.mark.slow
def test_runs_work_under_jit_and_grad():
    def sum_losses(features):
        return mg.run_linear(mg.metagrad(), features, Y[:50], "squared").losses.sum()

    assert jax.jit(lambda: sum_losses(X[:50]))() == pytest.approx(float(sum_losses(X[:50])), 1e-3)
    weighted = jax.grad(
        lambda w: mg.run_linear(
            optax.sgd(0.0), X[:5], Y[:5], "squared", sample_weight=w
        ).losses.sum()
    )
    np.testing.assert_allclose(weighted(jnp.ones(5)), Y[:5] ** 2, 1e-5)


@pytest.mark.slow
def test_runs_can_be_vmapped():
    targets = jnp.stack([Y[:100], -2 * Y[:100]])
    runs = jax.vmap(lambda y: mg.run_linear(BOUNDED, X[:100], y, "squared"))(targets)
    unbatched = mg.run_linear(BOUNDED, X[:100], targets[1], "squared")
    np.testing.assert_allclose(runs.losses[1], unbatched.losses, atol=1e-4)
    np.testing.assert_allclose(runs.average[1], unbatched.average, atol=1e-4)


@pytest.mark.slow
def test_a_sweep_over_a_setting_can_be_vmapped():
    def compute_losses(sigma):
        return mg.run_linear(mg.metagrad_full(mg.Ball(2.0), sigma), X, Y, "squared").losses

    np.testing.assert_allclose(
        jax.vmap(compute_losses)(jnp.array([0.1, 1.0]))[0], compute_losses(0.1), atol=1e-4
    )


@pytest.mark.slow
def test_a_plain_transformation_is_not_given_extra_arguments():
    with_extra_args = mg.run_linear(mg.metagrad(), X, Y, "squared")
    assert (
        mg.run_linear(methods.GRADIENTS_ONLY, X, Y, "squared").losses[5]
        != with_extra_args.losses[5]
    )


def test_progress_bar(capsys):
    mg.run_linear(BOUNDED, X, Y, "squared")
    assert not capsys.readouterr().err
    mg.run_linear(BOUNDED, X, Y, "squared", progress=True)
    assert "5000/5000" in capsys.readouterr().err


def test_regret_variance_and_plots():
    u = np.array([0.01, 0.02, 0.03])
    run = mg.run_linear(BOUNDED, X, Y, "squared", comparator=u, record=True)
    round_values = np.sum(np.asarray(run.history.params) * X, axis=1)
    assert run.regret[-1] == pytest.approx(np.sum((round_values - Y) ** 2 - (X @ u - Y) ** 2), 1e-4)
    assert run.variance[-1] == pytest.approx(
        np.sum((2 * (round_values - Y) * (round_values - X @ u)) ** 2), 1e-4
    )

    regret, bound = mg.plot_regret({"ours": run}, mg.regret_bound(run)).lines
    assert regret.get_xydata()[-1] == pytest.approx([5000, float(run.regret[-1])])
    assert bound.get_label() == "bound"
    image = mg.plot_master(run).collections[0].get_array()
    assert image[:, -1].sum() == pytest.approx(1, abs=0.01)


@parametrize_cases(lambda case: case.factory is not mg.ogd)
@pytest.mark.slow
def test_the_master_can_be_read_inside_a_chain(case):
    tx = optax.apply_if_finite(optax.chain(optax.clip(10.0), case.make()), 1)
    _, state = run_steps(
        tx, make_params(), make_gradients(make_params(), 12), update=jax.jit(tx.update)
    )
    for rates, weights in zip(*map(jax.tree.leaves, mg.read_master(state)), strict=True):
        assert rates.shape == weights.shape
        assert np.all(np.diff(rates) < 0)
        np.testing.assert_allclose(weights.sum(axis=-1), 1, rtol=1e-5)


def test_the_memories_are_recorded_and_plotted():
    y = np.where(np.arange(5000) < 4000, Y, -Y)
    run = mg.run_linear(mg.metagrad(), X, y, "squared", record=True)
    longest = np.asarray(run.history.memories.weights[:, 0])
    assert longest[4100:4500].mean() < 0.5 < longest[3000:4000].mean()
    labels = [text.get_text() for text in mg.plot_memories(run).get_legend().texts]
    assert labels[0] == "all rounds"
    assert len(labels) == run.history.memories.weights.shape[1]


def test_rows_wide_enough_for_several_threads(rng):
    wide = rng.normal(size=(1500, 300))
    run = mg.run_linear(mg.metagrad(), wide, wide.sum(axis=1), "squared")
    np.testing.assert_allclose(run.params, 1, atol=0.1)
