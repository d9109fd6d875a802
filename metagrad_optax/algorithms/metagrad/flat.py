"""`metagrad()` on all parameters as one vector, optionally constrained to a domain."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import feature_scaling, learner, restart, states
from metagrad_optax.algorithms.metagrad.coupled import CoupledFamilies, get_default_rank
from metagrad_optax.algorithms.metagrad.diagonal import DiagonalFamilies
from metagrad_optax.algorithms.metagrad.families import Families
from metagrad_optax.core.pickling import register_state
from metagrad_optax.domains import reduction
from metagrad_optax.wrappers.learner import Learner, RoundInputs, static_field


@register_state("metagrad.flat")
class FlatLearnerState(NamedTuple):
    """The learner's state and, with a domain, the outward normal at the last projection."""

    global_state: states.GlobalState
    leaf_state: states.LeafState
    constraint_normal: jax.Array | None


def _build_step_inputs(inputs: RoundInputs, normal: jax.Array | None) -> states.StepInputs:
    if normal is None:
        features = None if inputs.features is None else [inputs.features]
        offsets, origins = [inputs.point - inputs.origin], [inputs.origin]
        return states.StepInputs([inputs.gradient], inputs.value, features, offsets, origins)
    # The reduction's gradient is not a multiple of the features, so they are not used.
    domain = inputs.domain
    gradient = reduction.compute_surrogate_gradient(
        domain.project_gradient(inputs.gradient), normal
    )
    # Probabilities are never all zero, so their norm does not indicate that they are trained.
    origin = jnp.zeros_like(inputs.origin) if domain.holds_probabilities else inputs.origin
    diameter, uniform_scale = domain.get_diameter(), domain.holds_probabilities
    offsets = [inputs.point - origin]
    return states.StepInputs(
        [gradient], inputs.value, None, offsets, [origin], diameter, uniform_scale
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatLearner(Learner):
    rank: int | None = static_field()
    track: bool = static_field()
    constrained: bool = static_field()

    extra_arg_names = ("value", "features", "next_features")
    size_limit_remedy = "Use `rank=0`, or for a network `metagrad_adamw`."

    def get_families(self, size: int) -> Families:
        if self.rank == 0:
            return DiagonalFamilies(self.track)
        rank = get_default_rank(size) if self.rank is None else self.rank
        return CoupledFamilies(rank, self.track)

    def init(self, initial_point: jax.Array) -> FlatLearnerState:
        families = self.get_families(len(initial_point))
        return FlatLearnerState(
            states.init_global_state(families, initial_point.dtype),
            states.init_leaf_state(families, initial_point),
            jnp.zeros_like(initial_point) if self.constrained else None,
        )

    def update(
        self, state: FlatLearnerState, inputs: RoundInputs
    ) -> tuple[FlatLearnerState, jax.Array]:
        global_state, leaf, normal = state
        families = self.get_families(len(inputs.gradient))
        step_inputs = _build_step_inputs(inputs, normal)
        global_state, (leaf,) = learner.update(families, global_state, [leaf], step_inputs)
        offset = learner.compute_offset(global_state, leaf)
        point = inputs.origin + offset
        if normal is not None:
            point, normal = reduction.project_proposal(inputs.domain.project, point)
            # A restart makes the projection the origin, so no proposal is then outside the domain.
            normal = jnp.where(restart.is_pending(global_state), 0, normal)
        elif inputs.features is not None and inputs.next_features is not None:
            limits = learner.compute_feature_limits(global_state, leaf, offset)
            shrinkage = feature_scaling.compute_shrinkage(inputs.next_features, limits)
            point = inputs.origin + shrinkage * offset
        global_state, (leaf,) = restart.restart_if_pending(
            families, global_state, [leaf], step_inputs, [point], [inputs.point]
        )
        return FlatLearnerState(global_state, leaf, normal), point

    def has_moved_origin(
        self, old: FlatLearnerState, new: FlatLearnerState, inputs: RoundInputs
    ) -> jax.Array | None:
        if inputs.features is not None and not self.constrained:
            return None
        return restart.has_moved_origin(old.global_state, new.global_state)
