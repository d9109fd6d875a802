"""The tuner as an Optax transformation around a base optimizer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.lr_tuner import step
from metagrad_optax.algorithms.lr_tuner.step import TunerOptions, TunerState
from metagrad_optax.core import trees, validation
from metagrad_optax.wrappers import contract


def check_number_or_schedule(name: str, value: Any) -> None:
    """Raises unless `value` is a schedule or a non-negative number."""
    if not callable(value):
        validation.check_positive(name, value, or_zero=True)


def _promote_to_float32(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, trees.get_state_dtype(leaf)), tree)


def _build_state(params: Any, base_state: optax.OptState, options: TunerOptions) -> TunerState:
    # Outside `jit`, `zeros_like` keeps the sharding of the parameters.
    return step.init_tuner(params, options)._replace(
        base_state=base_state,
        tuning_origin=optax.tree.zeros_like(params),
        iterate_average=optax.tree.zeros_like(params) if options.average else None,
    )


@functools.partial(jax.jit, static_argnames="options")  # So that it runs once for given shapes.
def _check_arguments(grads: Any, params: Any, state: Any, options: TunerOptions) -> None:
    if params is not None:
        trees.check_same_shapes("gradients", grads, params, "parameters")
    base_state = getattr(state, "base_state", None)
    expected = jax.eval_shape(lambda: _build_state(_promote_to_float32(grads), base_state, options))
    trees.check_state(state, expected)


def _broadcast_rate_scale(rate_scale: Any, params: Any) -> Any:
    """Returns one number for all leaves, or a list with a number for each."""
    rate_scale = rate_scale(params) if callable(rate_scale) else rate_scale
    if jax.tree_util.all_leaves([rate_scale]):
        return rate_scale
    try:
        return jax.tree.leaves(jax.tree.broadcast(rate_scale, params))
    except ValueError as error:
        raise ValueError(
            "`rate_scale` must be a number or a tree prefix of the parameters, got "
            f"{rate_scale!r} for {jax.tree.structure(params)}."
        ) from error


def wrap_base(
    base: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    rate_scale: Any,
    options: TunerOptions,
) -> optax.GradientTransformationExtraArgs:
    """Returns `base`, an optimizer at rate 1, with its rates set by the tuner."""
    check_number_or_schedule("learning_rate", learning_rate)
    for scale in [] if callable(rate_scale) else jax.tree.leaves(rate_scale):
        validation.check_positive("rate_scale", scale, or_zero=True)
    if not isinstance(options.average, bool):
        raise TypeError(f"`average` must be True or False, got {options.average!r}.")
    base = optax.with_extra_args_support(base)

    def init(params: optax.Params) -> TunerState:
        params = _promote_to_float32(trees.filter_modules(params))
        return trees.match_varying_axes(_build_state(params, base.init(params), options), params)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, TunerState]:
        if options.average:
            contract.require_params(params)
        params = trees.select_trainable(params, updates)
        _check_arguments(updates, params, state, options)
        base_params = _promote_to_float32(params)
        if options.detect_clipping:
            updates = step.mask_clipped_gradients(updates, base_params, state.recorded_extremes)
        base_grads = _promote_to_float32(updates)
        with jax.numpy_dtype_promotion("standard"):  # Optax's Adam fails under "strict".
            steps, base_state = base.update(base_grads, state.base_state, base_params, **extra_args)

        step_count, dtype = state.rate_state.step_count, state.origin_is_absolute.dtype
        multiplier = learning_rate(step_count) if callable(learning_rate) else learning_rate
        updates, new_state = step.update_tuner(
            updates,
            steps,
            params,
            state._replace(base_state=None),
            jnp.asarray(multiplier, dtype),
            _broadcast_rate_scale(rate_scale, updates if params is None else params),
            options.anneal,
        )
        new_state = new_state._replace(base_state=base_state)
        return updates, jax.tree.map(trees.match_varying_axes, new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)


def wrap_matrix_base(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    rate_scale: Any,
    anneal: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Returns the tuner, with an average and weight decay, around a preconditioned gradient."""
    check_number_or_schedule("weight_decay", weight_decay)
    base = optax.chain(direction, optax.add_decayed_weights(weight_decay, mask), optax.scale(-1.0))
    options = TunerOptions(average=True, detect_clipping=True, anneal=anneal)
    return wrap_base(base, learning_rate, rate_scale, options)
