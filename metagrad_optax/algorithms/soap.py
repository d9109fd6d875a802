"""SOAP under the tuner: Adam in the eigenbases of each array's Kronecker factors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.lr_tuner import averaging, transformation
from metagrad_optax.algorithms.momentum import EPSILON, clip_gradient, update_momentum
from metagrad_optax.core import validation
from metagrad_optax.core.numerics import safe_sqrt
from metagrad_optax.core.pickling import register_state
from metagrad_optax.preconditioners import kronecker

# The bases must follow the gradients more closely than the variances do.
GRAM_MEMORY = 20.0
# A direction with no gradient still receives rounding errors from the others. This fraction of
# the root mean variance keeps them from being magnified into steps.
DAMPING = 1e-4
# The number of steps between updates of the bases.
DEFAULT_REFRESH_PERIOD = 10


@register_state("soap")
class SoapState(NamedTuple):
    """The state of SOAP.

    Attributes:
        count: The number of updates so far.
        gradient_mean: The running mean of the gradients, in a tree like the parameters.
        rotated_variances: Their running mean square in the eigenbases, likewise.
        kronecker_factors: For each leaf in order, its factors. They are not in a tree like the
            parameters, where Flax and Optax would shard them as if they had the same shapes.
    """

    count: jax.Array  # type: ignore[assignment]
    gradient_mean: optax.Updates
    rotated_variances: optax.Updates
    kronecker_factors: Any


def _init(params: optax.Params, max_factor_size: int) -> SoapState:
    leaves = jax.tree.leaves(params)
    factors = tuple(kronecker.init(leaf.shape, leaf.dtype, max_factor_size) for leaf in leaves)
    return SoapState(
        count=jnp.zeros((), jnp.int32),
        gradient_mean=optax.tree.zeros_like(params),
        rotated_variances=optax.tree.zeros_like(params),
        # `optax.tree.map_params` needs the state of an empty tree to be a prefix of any other.
        kronecker_factors=factors or jnp.zeros((), jnp.int32),
    )


@jax.jit
def _update_leaf(
    gradient: jax.Array,
    mean: jax.Array,
    variances: jax.Array,
    factors: kronecker.Factors,
    count: jax.Array,
    momentum: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, kronecker.Factors]:
    """Returns the preconditioned gradient of step `count`, and the new mean, variances, factors."""
    count, gradient = count.astype(gradient.dtype), clip_gradient(gradient)
    mean, look_ahead = update_momentum(mean, gradient, momentum, count)
    squares = kronecker.to_basis(factors, gradient) ** 2
    weight = averaging.get_newest_weight(count, averaging.SQUARES_MEMORY)
    variances = averaging.update_mean(variances, squares, weight)
    floor = DAMPING**2 * jnp.sum(variances) / max(variances.size, 1)
    deviations = safe_sqrt(variances + floor) + EPSILON
    direction = kronecker.from_basis(factors, kronecker.to_basis(factors, look_ahead) / deviations)
    # The bases mix entries, which would move one that has no gradient.
    direction = jnp.where(gradient == 0, 0, direction)
    weight = averaging.get_newest_weight(count, GRAM_MEMORY)
    return direction, mean, variances, kronecker.accumulate(factors, gradient, weight)


def _refresh_bases(factors: tuple, variances: tuple) -> tuple:
    return tuple(zip(*map(jax.jit(kronecker.refresh_bases), factors, variances), strict=True))


@jax.jit
def _update(
    grads: Any, state: SoapState, params: Any, momentum: chex.Numeric, refresh_period: chex.Numeric
) -> tuple[optax.Updates, SoapState]:
    leaves, structure = jax.tree.flatten(grads)
    if not leaves:
        return grads, state
    count = optax.safe_increment(state.count)
    moments = map(jax.tree.leaves, (state.gradient_mean, state.rotated_variances))
    rows = zip(leaves, *moments, state.kronecker_factors, strict=True)
    results = (_update_leaf(*row, count, momentum) for row in rows)
    steps, means, variances, factors = zip(*results, strict=True)
    factors, variances = jax.lax.cond(
        count % refresh_period == 0, _refresh_bases, lambda *same: same, factors, variances
    )
    steps, means, variances = (jax.tree.unflatten(structure, x) for x in (steps, means, variances))
    return steps, SoapState(count, means, variances, factors)


def scale_by_soap(
    momentum: chex.Numeric, refresh_period: chex.Numeric, max_factor_size: int
) -> optax.GradientTransformation:
    """Returns the transformation from gradients to SOAP's preconditioned gradients."""
    return optax.GradientTransformation(
        functools.partial(_init, max_factor_size=max_factor_size),
        functools.partial(_update, momentum=momentum, refresh_period=refresh_period),
    )


def metagrad_soap(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any | Callable[[optax.Params], Any] = None,
    *,
    rate_scale: Any = 1.0,
    momentum: float = 0.9,
    refresh_period: int = DEFAULT_REFRESH_PERIOD,
    max_factor_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SOAP with no learning rate, no schedule and no run length to choose.

    It runs Adam in the eigenbases of each weight matrix's gradients, learns its rates as
    `tune_learning_rate` does, and keeps an average of the iterates. Evaluate and deploy
    `eval_params(state, params)`, not `params`.

    It keeps four floats for each parameter, and two square matrices for each axis that it rotates.
    Those are the axes up to 256 long, and the shorter axis of a larger matrix.

    >>> import jax, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx, target = mg.metagrad_soap(), jnp.array([[3.0, -1.0], [1.0, 2.0]])
    >>> params = jnp.zeros((2, 2))
    >>> state = tx.init(params)
    >>> for _ in range(500):
    ...     updates, state = tx.update(params - target, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> mg.eval_params(state, params).round().tolist()
    [[3.0, -1.0], [1.0, 2.0]]

    Args:
        learning_rate: An optional schedule, as for `tune_learning_rate`.
        weight_decay: Decoupled decay, a number or a schedule. It is multiplied by the learned rate.
        mask: The leaves to decay: a tree of booleans, or a function from parameters to one.
        rate_scale: A factor on the rate, as for `tune_learning_rate`.
        momentum: The decay of the gradients' running mean, which has Nesterov's look-ahead.
        refresh_period: The number of steps between updates of the bases.
        max_factor_size: The length above which an axis is never rotated; 2,048 by default.

    Returns:
        A transformation whose `update` requires `params`.

    References:
        Vyas and others, [SOAP: Improving and Stabilizing Shampoo using
        Adam](https://arxiv.org/abs/2409.11321), 2024.
    """
    validation.check_decay("momentum", momentum)
    if not isinstance(refresh_period, jax.Array):  # `inject_hyperparams` passes an array.
        refresh_period = validation.check_count(
            "refresh_period", refresh_period, DEFAULT_REFRESH_PERIOD
        )
    size = validation.check_count("max_factor_size", max_factor_size, kronecker.MAX_FACTOR_SIZE)
    direction = scale_by_soap(momentum, refresh_period, size)
    # On ill-conditioned problems, which SOAP is for, annealing raises the error by half.
    return transformation.wrap_matrix_base(
        direction, learning_rate, weight_decay, mask, rate_scale, anneal=False
    )
