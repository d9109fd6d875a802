"""Every optimizer with Flax Linen, Flax NNX, Equinox and Orbax."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

from tests.optimizers import (
    flatten,
    make_gradients,
    make_params,
    normalize_to_simplex,
    parametrize_cases,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = jnp.asarray(np.random.default_rng(0).normal(size=(16, 3)), jnp.float32)
Y = X @ jnp.asarray([[0.8], [0.0], [0.1]]) + 0.1
STEP_COUNT = 60


def compute_loss(predictions):
    return jnp.mean((predictions - Y) ** 2)


def make_uniform(params):
    return normalize_to_simplex(jax.tree.map(jnp.ones_like, params))


@parametrize_cases(mark=pytest.mark.exhaustive)
@pytest.mark.slow
def test_linen_train_state(case):
    model = nn.Dense(1)
    params = make_uniform(model.init(jax.random.key(0), X))
    train_state = TrainState.create(apply_fn=model.apply, params=params, tx=case.make())

    @jax.jit
    def step(train_state):
        loss, grads = jax.value_and_grad(lambda p: compute_loss(train_state.apply_fn(p, X)))(
            train_state.params
        )
        return train_state.apply_gradients(grads=grads), loss

    for _ in range(STEP_COUNT):
        train_state, loss = step(train_state)
    assert loss < compute_loss(model.apply(params, X)) / 2


@parametrize_cases()
def test_nnx_optimizer(case, nnx):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    nnx.update(model, make_uniform(nnx.state(model)))
    optimizer = nnx.Optimizer(model, case.make(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: compute_loss(m(X)))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(STEP_COUNT)]
    assert losses[-1] < losses[0] / 2


@parametrize_cases()
def test_a_whole_equinox_module_as_params(case):
    """The module's activation functions are leaves that have no gradient."""
    model = eqx.nn.MLP(3, 1, 1, 0, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    params = make_uniform(params)
    tx, model = case.make(), eqx.combine(params, static)
    state, losses = tx.init(model), []
    chex.assert_trees_all_equal(state, tx.init(params))

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: compute_loss(jax.vmap(m)(X)))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(STEP_COUNT):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert losses[-1] < losses[0] / 2


@parametrize_cases()
def test_equinox_leaves_that_are_not_inexact_arrays_are_ignored(case):
    class Model(eqx.Module):
        weights: jax.Array
        indices: jax.Array
        dropout: eqx.nn.Dropout

    tx, model = case.make(), Model(jnp.ones(2) / 2, jnp.arange(2), eqx.nn.Dropout(0.1))
    grads = eqx.filter(model, eqx.is_inexact_array)
    for params in (model, grads):
        updates, _ = eqx.filter_eval_shape(lambda p: tx.update(grads, tx.init(p), p), params)
        assert jax.tree.structure(updates) == jax.tree.structure(grads)


@parametrize_cases(mark=pytest.mark.exhaustive)
@pytest.mark.slow
def test_orbax_resumes_bit_for_bit(case, tmp_path):
    tx, grads = case.make(), make_gradients(make_params(), 9)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run_steps(tx, make_params(), grads[:5]))
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(
            tmp_path / "run", (make_params(), tx.init(make_params()))
        )
    resumed = run_steps(tx, params, grads[5:], state)
    chex.assert_trees_all_equal(resumed, run_steps(tx, make_params(), grads))
    assert not np.array_equal(flatten(resumed[0]), flatten(params))
