"""Problems with noisy gradients, idle parameters, modified updates or a change in the data."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.networks import data, models
from benchmarks.networks.hazards import make_digits_task
from benchmarks.networks.tasks import (
    compute_cross_entropy,
    compute_squared_error,
    make_supervised_task,
)
from benchmarks.networks.training import Batch, Draws, Task


def _make_tanh_network(*widths: int) -> nn.Module:
    return models.MLP(widths, nn.tanh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateTask(Task):
    """Clips each example's gradient to norm 1, and adds noise of deviation 4 to their sum."""

    def compute_gradient(self, params: Any, batch: Batch, key: jax.Array) -> Any:
        examples = tuple(column[:, None] for column in batch)
        grads = jax.vmap(jax.grad(self.loss), (None, 0, None))(params, examples, key)
        clipped = jax.vmap(optax.projections.projection_l2_ball)(grads)
        noise = optax.tree.random_like(key, params)
        return jax.tree.map(lambda g, z: (g.sum(0) + 4 * z) / self.batch_size, clipped, noise)


def make_private_sgd() -> Task:
    """A 64-16-10 network on digits. The cost is the error rate."""
    model = _make_tanh_network(16, models.DIGITS)
    task = make_supervised_task(
        model, compute_cross_entropy, data.load_digits(), 1000, 64, validation_rows=500
    )

    def compute_error_rate(params: Any) -> jax.Array:
        images, labels = task.validation
        return jnp.mean(jnp.argmax(model.apply(params, images), axis=-1) != labels)

    return PrivateTask(**vars(task) | {"metric": compute_error_rate})


def make_noisy_labels() -> Task:
    """A signal of variance 1 under label noise of deviation 10. The cost is the excess error."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(100_000, 20)).astype("f4")
    signal = np.tanh(features @ rng.normal(size=(20, 1)) / 20**0.5).astype("f4")
    model, rows = _make_tanh_network(16, 1), (features, signal / signal.std())
    task = make_supervised_task(model, compute_squared_error, rows, steps=2000, batch_size=32)
    inputs, targets = task.training
    noise = rng.normal(0, 10, targets.shape).astype("f4")
    return dataclasses.replace(task, training=(inputs, targets + noise))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhasedTask(Task):
    """Splits the steps and the training rows into `phase_count` parts, and pairs them in order."""

    phase_count: int

    def initialize(self, key: jax.Array) -> tuple[Any, Draws]:
        params, (rows, keys) = super().initialize(key)
        row_count = len(self.training[0]) // self.phase_count
        phases = jnp.arange(self.steps)[:, None] * self.phase_count // self.steps
        return params, (rows % row_count + phases * row_count, keys)


def make_idle_rows() -> Task:
    """A 1,000 × 4 embedding whose ten cohorts of rows are active for 500 steps each."""
    targets = np.random.default_rng(0).normal(size=(1000, 4)).astype("f4")
    model, rows = nn.Embed(*targets.shape), (np.arange(1000), targets)

    def compute_loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        noise = 0.5 * jax.random.normal(key, batch[1].shape)
        return compute_squared_error(model.apply(params, batch[0]), batch[1] + noise)

    return PhasedTask(
        init=lambda key: model.init(key, rows[0][:1]),
        loss=compute_loss,
        training=rows,
        validation=rows,
        steps=5000,
        batch_size=32,
        phase_count=10,
    )


def make_changed_target() -> Task:
    """A 1-32-32-1 fit of sin x, to which sin(4x)/2 is added halfway through."""
    x = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 4000, 1)).astype("f4")
    y = np.sin(x) + np.array([0, 0.5], "f4")[:, None, None] * np.sin(4 * x)
    task = make_supervised_task(
        _make_tanh_network(32, 32, 1), compute_squared_error, (x[1], y[1]), 6000, 64
    )
    training = x.reshape(-1, 1), y.reshape(-1, 1)
    return PhasedTask(**vars(task) | {"training": training}, phase_count=2)


def _mask_body(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "Dense_0" in jax.tree_util.keystr(path), params)


def make_scaled_body() -> Task:
    return make_digits_task(postprocess=optax.masked(optax.scale(0.1), _mask_body))


def make_frozen_body() -> Task:
    return make_digits_task(postprocess=optax.masked(optax.set_to_zero(), _mask_body))


def make_late_norm_cap() -> Task:
    """The parameters start outside the ball of radius 5 that follows each step."""
    project = functools.partial(optax.projections.projection_l2_ball, scale=5.0)
    return make_digits_task(constrain=project, constrain_initial=False)


def make_tight_box() -> Task:
    """Most weights end on the faces of the box."""
    return make_digits_task(constrain=functools.partial(jax.tree.map, lambda x: x.clip(-0.1, 0.1)))
