"""Optimizer steps to time. These are the workloads that can run on an accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad_optax as mg
from benchmarks.speed.timing import Workload

LEARNER_COUNT = 1000
BATCH_SIZE, CLASS_COUNT = 128, 10
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "metagrad": mg.metagrad,
    "track=False": lambda: mg.metagrad(track=False),
    "rank=0": lambda: mg.metagrad(rank=0),
    "full": lambda: mg.metagrad_full(mg.Ball(30.0)),
    "sketch": lambda: mg.metagrad_sketch(mg.Ball(30.0)),
    "coordinate": lambda: mg.metagrad_coordinate(mg.Box(-3.0, 3.0)),
    "ogd": lambda: mg.ogd(mg.Ball(30.0)),
    "squint": mg.squint,
    "metagrad_adamw": mg.metagrad_adamw,
    "metagrad_soap": mg.metagrad_soap,
    "metagrad_muon": mg.metagrad_muon,
    "muon": lambda: optax.contrib.muon(1e-3),
    "adamw": lambda: optax.adamw(1e-3),
    "prodigy": optax.contrib.prodigy,
    "mechanic": lambda: optax.contrib.mechanize(optax.adamw(1.0)),
}


def _prepare_steps(
    name: str, params: Any, wrap: Callable[[Callable], Callable], step_count: int
) -> Workload:
    tx, rng = OPTIMIZERS[name](), np.random.default_rng(0)
    grads = [
        jax.tree.map(lambda p: jnp.asarray(rng.standard_normal(p.shape, np.float32)), params)
        for _ in range(2)
    ]
    grads += [optax.tree.scale(-1, grad) for grad in grads]  # Zero mean, so no learner diverges.

    @wrap
    def apply_step(params: Any, state: Any, grad: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    init = jax.vmap(tx.init) if wrap is _jit_with_vmap else tx.init
    carry = jax.tree.map(jnp.copy, [params, init(params)])  # Some peers share buffers.

    def run_workload() -> Any:
        for index in range(step_count):
            carry[:] = apply_step(*carry, grads[index % len(grads)])
        return carry

    return run_workload, step_count


_jit_with_donation = functools.partial(jax.jit, donate_argnums=(0, 1))


def _jit_with_vmap(step: Callable) -> Callable:
    return _jit_with_donation(jax.vmap(step))


def prepare_jitted(name: str, size: int) -> Workload:
    """Prepare 32 donated steps, since the sketches compress once in 12 or 32 steps."""
    return _prepare_steps(name, jnp.full(size, 1 / size, jnp.float32), _jit_with_donation, 32)


def prepare_unjitted(name: str, size: int) -> Workload:
    return _prepare_steps(name, jnp.full(size, 1 / size, jnp.float32), lambda step: step, 32)


def prepare_vmapped(name: str, size: int) -> Workload:
    return _prepare_steps(
        name, jnp.full((LEARNER_COUNT, size), 1 / size, jnp.float32), _jit_with_vmap, 4
    )


def prepare_network(name: str, size: int) -> Workload:
    """Prepare donated steps on ten weight matrices with their biases."""
    width = int((size / 10) ** 0.5)
    layers = [(jnp.zeros((width, width)) + 0.01, jnp.zeros(width)) for _ in range(10)]
    return _prepare_steps(name, layers, _jit_with_donation, 20 if name == "metagrad_soap" else 2)


def prepare_training(name: str, size: int) -> Workload:
    """Prepare training steps, gradients included, of a five-layer perceptron on 128-row batches.

    A call runs 20 steps, to include those that refresh a preconditioner.
    """
    tx, rng, width = OPTIMIZERS[name](), np.random.default_rng(0), int((size / 4) ** 0.5)
    shapes = [(width, width)] * 4 + [(width, CLASS_COUNT)]
    params = [(jnp.asarray(rng.normal(size=s) / width**0.5, "f4"), jnp.zeros(s[1])) for s in shapes]
    batches = [
        (
            jnp.asarray(rng.normal(size=(BATCH_SIZE, width)), "f4"),
            jnp.asarray(rng.integers(CLASS_COUNT, size=BATCH_SIZE)),
        )
        for _ in range(20)
    ]

    def compute_loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        for weights, bias in params:
            x = jnp.tanh(x) @ weights + bias
        return optax.losses.softmax_cross_entropy_with_integer_labels(x, labels).mean()

    @_jit_with_donation
    def apply_step(params: Any, state: Any, batch: tuple) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(compute_loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    carry = jax.tree.map(jnp.copy, [params, tx.init(params)])

    def run_workload() -> Any:
        for batch in batches:
            carry[:] = apply_step(*carry, batch)
        return carry

    return run_workload, len(batches)


def prepare_leaves(name: str, size: int) -> Workload:
    """Prepare donated steps on `size` leaves of ten shapes."""
    return _prepare_steps(
        name, [jnp.zeros((32 + i % 10, 32)) + 1e-4 for i in range(size)], _jit_with_donation, 2
    )


def prepare_bare_pass(name: str, size: int) -> Workload:
    """Prepare one in-place pass over an array with as many elements as the state."""
    state = jax.eval_shape(OPTIMIZERS[name]().init, jax.ShapeDtypeStruct((size,), jnp.float32))
    element_count = sum(leaf.size for leaf in jax.tree.leaves(state))
    carry, negate = [jnp.ones(element_count)], jax.jit(jnp.negative, donate_argnums=0)

    def run_workload() -> Any:
        carry[0] = negate(carry[0])
        return carry

    return run_workload, 1
