"""Every call on an adapter takes effect fully or not at all, also between threads."""

import copy
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import metagrad_optax as mg
from metagrad_optax import river
from metagrad_optax.linear_model.versioned_array import VersionedArray
from metagrad_optax.sklearn import ForecastCombiner, MetaGradClassifier, MetaGradRegressor
from tests import streams

PACKAGE_DIRECTORY = os.path.dirname(mg.__file__) + os.sep
X, Y = streams.make_correlated_data(np.random.default_rng(0), 600, 4, 0.3)
# Each row has a new column, so that learning also allocates slots.
WIDE = sparse.csr_array(np.c_[X, np.eye(600)])
ROWS = [dict(zip("abcd", x, strict=True)) for x in X.tolist()]


def trace_package_lines(function, on_line):
    """Call `function()`, and `on_line(frame)` before each line of the package that it runs."""

    def trace_line(frame, event, _):
        if event == "line":
            on_line(frame)
        return trace_line

    previous_trace = sys.gettrace()
    sys.settrace(lambda frame, *_: trace_line if is_in_package(frame) else None)
    try:
        return function()
    finally:
        sys.settrace(previous_trace)


def is_in_package(frame):
    return frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY)


def select_line_events(function):
    """Return the indices of the first and the last execution of each line that `function` runs."""
    lines = []
    trace_package_lines(function, lambda frame: lines.append((frame.f_code, frame.f_lineno)))
    last = {line: index for index, line in enumerate(lines)}
    first = {line: index for index, line in reversed(list(enumerate(lines)))}
    return sorted({*first.values(), *last.values()})


def interrupt_at(function, event_index):
    """Call `function`, and return the KeyboardInterrupt raised at that line event, if it occurs."""
    events = iter(range(sys.maxsize))

    def raise_if_due(_):
        if next(events) == event_index:
            raise KeyboardInterrupt

    try:
        # A generator isolates `sys.exception()`, which an injected interrupt can leave set.
        list(trace_package_lines(function, raise_if_due) for _ in range(1))  # noqa: C400
    except KeyboardInterrupt as interrupt:
        return interrupt
    return None


def flatten_state(model):
    """Return all that a pickle holds, in a form that `==` compares exactly."""
    leaves, structure = jax.tree.flatten(model.__getstate__())
    return structure, [x.tolist() if isinstance(x, np.ndarray) else x for x in leaves]


def learn_dicts(model, row_count, y=Y):
    for x, target in zip(ROWS[:row_count], y.tolist(), strict=False):
        model.learn_one(x, target)
    return model


def make_regressor(features, row_count, **options):
    return MetaGradRegressor(**options).partial_fit(features[:row_count], Y[:row_count])


def make_edited_regressor(features):
    """Return a model whose next call must both convert `track` and apply an edit."""
    model = make_regressor(features, 200).set_params(track=False)
    model.coef_[1] = 5
    return model


def make_sparse_river_model():
    model = learn_dicts(river.MetaGradRegressor(), 130)
    model.learn_one(dict.fromkeys(range(600), 1.0), 1.0)
    return model


def call_partial_fit(features, start, stop):
    return lambda model: model.partial_fit(features[start:stop], Y[start:stop])


def call_learn_one(key_count, y=1.0):
    return lambda model: model.learn_one({f"new{i}": 1.0 + i for i in range(key_count)}, y)


def call_with_overflow(model):
    with pytest.raises(ValueError, match="overflowed"):
        model.partial_fit(WIDE[400:410], np.r_[Y[400:409], 3e38])


