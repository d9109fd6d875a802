"""The runners and the estimators under meshes, `shard_map`, other devices and debug settings."""

import os
import pickle
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse

import metagrad_optax as mg
from metagrad_optax import river
from metagrad_optax.sklearn import ForecastCombiner, MetaGradRegressor
from metagrad_optax.streaming import compilation
from tests import streams

X, Y = streams.make_correlated_data(np.random.default_rng(0), 200, 4, 0.3)
WIDE = sparse.csr_array(np.c_[X, np.eye(200, 600)])
AxisType = jax.sharding.AxisType


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2,), ("device",), (axis_type,), devices=jax.devices("cpu")[2:4])


def predict_with_every_interface():
    """Return predictions after learning, saving, loading and learning again."""
    predictions = []
    for model, features in (
        (MetaGradRegressor(max_iter=2), X),
        (MetaGradRegressor(max_iter=1), WIDE),
        (ForecastCombiner(), X),
    ):
        model = pickle.loads(pickle.dumps(model.fit(features, Y)))
        predictions.append(model.partial_fit(features[:9], Y[:9]).predict(features))
    model = river.MetaGradRegressor()
    model.learn_one({"a": 1.0}, 2.0)
    model = pickle.loads(pickle.dumps(model))
    model.learn_one({"a": 2.0}, 3.0)
    tx = mg.metagrad()
    first = mg.run_linear(tx, WIDE, Y, "squared", comparator=np.ones(604))
    second = mg.run_linear(tx, WIDE, Y, "squared", resume=pickle.loads(pickle.dumps(first)))
    return np.hstack([*predictions, model.predict_one({"a": 1}), first.regret, second.params])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.exhaustive
def test_results_inside_set_mesh_equal_those_outside(axis_type):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        actual = predict_with_every_interface()
        assert jax.sharding.get_mesh() == mesh
    np.testing.assert_array_equal(actual, predict_with_every_interface())


@pytest.mark.slow
def test_a_dense_run_inside_set_mesh_equals_the_run_outside():
    expected = mg.run_linear(mg.metagrad(), X, Y, "squared").losses
    with jax.set_mesh(make_mesh()):
        actual = mg.run_linear(mg.metagrad(), X, Y, "squared").losses
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_jax_debug_nans_accepts_clean_data(monkeypatch):
    """Uninitialised memory is filled with NaN here, so that passing any to JAX fails."""
    expected, empty = predict_with_every_interface(), np.empty

    def allocate_nans(*args, **kwargs):
        array = empty(*args, **kwargs)
        if array.dtype.kind == "f":
            array.fill(np.nan)
        return array

    monkeypatch.setattr(np, "empty", allocate_nans)
    with jax.debug_nans(True):
        np.testing.assert_array_equal(predict_with_every_interface(), expected)


def test_cpu_programs_ignore_the_default_device():
    """A second CPU device substitutes for an accelerator."""
    with jax.default_device(jax.devices("cpu")[1]):
        output = compilation.jit_on_cpu(jnp.negative)(np.ones(2))
    assert output.devices() == {jax.devices("cpu")[0]}


def test_a_missing_cpu_backend_raises_an_error_with_the_setting(monkeypatch):
    def raise_unknown_backend(*args, backend, **kwargs):
        raise RuntimeError(f"Unknown backend {backend}")

    saved = pickle.dumps(MetaGradRegressor().partial_fit(X, Y))
    monkeypatch.setattr(jax, "local_devices", raise_unknown_backend)
    for call in (
        lambda: MetaGradRegressor().fit(np.ones((3, 7)), Y[:3]),
        lambda: ForecastCombiner().fit(np.ones((3, 7)), Y[:3]),
        lambda: pickle.loads(saved),
    ):
        with pytest.raises(RuntimeError, match=r"JAX_PLATFORMS=\w+,cpu"):
            call()


HOST_SCRIPT = """
import pickle, sys, jax, numpy as np
from metagrad_optax.sklearn import ForecastCombiner, MetaGradRegressor
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
assert jax.process_count() == 2
X = np.random.default_rng(index).normal(size=(300, 2))
for model in (MetaGradRegressor(), ForecastCombiner()):
    model = pickle.loads(pickle.dumps(model.partial_fit(X, X[:, index])))
    assert model.partial_fit(X, X[:, index]).score(X, X[:, index]) > 0.95
"""


@pytest.mark.exhaustive
def test_each_of_two_hosts_learns_its_own_model():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-c", HOST_SCRIPT, address, str(index)] for index in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def squared_loss(weights, row):
    return (jnp.sum(weights * row[0]) - row[1]) ** 2


def map_over_devices(function, *arrays):
    """Apply `function` under `shard_map` to each device's entry along the first axis."""

    def call_on_shard(*shards):
        return jax.tree.map(lambda x: x[None], function(*(shard[0] for shard in shards)))

    spec, mesh = jax.P("device"), make_mesh(AxisType.Auto)
    return jax.jit(jax.shard_map(call_on_shard, mesh=mesh, in_specs=spec, out_specs=spec))(*arrays)


FEATURES, TARGETS = X[:60].reshape(2, 30, 4), Y[:60].reshape(2, 30) * [[1], [-3]]
SHARDED_RUNS = {
    "run_linear": lambda X, y: mg.run_linear(mg.metagrad(), X, y, "squared"),
    "run_online": lambda X, y: mg.run_online(optax.adam(0.1), squared_loss, np.zeros(4), (X, y)),
    "shared_features": lambda _, y: mg.run_linear(
        optax.sgd(0.1), FEATURES[0], y, "squared", comparator=np.ones(4), record=True
    ),
    "varying_setting": lambda _, y: mg.run_linear(
        optax.sgd(jnp.abs(y[0]) / 100), FEATURES[0], TARGETS[0], "squared"
    ),
}


@pytest.mark.parametrize("run", SHARDED_RUNS.values(), ids=SHARDED_RUNS)
def test_shard_map_runs_one_learner_per_device(run):
    def get_outputs(X, y):
        result = run(X, y)
        return jnp.concatenate([result.losses, result.params, result.average])

    expected = np.stack(list(map(get_outputs, FEATURES, TARGETS)))
    assert np.abs(expected[:, -4:]).max(axis=1).min() > 0.01
    np.testing.assert_allclose(
        map_over_devices(get_outputs, FEATURES, TARGETS), expected, atol=2e-3
    )


def test_a_loss_that_is_averaged_over_devices_trains_one_learner():
    def run(loss_fn, *stream):
        return mg.run_online(optax.sgd(0.1), loss_fn, np.zeros(4), stream).params

    def compute_device_mean(weights, row):
        return jax.lax.pmean(squared_loss(weights, row), "device")

    def compute_batch_mean(weights, batch):
        return jax.vmap(squared_loss, (None, 0))(weights, batch).mean()

    actual = map_over_devices(lambda *stream: run(compute_device_mean, *stream), FEATURES, TARGETS)
    expected = run(compute_batch_mean, FEATURES.swapaxes(0, 1), TARGETS.T)
    np.testing.assert_allclose(actual, [expected, expected], atol=1e-5)
