"""The tuner's state, and its step on a tree of parameters.

An update uses rates that earlier steps computed. No elementwise operation then waits for a
reduction, and an accelerator can fuse the base's step, the update and the slopes into one pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.algorithms.lr_tuner import (
    averaging,
    clipping,
    normalization,
    rates,
    scalar_learner,
)
from metagrad_optax.core import trees
from metagrad_optax.core.master import Master
from metagrad_optax.core.numerics import safe_sqrt
from metagrad_optax.core.pickling import register_state
from metagrad_optax.wrappers import contract


@register_state("lr_tuner")
class TunerState(NamedTuple):
    """The state of the tuner and its base.

    Attributes:
        base_state: The state of the base optimizer, in float32 or wider.
        tuning_origin: The point from which the displacement is measured, in a tree like the
            parameters. A change that the user makes to the parameters changes the displacement too.
        origin_is_absolute: 1 once the origin has been set from `params`. Updates without `params`
            keep it at 0, and the origin relative to the parameters.
        iterate_average: The average of the parameters that updates were given, or None.
        rate_state: The rates' learners, in plain arrays with a row for each leaf.
        step_statistics: The size of the base's steps, or None if it is known to be Adam's.
        recorded_extremes: What `clipping` records for each leaf, or None for an elementwise base.
    """

    base_state: optax.OptState
    tuning_origin: optax.Params
    origin_is_absolute: jax.Array
    iterate_average: optax.Params | None
    rate_state: rates.RateState
    step_statistics: normalization.StepStatistics | None
    recorded_extremes: jax.Array | None

    def master(self) -> Master:
        return scalar_learner.get_master(self.rate_state.learners)


class TunerOptions(NamedTuple):
    """The options that differ between the optimizers.

    Attributes:
        average: Whether to keep an average of the iterates.
        normalize: Whether the base's steps may have any scale.
        detect_clipping: Whether the base mixes the entries of a matrix.
        anneal: Whether the rate decays by itself while there is no schedule.
    """

    average: bool
    normalize: bool = False
    detect_clipping: bool = False
    anneal: bool = True


def _stack_scalars(scalars: Any, dtype: np.dtype) -> jax.Array:
    return jnp.asarray([jnp.asarray(scalar, dtype) for scalar in scalars], dtype)


def _compute_rms(squared_sums: Any, leaves: list[jax.Array], dtype: np.dtype) -> jax.Array:
    sizes = np.array([max(leaf.size, 1) for leaf in leaves], dtype)
    return safe_sqrt(_stack_scalars(squared_sums, dtype) / sizes)


@functools.partial(jax.jit, static_argnames="options")
def init_tuner(params: Any, options: TunerOptions) -> TunerState:
    """Returns the state, with None for `base_state`, `tuning_origin` and `iterate_average`."""
    leaves, dtype = jax.tree.leaves(params), trees.get_state_dtype(params)
    leaf_rms = _compute_rms((jnp.sum(leaf**2) for leaf in leaves), leaves, dtype)
    return TunerState(
        base_state=None,
        tuning_origin=None,
        origin_is_absolute=jnp.zeros((), dtype),
        iterate_average=None,
        rate_state=rates.init(leaf_rms, [leaf.shape for leaf in leaves]),
        step_statistics=normalization.init(dtype) if options.normalize else None,
        recorded_extremes=jnp.zeros((len(leaves), 2, 2), dtype)
        if options.detect_clipping
        else None,
    )


@jax.jit
def mask_clipped_gradients(grads: Any, params: Any, recorded_extremes: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(grads)
    rows = zip(leaves, jax.tree.leaves(params), jnp.unstack(recorded_extremes), strict=True)
    masked = (clipping.mask_gradient(*x) if clipping.is_tracked(x[0]) else x[0] for x in rows)
    return jax.tree.unflatten(structure, masked)


class _LeafResult(NamedTuple):
    update: jax.Array
    origin: jax.Array
    slope: jax.Array
    squared_sum: jax.Array
    extremes: jax.Array | None


@jax.jit
def _update_leaf(
    grad: jax.Array,
    step: jax.Array,
    param: jax.Array | None,
    origin: jax.Array,
    index: jax.Array,
    extremes: jax.Array | None,
    factors: tuple[jax.Array, jax.Array],
) -> _LeafResult:
    dtype = origin.dtype
    leaf_rates, shrinkages = optax.tree.cast(factors, dtype)
    # XLA would fold a constant index into the kernel, and compile that again for every leaf.
    index = jax.lax.optimization_barrier(index)
    rate, shrinkage = leaf_rates[index], shrinkages[index]
    point = next_point = jnp.zeros_like(origin) if param is None else param.astype(dtype)
    # The displacement is written in three ways. XLA's CPU back end would store a shared one.
    slope = jnp.sum(grad.astype(dtype) * (point - origin))
    squared_sum = jnp.sum((origin - point) ** 2)
    shrinkage_step = jnp.where(grad == 0, 0, shrinkage * origin - shrinkage * point)
    exact = rate * step.astype(dtype) + shrinkage_step
    # A non-finite gradient must show in the update, even if the base takes only its sign.
    update = contract.round_to_dtype(exact + 0 * grad.astype(dtype), grad.dtype)
    if param is not None:
        next_point = contract.round_to_dtype(point + update, param.dtype)
    if param is None or param.dtype != dtype or grad.dtype != dtype:
        # The origin absorbs what the parameters do not show, so that steps lost in rounding count.
        origin += next_point - point - exact
    if extremes is not None and clipping.is_tracked(point):
        extremes = clipping.record_extremes(point, next_point, extremes).astype(extremes.dtype)
    return _LeafResult(update.astype(grad.dtype), origin, slope, squared_sum, extremes)


def _move_origins(origins: list, points: list, drift: jax.Array) -> list:
    """Moves each origin by the fraction `drift` towards its point, which is zero if None."""

    def move_all() -> list:
        pairs = zip(origins, points, strict=True)
        return [
            averaging.update_mean(x, jnp.zeros_like(x) if y is None else y, drift) for x, y in pairs
        ]

    # `drift` is mostly zero. A CPU then saves a pass, which an accelerator fuses with the others.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(drift == 0, lambda: origins, move_all), default=move_all
    )


def average_iterate(state: rates.RateState, average: jax.Array, param: jax.Array) -> jax.Array:
    """Returns `average` after adding the iterate that the next update will be given."""
    return averaging.update_mean(average, param, rates.get_iterate_weight(state))


@functools.partial(jax.jit, static_argnames="anneal")
def update_tuner(
    grads: Any,
    steps: Any,
    params: Any,
    state: TunerState,
    multiplier: jax.Array,
    rate_scale: Any,
    anneal: bool,
) -> tuple[optax.Updates, TunerState]:
    leaves, structure = jax.tree.flatten(grads)
    if not leaves:
        return grads, state
    steps, dtype, average = jax.tree.leaves(steps), multiplier.dtype, state.iterate_average
    if is_averaged := average is not None:
        average = jax.tree.map(
            functools.partial(average_iterate, state.rate_state), average, params
        )

    rate_state = rates.advance_schedule(state.rate_state, multiplier)
    rate_scales = jnp.broadcast_to(jnp.asarray(rate_scale, dtype), len(leaves))
    step_statistics, factor = state.step_statistics, jnp.ones((), dtype)
    if step_statistics is not None:
        is_migrated = step_statistics.nonzero_step_count < 0
        step_statistics, factor = normalization.update(step_statistics, steps)
        weight_scale = rate_state.weight_scale / jnp.where(is_migrated, factor, 1)
        rate_state = rate_state._replace(weight_scale=weight_scale)
    leaf_rates = factor * rate_scales * rates.compute_rates(rate_state, is_averaged, anneal)

    # Users often load weights after `init`, so the first update measures their scale again: its
    # origin is still zero, and its displacement is the parameters. The second sets the origin.
    is_first = (rate_state.step_count == 1) & (params is not None)
    is_absolute = (~is_first & (params is not None)).astype(dtype)
    is_reset = is_absolute != state.origin_is_absolute
    drift = jnp.where(is_reset, 1, rates.compute_origin_drift(rate_state))
    # The rate at which the slope balances the shrinkage is proportional to the shrinkage's root.
    shrinkages = jnp.minimum(rate_scales, 1) ** 2 * rates.compute_shrinkage(rate_state, is_averaged)
    # The barrier keeps XLA from compiling the scalar arithmetic into every leaf's kernel.
    applied_rates, shrinkages, drift = jax.lax.optimization_barrier(
        (
            rates.get_schedule_weight(rate_state) * leaf_rates,
            jnp.where(is_first, 0, shrinkages),
            jnp.where(is_first, 0, drift),
        )
    )
    recorded = state.recorded_extremes
    points = [None] * len(leaves) if params is None else jax.tree.leaves(params)
    results = map(
        functools.partial(_update_leaf, factors=(applied_rates, shrinkages)),
        leaves,
        steps,
        points,
        _move_origins(jax.tree.leaves(state.tuning_origin), points, drift),
        np.arange(len(leaves), dtype=np.uint32),
        [None] * len(leaves) if recorded is None else jnp.unstack(recorded),
    )
    updates, origins, slopes, squared_sums, extremes = zip(*results, strict=True)

    rms = _compute_rms(squared_sums, leaves, dtype)
    initial = rates.init(rms, [leaf.shape for leaf in leaves])
    learners, weight_scale = optax.tree.where(
        is_first,
        (initial.learners, initial.weight_scale),
        (rate_state.learners, rate_state.weight_scale),
    )
    rate_state = rates.update(
        rate_state._replace(learners=learners, weight_scale=weight_scale, last_rates=leaf_rates),
        jnp.where(is_first | is_reset, 0, _stack_scalars(slopes, dtype)),
        jnp.where(is_first, 0, rms),
        np.array([leaf.size for leaf in leaves], float),
        rate_scales,
    )
    return jax.tree.unflatten(structure, updates), TunerState(
        base_state=None,
        tuning_origin=jax.tree.unflatten(structure, origins),
        origin_is_absolute=is_absolute,
        iterate_average=average,
        rate_state=rate_state,
        step_statistics=step_statistics,
        recorded_extremes=None if recorded is None else jnp.stack(extremes),
    )