# Each case is a function that makes a model, and the call to interrupt.
CASES = {
    "first_call": (MetaGradRegressor, call_partial_fit(X, 0, 2)),
    "row_127": (lambda: make_regressor(X, 126), call_partial_fit(X, 126, 128)),
    "track_and_edit": (lambda: make_edited_regressor(X), call_partial_fit(X, 200, 201)),
    "refit": (
        lambda: MetaGradRegressor(max_iter=2).fit(pd.DataFrame(X, columns=[*"abcd"]), Y),
        lambda model: model.fit(X[:3], Y[:3]),
    ),
    "set_params": (lambda: make_regressor(X, 5), lambda model: model.set_params(alpha=1, rank=2)),
    "sparse": (lambda: make_regressor(WIDE, 400, alpha=0.01), call_partial_fit(WIDE, 400, 405)),
    "sparse_growth": (lambda: make_regressor(WIDE, 130), call_partial_fit(WIDE, 130, 300)),
    "sparse_overflow": (lambda: make_regressor(WIDE, 400), call_with_overflow),
    "combiner": (
        lambda: ForecastCombiner(keep_history=True).fit(X[:9], Y[:9]),
        call_partial_fit(X, 9, 12),
    ),
    "river_row_127": (lambda: learn_dicts(river.MetaGradRegressor(), 126), call_learn_one(1)),
    "river_growth": (lambda: learn_dicts(river.MetaGradRegressor(), 150), call_learn_one(17)),
    "classifier": (MetaGradClassifier, lambda model: model.partial_fit(X[:1], [0], [0, 1, 2])),
    "sparse_track_and_edit": (
        lambda: make_edited_regressor(WIDE),
        call_partial_fit(WIDE, 200, 202),
    ),
    "sparse_warm_start": (
        lambda: make_regressor(WIDE, 200, warm_start=True),
        lambda model: model.fit(WIDE[200:220], Y[200:220]),
    ),
    "river_new_class": (
        lambda: learn_dicts(river.MetaGradClassifier(), 150, Y > 0),
        call_learn_one(1, "third"),
    ),
    "river_to_sparse": (lambda: learn_dicts(river.MetaGradRegressor(), 150), call_learn_one(600)),
    "river_sparse": (make_sparse_river_model, call_learn_one(3)),
}


