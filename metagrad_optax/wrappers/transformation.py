"""Wraps a `Learner` as an Optax transformation.

The state records the parameters that the last update should produce. Any difference in the next
round is a change made by other code, and is added to the origin, so the change is preserved.
Rounding is not such a change: the learner's point stays exact even for bfloat16 parameters.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core import trees, validation
from metagrad_optax.core.pickling import register_state
from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.prediction_bound import PredictionBound, Slab
from metagrad_optax.domains.reduction import ProjectionDomain
from metagrad_optax.wrappers import contract
from metagrad_optax.wrappers.layouts import Layout
from metagrad_optax.wrappers.learner import Learner, RoundInputs

# The number of transformations that are cached by their settings.
CACHE_SIZE = 64


@register_state("wrapper")
class WrapperState(NamedTuple):
    """The state of a wrapped learner. The last three fields are in the learner's layout.

    Attributes:
        learner: The learner's own state.
        origin: See `RoundInputs`.
        expected_params: The parameters that the last update should produce.
        domain_centre: The initial parameters if the domain has `around_init`, and otherwise None.
    """

    learner: Any
    origin: Any
    expected_params: Any
    domain_centre: Any


def _pack_domain(domain: Any, layout: Layout, params: Any, like: Any, features: Any = None) -> Any:
    """Returns the domain of one round, for points that are packed like `like`."""
    dtype = trees.get_state_dtype(like)
    match domain:
        case Ball():
            return Ball(jnp.asarray(domain.radius, dtype))
        case Box():
            lower, upper = (layout.pack_bounds(x, params, like) for x in domain.list_bounds(params))
            return Box(lower, upper)
        case PredictionBound():
            return Slab(jnp.asarray(domain.limit, dtype), features)
        case ProjectionDomain():
            return ProjectionDomain(
                lambda point: layout.pack(domain.project(layout.unpack(point, params)), like)
            )
    return domain


def _subtract_centre(point: Any, centre: Any) -> Any:
    return point if centre is None else optax.tree.sub(point, centre)


def _build_state(learner: Learner, domain: Any, params: Any) -> WrapperState:
    point = learner.layout.pack_params(params)
    centre = point if getattr(domain, "around_init", False) else None
    state = WrapperState(learner.init(point), point, point, centre)
    # Under `shard_map`, the state must have the type that an update gives it.
    shared_inputs = learner, domain, None if learner.layout.independent_leaves else params
    state = trees.match_varying_axes(state, shared_inputs)
    return jax.tree.map(jnp.copy, state)  # Donation requires a separate buffer for each leaf.


def _measure_violation(domain: Any, point: Any) -> jax.Array:
    """Returns how far a packed `point` is outside the packed `domain`."""
    if not isinstance(domain, Box):
        return domain.measure_violation(point)
    violation = jnp.zeros((), trees.get_state_dtype(point))
    for lower, upper, leaf in zip(
        *map(jax.tree.leaves, (domain.lower, domain.upper, point)), strict=True
    ):
        violations = Box(lower, upper).to_intervals(leaf).measure_violation(leaf[..., None])
        violation = jnp.maximum(violation, jnp.max(violations, initial=0).astype(violation.dtype))
    return violation


@jax.jit
def _init(learner: Learner, domain: Any, params: Any) -> tuple[WrapperState, jax.Array]:
    """Returns the state, and how far `params` are outside the domain: NaN if not finite."""
    state = _build_state(learner, domain, params)
    point, dtype = state.origin, trees.get_state_dtype(params)
    zeros_or_nans = (jnp.sum(0 * leaf).astype(dtype) for leaf in jax.tree.leaves(point))
    violation = sum(zeros_or_nans, jnp.zeros((), dtype))
    if domain is not None and not isinstance(domain, PredictionBound):
        domain = _pack_domain(domain, learner.layout, params, point)
        violation += _measure_violation(domain, _subtract_centre(point, state.domain_centre))
    return state, violation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WrapperSettings:
    learner: Learner
    domain: Any
    weight_decay: Any


def _pack_inputs(
    settings: _WrapperSettings, grads: Any, state: WrapperState, params: Any, extra_args: dict
) -> tuple[RoundInputs, Any]:
    """Returns the learner's inputs, and the new origin."""
    layout, like = settings.learner.layout, state.origin
    point, gradient = layout.pack(params, like), layout.pack(grads, like)
    if (decay := settings.weight_decay) is not None:
        gradient = jax.tree.map(lambda g, w: g + jnp.asarray(decay, w.dtype) * w, gradient, point)
    origin = optax.tree.add(state.origin, optax.tree.sub(point, state.expected_params))
    features, next_features = (
        layout.pack(contract.check_features(name, extra_args[name], grads), like)
        if name in extra_args
        else None
        for name in ("features", "next_features")
    )
    inputs = RoundInputs(
        gradient,
        _subtract_centre(point, state.domain_centre),
        _subtract_centre(origin, state.domain_centre),
        _pack_domain(settings.domain, layout, params, like, features),
        _pack_domain(settings.domain, layout, params, like, next_features),
        contract.check_value(extra_args.get("value"), trees.get_state_dtype(like)),
        features,
        next_features,
    )
    return inputs, origin


