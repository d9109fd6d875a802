"""Problems on which a learned rate can go wrong, beyond plain supervised learning."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal

from benchmarks.networks import data, models
from benchmarks.networks.tasks import (
    compute_cross_entropy,
    compute_squared_error,
    make_supervised_task,
)
from benchmarks.networks.training import Batch, Problem, Task

_make_cosine_schedule = functools.partial(optax.cosine_decay_schedule, 1.0)


def make_physics() -> Task:
    """u″ = f on [−1, 1], in full batches. The cost is the solution's relative error."""
    model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32), nn.tanh, nn.Dense(1)])
    points = jnp.linspace(-1, 1, 64)

    def evaluate_solution(x: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * x) + 0.3 * jnp.sin(3 * jnp.pi * x)

    def evaluate_network(params: Any, x: jax.Array) -> jax.Array:
        return model.apply(params, x[:, None])[:, 0]

    def differentiate_twice(function: Any) -> jax.Array:
        def differentiate(of: Any) -> Any:
            return lambda x: jax.jvp(of, (x,), (jnp.ones_like(x),))[1]

        return differentiate(differentiate(function))(points)

    def compute_loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        solution = functools.partial(evaluate_network, params)
        ends = solution(jnp.array([-1.0, 1.0]))
        return jnp.mean(
            (differentiate_twice(solution) - differentiate_twice(evaluate_solution)) ** 2
        ) + jnp.sum(ends**2)

    def compute_relative_error(params: Any) -> jax.Array:
        x = jnp.linspace(-1, 1, 501)
        return jnp.linalg.norm(
            evaluate_network(params, x) - evaluate_solution(x)
        ) / jnp.linalg.norm(evaluate_solution(x))

    return Task(
        init=lambda key: model.init(key, points[:, None]),
        loss=compute_loss,
        metric=compute_relative_error,
        steps=5000,
        decay=_make_cosine_schedule,
    )


def _poisson_model(features: np.ndarray, counts: np.ndarray) -> None:
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    weights = numpyro.sample(
        "weights", dist.Normal(0, spread).expand(features.shape[1:]).to_event()
    )
    numpyro.sample("counts", dist.Poisson(jnp.exp(features @ weights)).to_event(), obs=counts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inference(Problem):
    """NumPyro's own loop, with one sample a step. The cost is minus the ELBO."""

    guide: Any
    rows: tuple[np.ndarray, np.ndarray]

    def _make_svi(self, optimizer: optax.GradientTransformation) -> SVI:
        return SVI(_poisson_model, self.guide, optimizer, Trace_ELBO())

    @functools.cached_property
    def initial(self) -> tuple[SVI, Any]:
        svi = self._make_svi(optax.identity())
        with jax.ensure_compile_time_eval():
            return svi, svi.init(jax.random.key(0), *self.rows).optim_state[1][0]

    def initialize(self, key: jax.Array) -> tuple[Any, jax.Array]:
        init_key, run_key = jax.random.split(key)
        params = self.initial[1]
        mean = jax.random.uniform(init_key, params["auto_loc"].shape, minval=-2, maxval=2)
        return params | {"auto_loc": mean}, run_key

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Any) -> tuple:
        svi = self._make_svi(optimizer)
        state = svi.init(draws, *self.rows, init_params=self.initial[0].constrain_fn(params))
        state, _ = jax.lax.scan(lambda x, _: svi.update(x, *self.rows), state, length=self.steps)
        return state.optim_state[1]

    def evaluate(self, params: Any) -> jax.Array:
        params = self.initial[0].constrain_fn(params)
        return Trace_ELBO(500).loss(
            jax.random.key(0), params, _poisson_model, self.guide, *self.rows
        )


def make_inference() -> Problem:
    """Poisson regression with a learned prior scale and a full-rank guide."""
    rng = np.random.default_rng(0)
    features = (0.7 * rng.normal(size=(200, 10))).astype("f4")
    counts = rng.poisson(np.exp(features @ rng.normal(0, 0.4, 10)))
    guide = AutoMultivariateNormal(_poisson_model)
    problem = Inference(
        steps=3000, decay=_make_cosine_schedule, guide=guide, rows=(features, counts)
    )
    problem.initial  # noqa: B018  The guide looks at its model once, outside any trace.
    return problem


class Factors(nn.Module):
    @nn.compact
    def __call__(self, pairs: jax.Array) -> jax.Array:
        small = nn.initializers.normal(0.1)
        users = nn.Embed(300, 8, embedding_init=small)(pairs[:, 0])
        return jnp.sum(users * nn.Embed(200, 8, embedding_init=small)(pairs[:, 1]), axis=-1)


def make_factorisation() -> Task:
    """A 300 × 200 matrix of rank 5 plus noise, from a third of its entries."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 200)) / 2
    table = (table + 0.3 * rng.normal(size=table.shape)).astype("f4")
    pairs = np.argwhere(rng.random(table.shape) < 1 / 3).astype(np.int32)
    return make_supervised_task(
        Factors(), compute_squared_error, (pairs, table[*pairs.T]), 3000, batch_size=64
    )


def make_digits_task(**changes: Any) -> Task:
    rows = data.load_digits()
    task = make_supervised_task(
        models.MLP((64, models.DIGITS)), compute_cross_entropy, rows, 2000, 32, validation_rows=500
    )
    return dataclasses.replace(task, **changes)


def make_clipped_weights() -> Task:
    return make_digits_task(
        constrain=lambda params: jax.tree.map(lambda x: x.clip(-0.2, 0.2), params)
    )


def make_capped_norm() -> Task:
    return make_digits_task(
        constrain=lambda params: optax.projections.projection_l2_ball(params, 5.0)
    )


def make_restarts() -> Task:
    return make_digits_task(
        decay=lambda steps: lambda count: _make_cosine_schedule(200)(count % 200)
    )


def _make_mnist_task(steps: int, batch_size: int) -> Task:
    model = models.MLP((64, models.DIGITS))
    return make_supervised_task(
        model, compute_cross_entropy, data.load_small_mnist(), steps, batch_size
    )


def make_weight_decay() -> Task:
    return dataclasses.replace(_make_mnist_task(steps=2000, batch_size=64), weight_decay=0.1)


def make_batch_of_one() -> Task:
    return dataclasses.replace(
        _make_mnist_task(steps=12_000, batch_size=1), decay=_make_cosine_schedule
    )