@pytest.mark.parametrize(("make_model", "call"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_the_model_unchanged(make_model, call):
    model, reference = make_model(), make_model()
    initial_state = flatten_state(model)
    call(reference)  # This also compiles, so that the calls below run the same lines.
    probe = make_model()
    event_indices = select_line_events(lambda: call(probe))
    assert len(event_indices) > 10
    for event_index in event_indices:
        if not interrupt_at(lambda: call(model), event_index):  # This call ran fewer lines.
            break
        assert flatten_state(model) == initial_state, event_index
    else:
        with ThreadPoolExecutor(1) as executor:  # Another thread can still acquire the lock.
            assert executor.submit(model._lock.acquire, False).result()
            executor.submit(model._lock.release)
        call(model)
    assert event_index >= event_indices[-1] * 0.9
    assert flatten_state(model) == flatten_state(reference)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("features", [X, WIDE], ids=["dense", "sparse"])
def test_an_interrupted_run_resumes_to_the_same_result(features):
    tx, splits = mg.metagrad(), (slice(0, 200), slice(200, 210), slice(210, 220))

    def run_chunks():
        return mg.run_linear(tx, ((features[rows], Y[rows]) for rows in splits), loss="squared")

    expected, round_counts = run_chunks().params, set()
    for event_index in select_line_events(run_chunks)[::3]:
        result = getattr(interrupt_at(run_chunks, event_index), "result", None)
        if result is not None:
            rows = slice(result.rounds, 220)
            resumed = mg.run_linear(tx, features[rows], Y[rows], "squared", resume=result)
            np.testing.assert_array_equal(resumed.params, expected)
            round_counts.add(result.rounds)
    assert round_counts >= {0, 210, 220}


@pytest.mark.parametrize("method_name", ["__enter__", "__exit__"])
def test_an_interrupt_inside_a_jax_context_manager_does_not_enable_x64(method_name, monkeypatch):
    model, context_type = ForecastCombiner().fit(X[:9], Y[:9]), type(jax.enable_x64(True))
    method, interrupts = getattr(context_type, method_name), [KeyboardInterrupt]

    def interrupt_once_x64_is_enabled(context, *args):
        if method_name == "__enter__":
            method(context)
        if jax.config.jax_enable_x64 and interrupts:
            raise interrupts.pop()
        if method_name == "__exit__":
            method(context, *args)

    monkeypatch.setattr(context_type, method_name, interrupt_once_x64_is_enabled)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X[9:12], Y[9:12])
    assert not jax.config.jax_enable_x64


def test_a_discarded_call_leaves_no_columns_or_keys_behind():
    model, reference = make_regressor(WIDE, 400), make_regressor(WIDE, 400)
    call_with_overflow(model)
    np.testing.assert_array_equal(model.predict(WIDE), reference.predict(WIDE))
    for estimator in (model, reference):
        estimator.partial_fit(WIDE[500:520], Y[500:520]).partial_fit(WIDE[400:420], Y[400:420])
    assert flatten_state(model) == flatten_state(reference)


def test_a_river_row_that_exceeds_the_size_limit_leaves_the_model_unchanged(monkeypatch):
    model = learn_dicts(river.MetaGradRegressor(), 150)
    reference, large_row = copy.deepcopy(model), dict.fromkeys(range(5000), 1.0)
    monkeypatch.setattr("metagrad_optax.linear_model.slot_table.MAX_STATE_SIZE", 10_000)
    with pytest.raises(ValueError, match="over the limit"):
        model.learn_one(large_row, 1.0)
    assert model.predict_one(large_row) == reference.predict_one(large_row)
    for estimator in (model, reference):
        estimator.learn_one({"e": 1.0, 7: 2.0}, 1.0)
    assert flatten_state(model) == flatten_state(reference)


def test_set_params_with_an_invalid_name_sets_nothing():
    model = MetaGradRegressor()
    with pytest.raises(ValueError, match="Invalid parameter"):
        model.set_params(alpha=1.0, learning_rate=0.1)
    assert model.alpha == 0


@pytest.mark.parametrize("row_count", [2, 40], ids=["logged", "copied"])
def test_writes_to_a_fork_do_not_affect_its_parent(row_count):
    parent, rows = VersionedArray(np.arange(100.0)), np.arange(row_count)
    fork = parent.fork()
    fork.write(rows, -1)
    assert np.shares_memory(fork.read(), parent._buffer_and_log[0]) == (row_count == 2)
    fork.write(rows + 1, -2)
    np.testing.assert_array_equal(parent.read(), np.arange(100))
    np.testing.assert_array_equal(fork.read(), np.r_[-1, [-2] * row_count, row_count + 1 : 100])


@pytest.mark.parametrize("features", [X, WIDE], ids=["dense", "sparse"])
def test_a_read_during_a_call_on_the_same_thread_sees_the_previous_model(features):
    """A signal handler that saves a checkpoint reads the model in this way."""
    model, reference = make_regressor(features, 400), make_regressor(features, 400)
    expected, reads = reference.coef_, []

    def read_model(frame):
        if frame.f_code.co_name in ("learn_rows", "_apply_update", "_train"):
            reads.append(np.array_equal(pickle.loads(pickle.dumps(model)).coef_, expected))
            reads.append(np.array_equal(model.coef_, expected))

    trace_package_lines(lambda: model.partial_fit(features[400:410], Y[400:410]), read_model)
    assert len(reads) > 20 and all(reads)
    assert flatten_state(model) == flatten_state(
        reference.partial_fit(features[400:410], Y[400:410])
    )


def test_reading_coef_does_not_change_later_results():
    models = [make_regressor(WIDE, 200) for _ in range(2)]
    assert models[0].coef_.any()
    for model in models:
        model.set_params(track=False).partial_fit(WIDE[200:220], Y[200:220])
    assert flatten_state(models[0]) == flatten_state(models[1])


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


THREAD_CASES = {
    "dense": (MetaGradRegressor, call_partial_fit(X, 0, 50), lambda m: getattr(m, "coef_", None)),
    "sparse": (
        MetaGradRegressor,
        call_partial_fit(WIDE, 0, 50),
        lambda m: getattr(m, "coef_", None),
    ),
    "combiner": (
        ForecastCombiner,
        call_partial_fit(X, 0, 50),
        lambda m: getattr(m, "weights_", None),
    ),
    # With no stated horizon, the order of the predictions and the labels is part of the state.
    "river": (
        lambda: river.MetaGradRegressor(horizon=1),
        call_learn_one(3),
        lambda m: m.predict_one({"new0": 1}),
    ),
}


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize(("make_model", "call", "read"), THREAD_CASES.values(), ids=THREAD_CASES)
def test_concurrent_calls_equal_sequential_calls(make_model, call, read):
    """Every call passes the same rows, so the result does not depend on their order."""
    call_count, reference, model = 60, make_model(), make_model()
    valid_reads = {str(read(reference))}
    for _ in range(call_count):
        call(reference)
        valid_reads.add(str(read(reference)))
    finished = threading.Event()

    def read_until_finished():
        reads = set()
        while not finished.wait(1e-4):
            reads |= {str(read(model)), str(read(copy.deepcopy(model)))}
        return reads

    with ThreadPoolExecutor(4) as executor:
        reader = executor.submit(read_until_finished)
        try:
            list(executor.map(call, [model] * call_count))
        finally:
            finished.set()
    assert reader.result() <= valid_reads
    assert flatten_state(model) == flatten_state(reference)


def test_an_option_that_is_set_during_a_call_is_kept():
    model = make_regressor(X, 200)

    def set_option(frame):
        if frame.f_code.co_name == "learn_rows":
            model.max_iter = 7

    trace_package_lines(lambda: model.partial_fit(X[:1], Y[:1]), set_option)
    assert model.max_iter == 7
