"""The state of `metagrad()`, and the inputs of a round.

The parameters are a list of arrays, called leaves, since the diagonal families never concatenate
them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import (
    change_detection,
    loss_baseline,
    loss_model,
    mixture,
)
from metagrad_optax.algorithms.metagrad.families import Families, Lines
from metagrad_optax.algorithms.metagrad.feature_scaling import ScalingState
from metagrad_optax.algorithms.metagrad.gradient_scaling import GradientStatistics
from metagrad_optax.algorithms.metagrad.loss_baseline import BaselineState
from metagrad_optax.core.master import Master, Memories
from metagrad_optax.core.numerics import (
    replace_zeros,
)
from metagrad_optax.core.pickling import register_state


@register_state("metagrad.global")
class GlobalState(NamedTuple):
    """The part of the state that all coordinates share.

    Attributes:
        loss_statistics: Averages of the loss and the slope.
        mixture: The master.
        initial_radius: What all radii are multiples of. It is 0 until the first step after a start
            or restart.
        started_at_zero: 1 if the parameters were all zero before the run's first step.
        curvature_sum: The sum of the rounds' curvatures.
        max_feature_scale: The largest scale of any coordinate.
        forgetting_rates: For each family, 1 over its memory.
        loss_baseline: What a constant in the loss is estimated from.
        detector: What decides on a restart.
        restart_step: The norm that the first step after a restart should have, or 0.
    """

    loss_statistics: loss_model.LossStatistics
    mixture: mixture.MixtureState
    initial_radius: jax.Array
    started_at_zero: jax.Array
    curvature_sum: jax.Array
    max_feature_scale: jax.Array
    forgetting_rates: jax.Array
    loss_baseline: BaselineState
    detector: change_detection.DetectorState
    restart_step: jax.Array

    def _get_tilted_weights(self) -> jax.Array:
        weights, squared_regret_sums, _ = self.mixture
        return mixture.compute_tilted_weights(weights, squared_regret_sums)

    def master(self) -> Master:
        initial_rate = 1 / replace_zeros(self.initial_radius * self.loss_statistics.mean_loss)
        rates = initial_rate / jnp.asarray(mixture.RADII, initial_rate.dtype)
        return Master(rates, jnp.sum(self._get_tilted_weights(), axis=0))

    def memories(self) -> Memories:
        """Returns the weight on each memory, with the two stationary families merged."""
        weights, rates = jnp.sum(self._get_tilted_weights(), axis=1), self.forgetting_rates[1:]
        order = jnp.argsort(rates)
        return Memories(1 / rates[order], weights[1:].at[0].add(weights[0])[order])


@register_state("metagrad.leaf")
class LeafState(NamedTuple):
    """The state for one array of parameters.

    Attributes:
        scaling: The feature scales.
        gradient_statistics: What the scales are estimated from if no features are given. It may be
            None if they always are.
        slave_lines: The lines in scaled coordinates.
        curvature: The state of the `Families`.
    """

    scaling: ScalingState
    gradient_statistics: Any
    slave_lines: Lines
    curvature: Any


class StepInputs(NamedTuple):
    """The inputs of one round. Each list has an entry for each leaf.

    Attributes:
        gradients: The gradients.
        value: The loss, if given.
        features: The features, if given.
        offsets: The point where the gradients were computed, minus the origin.
        origins: What the parameters would be had the learner never moved them.
        diameter: The diameter of the domain, if it is bounded.
        uniform_scale: Whether the domain puts all parameters on one scale.
    """

    gradients: list[jax.Array]
    value: jax.Array | None
    features: list[jax.Array] | None
    offsets: list[jax.Array]
    origins: list[jax.Array]
    diameter: Any = None
    uniform_scale: bool = False


def init_global_state(families: Families, dtype: jnp.dtype) -> GlobalState:
    memories = [family.memory for family in families.members]
    zero, forgetting_rates = jnp.zeros((), dtype), jnp.asarray(1 / np.array(memories), dtype)
    statistics, mixture_state = loss_model.init(dtype), mixture.init(families.members, dtype)
    baseline, detector = loss_baseline.init(dtype), change_detection.init(dtype)
    return GlobalState(
        statistics,
        mixture_state,
        zero,
        zero,
        zero,
        zero,
        forgetting_rates,
        baseline,
        detector,
        zero,
    )


def init_leaf_state(families: Families, origin: jax.Array) -> LeafState:
    zeros = [jnp.zeros_like(origin)] * 3
    lines = (tuple(zeros[:2]),) * len(families.members)
    return LeafState(ScalingState(*zeros), GradientStatistics(*zeros), lines, families.init(origin))
