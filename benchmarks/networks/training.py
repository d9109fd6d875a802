"""One training run, as a single scan."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Batch = tuple[Any, ...]
Draws = tuple[jax.Array, jax.Array]
WARMUP_FRACTION = 0.05  # of the steps


def make_warmup_cosine_schedule(steps: int) -> optax.Schedule:
    warmup_steps = round(WARMUP_FRACTION * steps)
    return optax.warmup_cosine_decay_schedule(1 / warmup_steps, 1.0, warmup_steps, steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Something to train. `decay(steps)` is the schedule, peaking at 1, of the runs with one."""

    steps: int
    decay: Callable[[int], optax.Schedule] = make_warmup_cosine_schedule
    weight_decay: float = 0.0

    def initialize(self, key: jax.Array) -> tuple[Any, Any]:
        """The initial parameters, and the run's random draws."""
        raise NotImplementedError

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Any) -> tuple:
        """The last parameters and optimizer state."""
        raise NotImplementedError

    def evaluate(self, params: Any) -> jax.Array:
        """The validation loss, or minus the return."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Problem):
    """Minibatch training on a differentiable loss.

    Attributes:
        init: Maps a key to the initial parameters.
        loss: Maps the parameters, a batch and a key to the mean loss.
        training: The columns that batches are drawn from, unless `loss` generates its own data.
        validation: The held-out columns.
        batch_size: The number of rows in a batch.
        metric: Maps the final parameters to the cost, if that is not the validation loss.
        postprocess: A transformation that is chained after the optimizer.
        constrain: A projection of the parameters that follows each step.
        constrain_initial: Whether the initial parameters are projected too.
    """

    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Batch, Any], jax.Array]
    training: Batch = (np.zeros(1),)
    validation: Batch = ()
    batch_size: int = 1
    metric: Callable[[Any], jax.Array] | None = None
    postprocess: optax.GradientTransformation = dataclasses.field(default_factory=optax.identity)
    constrain: Callable[[Any], Any] = lambda params: params
    constrain_initial: bool = True

    def initialize(self, key: jax.Array) -> tuple[Any, Draws]:
        init_key, rows_key, loss_key = jax.random.split(key, 3)
        rows = jax.random.randint(rows_key, (self.steps, self.batch_size), 0, len(self.training[0]))
        params = self.init(init_key)
        params = self.constrain(params) if self.constrain_initial else params
        return params, (rows, jax.random.split(loss_key, self.steps))

    def compute_gradient(self, params: Any, batch: Batch, key: jax.Array) -> Any:
        return jax.grad(self.loss)(params, batch, key)

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Draws) -> tuple:
        columns = [jnp.asarray(column) for column in self.training]
        optimizer = optax.chain(optimizer, self.postprocess)

        def take_step(carry: tuple[Any, Any], draw: Draws) -> tuple[Any, None]:
            (params, state), (rows, key) = carry, draw
            grads = self.compute_gradient(params, tuple(column[rows] for column in columns), key)
            updates, state = optimizer.update(grads, state, params)
            return (self.constrain(optax.apply_updates(params, updates)), state), None

        params, state = jax.lax.scan(take_step, (params, optimizer.init(params)), draws)[0]
        return params, state[0]

    def evaluate(self, params: Any) -> jax.Array:
        if self.metric is not None:
            return self.metric(params)
        return self.loss(params, self.validation, jax.random.key(0))