@jax.jit
def _update(
    settings: _WrapperSettings, grads: Any, state: WrapperState, params: Any, extra_args: dict
) -> tuple[Any, WrapperState]:
    learner, layout = settings.learner, settings.learner.layout
    if params is not None:
        trees.check_same_shapes("gradients", grads, params, "parameters")
    trees.check_state(state, jax.eval_shape(_build_state, learner, settings.domain, grads))
    grad_leaves, structure = jax.tree.flatten(grads)
    if not grad_leaves:
        return grads, state
    if params is None:
        params = layout.unpack(state.expected_params, grads)

    inputs, origin = _pack_inputs(settings, grads, state, params, extra_args)
    learner_state, point = learner.update(state.learner, inputs)
    if state.domain_centre is not None:
        point = optax.tree.add(point, state.domain_centre)

    if (has_moved := learner.has_moved_origin(state.learner, learner_state, inputs)) is not None:
        origin = optax.tree.where(has_moved, point, origin)

    targets = jax.tree.leaves(layout.unpack(point, params))
    results = map(contract.compute_update, targets, jax.tree.leaves(params), grad_leaves)
    updates, new_params = zip(*results, strict=True)
    expected_params = layout.pack(new_params, state.origin)
    new_state = WrapperState(learner_state, origin, expected_params, state.domain_centre)
    # Under `shard_map`, a field that is recomputed from constants must keep its type.
    new_state = jax.tree.map(trees.match_varying_axes, new_state, state)
    return jax.tree.unflatten(structure, updates), new_state


def _check_state_size(learner: Learner, domain: Any, params: Any) -> None:
    size = trees.count_elements(jax.eval_shape(_build_state, learner, domain, params))
    if size > validation.MAX_STATE_SIZE:
        raise ValueError(
            f"The state for {trees.count_elements(params):,} parameters would have {size:,} "
            f"elements, over the limit of {validation.MAX_STATE_SIZE:,}. "
            f"{learner.size_limit_remedy}"
        )


def _build_transformation(settings: _WrapperSettings) -> optax.GradientTransformationExtraArgs:
    learner, domain = settings.learner, settings.domain

    def init(params: optax.Params) -> WrapperState:
        params = trees.filter_modules(params)
        trees.get_state_dtype(params)  # Rejects unsupported leaves before `jit` does.
        if learner.size_limit_remedy:
            _check_state_size(learner, domain, params)
        if isinstance(domain, Box):
            domain.list_bounds(params)  # Checks their order, which `jit` cannot.
        state, violation = _init(learner, domain, params)
        contract.check_initial_params(violation, params)
        return state

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, WrapperState]:
        if domain is not None or settings.weight_decay is not None:
            contract.require_params(params)
        names = [name for name in learner.extra_arg_names if extra_args.get(name) is not None]
        if isinstance(domain, PredictionBound) and not {"features", "next_features"} <= {*names}:
            raise ValueError(
                "A PredictionBound requires `update(..., features=x, next_features=x_next)`, got "
                f"the keywords {names}. `run_linear` passes both."
            )
        params = trees.select_trainable(params, updates)
        return _update(settings, updates, state, params, {name: extra_args[name] for name in names})

    return optax.GradientTransformationExtraArgs(init, update)


_get_cached_transformation = functools.lru_cache(CACHE_SIZE)(_build_transformation)


def _is_cacheable(settings: _WrapperSettings) -> bool:
    try:
        hash(settings)
    except TypeError:
        return False
    return all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(settings))


def wrap_learner(
    learner: Learner, domain: Any, weight_decay: Any = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Returns `learner` as an Optax transformation.

    Equal settings give the same object, so that code compiled for it is reused.

    Args:
        learner: The algorithm.
        domain: A public domain, a `ProjectionDomain` on pytrees, or None. A learner with a
            `LeafwiseLayout` supports only a Box or None.
        weight_decay: λ, where λ·params is added to each gradient.
    """
    validation.check_positive("weight_decay", weight_decay, or_zero=True)
    if isinstance(weight_decay, int | float) and not weight_decay:
        weight_decay = None
    settings = _WrapperSettings(learner, domain, weight_decay)
    build = _get_cached_transformation if _is_cacheable(settings) else _build_transformation
    return build(settings)
