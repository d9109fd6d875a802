"""The initial radius, for when the losses and features do not determine the Newton step.

A radius that is too small by a factor k costs about ln k to 2·ln k rounds of loss. One that is too
large multiplies the loss by k.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad.loss_model import NEWTON_RADIUS, LossStatistics
from metagrad_optax.core.numerics import global_max_abs, global_norm, global_sum, replace_zeros

# The approximate limit on the first step's norm, and on its change to the loss.
MAX_FIRST_STEP = 0.5
# The approximate limit on its norm relative to non-zero parameters, which may be trained already.
MAX_RELATIVE_FIRST_STEP = 0.01


class StartingPoint(NamedTuple):
    """What is known of the point from which the learner starts or restarts.

    Attributes:
        origins: Its origin, with an array for each leaf.
        offsets: The point minus that origin.
        started_at_zero: Non-zero if the run's first point was zero.
        diameter: The diameter of the domain, if it is bounded.
        gradient_rms: Each coordinate's root mean square gradient.
        restart_count: The number of restarts so far.
        restart_step: The norm of a step at the rate in use before the last restart.
    """

    origins: list[jax.Array]
    offsets: list[jax.Array]
    started_at_zero: jax.Array
    diameter: jax.typing.ArrayLike | None
    gradient_rms: list[jax.Array]
    restart_count: jax.Array
    restart_step: jax.Array


def _compute_relative_spread(arrays: list[jax.Array]) -> jax.Array:
    """Returns the geometric mean of the positive elements, over their root mean square."""
    maximum = replace_zeros(global_max_abs(arrays))
    log_sum = global_sum(jnp.log(replace_zeros(x / maximum)) for x in arrays)
    count = global_sum((x > 0).astype(maximum.dtype) for x in arrays)
    mean_square = global_sum((x / maximum) ** 2 for x in arrays) / replace_zeros(count)
    return jnp.exp(log_sum / replace_zeros(count)) / jnp.sqrt(replace_zeros(mean_square))


def _get_max_step(start: StartingPoint, point_norm: jax.Array) -> jax.Array:
    """Returns the limit on the norm of a run's first step."""
    relative_limit = jnp.minimum(MAX_RELATIVE_FIRST_STEP * point_norm, MAX_FIRST_STEP)
    if start.diameter is not None:
        limit = MAX_FIRST_STEP * start.diameter
        return jnp.where(start.started_at_zero, limit, jnp.minimum(relative_limit, limit))
    # The typical feature is taken to be 1, so gradients far above the typical one show large
    # features. Unlike the limit on the change to the loss, this holds however the loss is scaled.
    limit = jnp.minimum(_compute_relative_spread(start.gradient_rms), MAX_FIRST_STEP)
    return jnp.where(start.started_at_zero, limit, relative_limit)


def _estimate_radius(
    statistics: LossStatistics,
    features: list[jax.Array],
    directions: list[jax.Array],
    start: StartingPoint,
) -> jax.Array:
    """Returns the largest radius within the limits. `directions` is a step along the scaled
    `features`, converted to the parameters' own scales."""
    point_norm = global_norm(list(map(jnp.add, start.origins, start.offsets)))
    squared_norm = global_sum(x**2 for x in features)
    mean_loss = replace_zeros(statistics.mean_loss)
    unit_radius = squared_norm / replace_zeros(global_norm(directions))
    unit_radius *= statistics.gradient_rms / mean_loss
    newton_radius = NEWTON_RADIUS * (1 - statistics.losses_ignored)
    max_radius = jnp.maximum(MAX_FIRST_STEP / mean_loss, newton_radius)
    radius = jnp.minimum(_get_max_step(start, point_norm) * unit_radius, max_radius)

    # A restart keeps the rate. Before the first one, outliers may have made that far too low.
    lower = jnp.where(start.restart_count == 1, MAX_RELATIVE_FIRST_STEP * radius, 0)
    upper = jnp.maximum(radius, MAX_RELATIVE_FIRST_STEP * point_norm * unit_radius)
    restart_radius = jnp.clip(start.restart_step * unit_radius, lower, upper)
    return jnp.where(start.restart_step > 0, restart_radius, radius)


def initialize(
    _: tuple,
    statistics: LossStatistics,
    has_newton_step: jax.Array,
    features: list[jax.Array],
    scales: list[jax.Array],
    start: StartingPoint,
) -> tuple[jax.Array, jax.Array]:
    """Returns the initial radius and `started_at_zero`, which replace the first argument."""
    # XLA would merge a second division by the scale with the first, and their product underflows.
    directions = [x * (1 / replace_zeros(scale)) for x, scale in zip(features, scales, strict=True)]
    started_at_zero = (global_max_abs(start.origins) == 0) | (start.started_at_zero > 0)
    start = start._replace(started_at_zero=started_at_zero)
    radius = _estimate_radius(statistics, features, directions, start)
    return jnp.where(has_newton_step, NEWTON_RADIUS, radius), started_at_zero.astype(radius.dtype)
