"""Sharded parameters give the single-device result, on one host and on two."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from tests import two_hosts
from tests.meshes import make_cpu_mesh
from tests.optimizers import (
    CASES,
    flatten,
    make_gradients,
    normalize_to_simplex,
    parametrize_cases,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compilation", "default_cpu")
SPECS = {"matrix": jax.P("x", "y"), "vector": jax.P("y"), "scalar": jax.P()}


def make_params():
    shapes = {"matrix": (8, 4), "vector": (4,), "scalar": ()}
    return normalize_to_simplex({name: jnp.ones(shape) for name, shape in shapes.items()})


@parametrize_cases(mark=pytest.mark.exhaustive)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.slow
def test_meshes_give_the_single_device_result(case, axis_type):
    tx, mesh = case.make(), make_cpu_mesh(axis_type, x=4, y=2)
    grads = make_gradients(make_params(), 6)
    expected, _ = run_steps(tx, make_params(), grads)
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    params, *grads = (jax.device_put(tree, shardings) for tree in [make_params(), *grads])
    with jax.set_mesh(mesh):
        initial_state, update = tx.init(params), jax.jit(tx.update)
        result, final_state = run_steps(tx, params, grads, initial_state, update)
        hlo = update.lower(grads[0], final_state, result).compile().as_text()
    np.testing.assert_allclose(flatten(result), flatten(expected), atol=1e-4)
    if case.leafwise:
        # Only products of whole matrices may move shards between devices.
        assert case in (CASES["soap"], CASES["muon"]) or not re.search(
            r"all-gather|all-to-all", hlo
        )
        matrix_leaves = [
            x for x in jax.tree.leaves((initial_state, final_state)) if x.shape[:2] == (8, 4)
        ]
        assert matrix_leaves
        assert all(x.sharding.shard_shape(x.shape)[:2] == (2, 2) for x in matrix_leaves)


@parametrize_cases(lambda case: case.leafwise)
def test_flax_partitioning_applies_to_the_state(case, nnx):
    tx, mesh = case.make(), make_cpu_mesh(x=4, y=2)
    initializer = nn.initializers.constant(0.01)
    with jax.set_mesh(mesh):
        layer = nnx.Linear(
            8, 4, kernel_init=nnx.with_partitioning(initializer, ("x", "y")), rngs=nnx.Rngs(0)
        )
        optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
        optimizer.update(layer, nnx.grad(lambda m: m(jnp.ones(8)).sum())(layer))
    matrix_leaves = [x for x in jax.tree.leaves(nnx.state(optimizer)) if x.shape[:2] == (8, 4)]
    assert {x.sharding.shard_shape(x.shape)[:2] for x in matrix_leaves} == {(2, 2)}


@pytest.mark.exhaustive
def test_two_processes_match_one(tmp_path):
    results = two_hosts.run_processes("tests.two_hosts", tmp_path)
    for name, case in two_hosts.CASES_BY_FACTORY.items():
        np.testing.assert_allclose(results[name], two_hosts.train(case), atol=1e-4, err_msg=name)
