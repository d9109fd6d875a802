"""Squint: MetaGrad's grid and master over fixed experts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.published import grid
from metagrad_optax.core import master
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state
from metagrad_optax.domains.simplex import Simplex
from metagrad_optax.wrappers.learner import Learner, RoundInputs, static_field
from metagrad_optax.wrappers.transformation import wrap_learner


@register_state("squint")
class SquintState(NamedTuple):
    """The prior on the experts, the weight p of each (expert, rate) pair, and the range B."""

    expert_prior: jax.Array
    pair_weights: jax.Array
    regret_range: jax.Array

    def get_rates(self) -> jax.Array:
        return grid.compute_rates(self.regret_range, self.pair_weights.shape[-1])

    def get_tilted_weights(self) -> jax.Array:
        rates = jnp.broadcast_to(self.get_rates() * self.regret_range, self.pair_weights.shape)
        return master.tilt(self.pair_weights.ravel(), rates.ravel()).reshape(rates.shape)

    def master(self) -> master.Master:
        return master.Master(self.get_rates(), jnp.sum(self.get_tilted_weights(), axis=0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquintLearner(Learner):
    slot_count: int = static_field()

    size_limit_remedy = "Use fewer experts."

    def init(self, initial_point: jax.Array) -> SquintState:
        dtype = initial_point.dtype
        weights = jnp.zeros((len(initial_point), self.slot_count), dtype)
        return SquintState(jnp.maximum(initial_point, 0), weights, jnp.zeros((), dtype))

    def update(self, state: SquintState, inputs: RoundInputs) -> tuple[SquintState, jax.Array]:
        # Adding a constant to all losses does not change the regrets, so remove it for accuracy.
        losses = inputs.gradient - jnp.min(inputs.gradient)
        regrets = jnp.sum(inputs.point * losses) - losses
        round_range = inputs.domain.compute_regret_range(inputs.point, losses, regrets)
        old_range, new_range = state.regret_range, jnp.maximum(state.regret_range, round_range)
        prior, rates = state.expert_prior, state.get_rates()
        advantages = (regrets / replace_zeros(new_range))[:, None] * (rates * old_range)[None]
        weights = master.update_weights(state.pair_weights.ravel(), advantages.ravel())

        # The k-th largest rate has the prior 1/k², so the sum over the rates is bounded.
        new_rates = grid.compute_rates(new_range, self.slot_count)
        ranks = 1 + jnp.log2(jnp.max(new_rates) / new_rates)
        initial_weights = jnp.where(new_range > 0, prior[:, None] / ranks[None] ** 2, 0)
        stays_active = (old_range > 0) & grid.is_within_upper_limit(rates, new_range)
        weights = weights.reshape(initial_weights.shape)
        weights = jnp.where(stays_active[None], weights, initial_weights)

        state = SquintState(prior, weights, new_range)
        offset = jnp.where(new_range > 0, jnp.sum(state.get_tilted_weights(), axis=1) - prior, 0)
        return state, inputs.domain.project(inputs.origin + offset)


def squint(*, num_slaves: int | None = None) -> optax.GradientTransformationExtraArgs:
    """Returns Squint (Koolen and van Erven, 2015): MetaGrad's master over fixed experts.

    The parameters are weights on the simplex, and their initial value is the prior. The gradient
    is the vector of the experts' losses, or that of any convex loss of the weights. No range for
    the losses is needed. Regret is O(√(V·log n)), and constant if one expert is best on average.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> losses = jnp.tile(jnp.array([[30.0, 10.0, 25.0], [20.0, 25.0, 20.0]]), (200, 1))
    >>> run = mg.run_online(mg.squint(), jnp.dot, jnp.ones(3) / 3, losses)
    >>> int(run.params.argmax()), bool(run.params.max() > 0.99)
    (1, True)

    Args:
        num_slaves: The number of rates in the grid; 16 by default.

    Returns:
        A transformation whose `update` requires `params`.
    """
    return wrap_learner(SquintLearner(grid.check_slot_count(num_slaves)), Simplex())
