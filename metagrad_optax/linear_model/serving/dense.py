"""Serves weights for dense rows, as pure functions that `streaming.loop` calls in each round.

The candidates depend on the optimizer:

| Optimizer | Candidates |
| --- | --- |
| Any | Its parameters |
| `metagrad` | Also the running mean of the steady learner, which is one that does not track |
| With `track` | Also that learner's parameters |
| And no domain | Also those plus `correction`, and a linear trend or, for classes, zero weights |
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import change_detection, factory, feature_scaling
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state
from metagrad_optax.linear_model import extrapolation
from metagrad_optax.linear_model.objective import Example, Objective
from metagrad_optax.linear_model.serving import correction, mixture, schedule
from metagrad_optax.linear_model.serving.schedule import ServingOptions
from metagrad_optax.streaming import loop
from metagrad_optax.streaming.result import Carry


@register_state("serving.dense")
class ServingState(NamedTuple):
    """The state beside the optimizer's. A field is None if no candidate uses it.

    Attributes:
        weights: The weights to serve now.
        block_weights: The value of `weights` at the start of the current block.
        frozen_candidates: The candidates that are scored on the current rows.
        mixture: The candidates' loss statistics and their combination.
        steady_params: The parameters of the steady learner, if that is not the optimizer itself.
        steady_state: That learner's state.
        steady_mean: The running mean of the steady parameters.
        recent_mean: The mean of the optimizer's parameters over about one block.
        baseline: Zero weights, plus any external change.
        correction: The correction to the steady parameters.
        constant_features: For a quantile, the value of each column that has never changed, and 0
            for the others. The calibration's offset is added through the last such column.
        block_limits: The `FeatureLimits` at the start of the block, if features are clipped.
    """

    weights: Any
    block_weights: Any
    frozen_candidates: tuple
    mixture: mixture.CandidateMixture
    steady_params: Any = None
    steady_state: Any = None
    steady_mean: Any = None
    recent_mean: Any = None
    baseline: Any = None
    correction: Any = None
    constant_features: Any = None
    block_limits: Any = None

    def get_shifted_fields(self) -> list[Any]:
        """Return the arrays that a change to `weights` must also be added to."""
        fields = self.steady_params, self.steady_mean, self.recent_mean, self.baseline
        return [field for field in fields if field is not None]


def _list_candidates(state: ServingState, params: jax.Array, is_classification: bool) -> tuple:
    candidates = [params, state.steady_mean, state.steady_params]
    if state.correction is not None:
        corrected = state.steady_params + state.correction.weights
        # A run of one label makes scores too large, so they are shrunk and never extrapolated.
        last = state.baseline if is_classification else params + (params - state.recent_mean)
        candidates += [corrected, last]
    return tuple(candidate for candidate in candidates if candidate is not None)


def can_calibrate(tx: optax.GradientTransformation, objective: Objective) -> bool:
    """Return whether `objective` has a quantile, and `tx` permits an offset to calibrate it."""
    options = factory.get_options(tx)
    return objective.loss.is_quantile and options is not None and options.domain is None


def _make_steady_optimizer(options: factory.Options) -> optax.GradientTransformation:
    return factory.metagrad(**options._replace(track=False)._asdict())


def init(
    tx: optax.GradientTransformation, params: jax.Array, state: Any, horizon: int, calibrates: bool
) -> ServingState:
    """Return the state that serves `params`, for an optimizer that has reached `state`."""
    options = factory.get_options(tx)
    fields: dict[str, Any] = {}
    if options:
        fields["steady_mean"] = params
    if options and options.domain is None:
        fields["block_limits"] = extrapolation.compute_limits(state, params)
    if options and options.track:
        if options.rank == 0 and options.domain is None:  # This state has no conversion.
            steady_state = _make_steady_optimizer(options).init(params)
        else:
            steady_state = factory.set_tracking(state, options.rank, False)
        fields |= {"steady_params": params, "steady_state": steady_state}
    if options and options.track and options.domain is None:
        fields |= {"recent_mean": params, "correction": correction.init(params)}
        fields["baseline"] = jnp.zeros_like(params)
    if calibrates:
        fields["constant_features"] = jnp.zeros_like(params)
    serving: Any = ServingState(params, params, (), None, **fields)  # type: ignore[arg-type]
    candidates = _list_candidates(serving, params, is_classification=False)
    mixture_state = mixture.init(horizon, len(candidates), calibrates, params.dtype)
    return serving._replace(frozen_candidates=candidates, mixture=mixture_state)


def configure_carry(
    tx: optax.GradientTransformation, carry: Carry, options: ServingOptions | None
) -> Carry:
    """Return `carry`, ready to serve with `options`. A new horizon keeps the statistics so far."""
    serving = carry.serving
    if options is None:
        return carry._replace(serving=None)
    if serving is None or options.calibrates != (serving.constant_features is not None):
        serving = init(tx, carry.params, carry.state, options.horizon, options.calibrates)
    position = schedule.set_horizon(serving.mixture.schedule, options.horizon)
    mixture_state = serving.mixture._replace(schedule=position)
    return carry._replace(serving=serving._replace(mixture=mixture_state))


def _update_correction(
    config: loop.LoopConfig, state: ServingState, row: Example, weight_decay: Any
) -> correction.CorrectionState:
    assert config.features_fn is not None
    weights = state.steady_params + state.correction.weights
    limits = extrapolation.compute_limits(state.steady_state, weights)
    weights = extrapolation.shrink_weights(weights, row, limits)
    weight_decay = jnp.asarray(weight_decay, weights.dtype)
    loss, gradient = jax.value_and_grad(config.loss_fn)(weights, row)
    return correction.update(
        state.correction,
        state.mixture.schedule,
        loss + jnp.sum(weight_decay * weights * weights) / 2,
        gradient + weight_decay * weights,
        jnp.maximum(jnp.abs(config.features_fn(weights, row)), jnp.sqrt(weight_decay)),
    )


def _has_discarded_history(old: Any, new: Any) -> jax.Array:
    """Return whether `metagrad`, between these states, found its errors or scales obsolete."""
    has_fallen = change_detection.confirms_fall(new.learner.global_state.detector)
    old_scales, scales = (
        extrapolation.get_leaf_state(x).scaling.feature_scales for x in (old, new)
    )
    has_jumped = (scales > feature_scaling.RESET_RATIO * old_scales) & (old_scales > 0)
    return has_fallen | jnp.any(has_jumped)


def _reset_statistics(state: ServingState, is_due: jax.Array) -> ServingState:
    """If `is_due`, discard the means and the losses of the candidates over the rows so far."""

    def select_cleared(state: Any, **fields: Any) -> Any:
        old_fields = {name: getattr(state, name) for name in fields}
        return state._replace(**optax.tree.where(is_due, fields, old_fields))

    mixture_state = select_cleared(
        state.mixture,
        schedule=schedule.clear_memory(state.mixture.schedule),
        loss_scale=jnp.zeros_like(state.mixture.loss_scale),
    )
    state = select_cleared(state, correction=optax.tree.zeros_like(state.correction))
    return state._replace(mixture=mixture_state)


def _update_candidates(
    config: loop.LoopConfig, carry: Carry, step: loop.Step, row: Example, next_row: Any
) -> ServingState:
    """Return `carry.serving` with the fields that `_list_candidates` reads updated."""
    options, state = factory.get_options(config.tx), carry.serving
    if options is None:
        return state
    if state.correction is not None:
        state = state._replace(
            correction=_update_correction(config, state, row, options.weight_decay)
        )
    steady, previous = step, carry.state
    if options.track:
        steady_config = dataclasses.replace(config, tx=_make_steady_optimizer(options))
        previous = state.steady_state
        steady = loop.run_step(steady_config, state.steady_params, previous, row, next_row)
        state = state._replace(steady_params=steady.params, steady_state=steady.state)
    is_obsolete = _has_discarded_history(previous, steady.state)
    state = _reset_statistics(state, is_obsolete)

    def update_mean(mean: jax.Array, params: jax.Array, step_size: jax.Array) -> jax.Array:
        return jnp.where(is_obsolete, params, mean + step_size * (params - mean))

    position = state.mixture.schedule
    if state.recent_mean is not None:
        step_size = position.get_block_step_size(1, extra_rows=1)
        state = state._replace(recent_mean=update_mean(state.recent_mean, step.params, step_size))
    step_size = position.get_step_size(1 / schedule.MEMORY_FRACTION)
    return state._replace(steady_mean=update_mean(state.steady_mean, steady.params, step_size))


def _update_constant_features(state: ServingState, row: Example) -> jax.Array:
    """Return the new `constant_features`. Rows with a zero sample weight are ignored."""
    features, _, sample_weight = row
    is_first = state.mixture.residual_cdf[-1] == 0
    constants = jnp.where(is_first | (features == state.constant_features), features, 0)
    return jnp.where(sample_weight > 0, constants, state.constant_features)


def _compute_offset_direction(constant_features: jax.Array) -> jax.Array:
    """Return weights that add 1 to every score, or zeros if no column is constant."""
    indices = jnp.arange(len(constant_features), dtype=jnp.int32)
    last_index = jnp.max(jnp.where(constant_features != 0, indices, -1))
    return jnp.where(indices == last_index, 1 / replace_zeros(constant_features), 0)


@dataclasses.dataclass(frozen=True)
class DenseServer:
    """Implements `loop.Server` for a linear model with this objective. See `ServingOptions`."""

    objective: Objective
    logs_served_loss: Any = True

    def start_round(
        self, carry: Carry, played_params: jax.Array, row: Example
    ) -> tuple[Carry, jax.Array]:
        state = carry.serving
        mixture_state, starts_block, freezes = mixture.start_row(state.mixture)
        candidates = _list_candidates(state, carry.params, self.objective.loss.is_classification)
        state = state._replace(
            block_weights=jnp.where(starts_block, state.weights, state.block_weights),
            frozen_candidates=optax.tree.where(freezes, candidates, state.frozen_candidates),
            mixture=mixture_state,
        )
        served = state.block_weights
        if state.block_limits is not None:
            limits = extrapolation.compute_limits(carry.state, state.weights)
            limits = optax.tree.where(starts_block, limits, state.block_limits)
            state = state._replace(block_limits=limits)
            served = extrapolation.shrink_weights(served, row, limits)
        logged_params = jnp.where(self.logs_served_loss, served, played_params)
        return carry._replace(serving=state), logged_params

    def finish_round(
        self, config: loop.LoopConfig, carry: Carry, step: loop.Step, row: Example, next_row: Any
    ) -> ServingState:
        state = carry.serving
        if state.constant_features is not None:
            state = state._replace(constant_features=_update_constant_features(state, row))
        scores = jnp.stack([self.objective.compute_scores(x, row) for x in state.frozen_candidates])
        state = state._replace(
            mixture=mixture.update(state.mixture, self.objective, scores, *row[1:])
        )
        state = _update_candidates(config, carry._replace(serving=state), step, row, next_row)
        combination = state.mixture.current
        candidates = _list_candidates(state, step.params, self.objective.loss.is_classification)
        weights = combination.mix(candidates)
        if state.constant_features is not None:
            direction = _compute_offset_direction(state.constant_features)
            weights += combination.offset * direction
            offset = jnp.where(jnp.any(direction != 0), combination.offset, 0)
            current = combination._replace(offset=offset)
            state = state._replace(mixture=state.mixture._replace(current=current))
        return state._replace(weights=weights)
