"""Brings the steps of an arbitrary base optimizer to the size of Adam's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.algorithms.lr_tuner import averaging
from metagrad_optax.core import numerics
from metagrad_optax.core.pickling import register_state

# The typical entry of Adam's step at rate 1 on minibatch gradients. No entry much exceeds 1.
ADAM_STEP_SIZE = 0.3


@register_state("lr_tuner.step_statistics")
class StepStatistics(NamedTuple):
    """The number of non-zero steps, and the recent mean of the logarithm of their size.

    A mean of logarithms is barely affected by a spike. The number is −1 in a state migrated from
    format 1 or 2, whose rate applies to the raw steps until the first one is measured.
    """

    nonzero_step_count: jax.Array
    mean_log_size: jax.Array


def init(dtype: np.dtype) -> StepStatistics:
    """Returns the statistics of no steps."""
    return StepStatistics(jnp.zeros((), dtype), jnp.zeros((), dtype))


def update(state: StepStatistics, steps: list[jax.Array]) -> tuple[StepStatistics, jax.Array]:
    """Returns the new statistics, and the factor on `steps`.

    The size is Σs²/Σ|s|. Unlike the RMS, it does not fall with the number of zero entries.
    """
    steps = optax.tree.cast(steps, state.mean_log_size.dtype)
    norm = numerics.global_norm(steps)
    size = norm * (norm / numerics.replace_zeros(numerics.global_sum(map(jnp.abs, steps))))
    count = jnp.maximum(state.nonzero_step_count, 0) + 1
    weight = averaging.get_newest_weight(count, averaging.SQUARES_MEMORY)
    mean = averaging.update_mean(state.mean_log_size, jnp.log(numerics.replace_zeros(size)), weight)
    state = optax.tree.where(size == 0, state, StepStatistics(count, mean))
    factor = 1 / jnp.maximum(jnp.exp(state.mean_log_size) / ADAM_STEP_SIZE, size)
    return state, jnp.where(state.nonzero_step_count > 0, factor, 1)
