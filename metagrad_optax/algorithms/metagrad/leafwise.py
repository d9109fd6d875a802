"""`metagrad(rank=0)` with no domain, which leaves the parameters in their own arrays.

Every per-parameter field is a tree like the parameters, and so is sharded as they are.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import feature_scaling, learner, restart, states, tabular
from metagrad_optax.algorithms.metagrad.diagonal import DiagonalFamilies
from metagrad_optax.algorithms.metagrad.gradient_scaling import GradientStatistics
from metagrad_optax.core import trees
from metagrad_optax.core.pickling import register_state
from metagrad_optax.wrappers.layouts import LeafwiseLayout
from metagrad_optax.wrappers.learner import Learner, RoundInputs, static_field


@register_state("metagrad.leafwise")
class LeafwiseLearnerState(NamedTuple):
    """The global state, and a tree for each column of `tabular` and each gradient statistic."""

    global_state: states.GlobalState
    table_columns: tuple
    gradient_statistics: GradientStatistics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeafwiseLearner(Learner):
    track: bool = static_field()

    layout = LeafwiseLayout(independent_leaves=False)
    extra_arg_names = ("value", "features", "next_features")

    def _fill_columns(self, value: Any) -> tuple[tuple, GradientStatistics]:
        """Returns the per-parameter fields of the state, with `value` in each."""
        columns = (value,) * tabular.get_column_count(self.track)
        return columns, GradientStatistics(value, value, value)

    def init(self, initial_point: Any) -> LeafwiseLearnerState:
        global_state = tabular.init_global_state(self.track, trees.get_state_dtype(initial_point))
        zeros = jax.tree.map(lambda leaf: 0 * leaf, initial_point)  # A product keeps the sharding.
        return LeafwiseLearnerState(global_state, *self._fill_columns(zeros))

    def update(
        self, state: LeafwiseLearnerState, inputs: RoundInputs
    ) -> tuple[LeafwiseLearnerState, Any]:
        origins = jax.tree.leaves(inputs.origin)
        step_inputs = states.StepInputs(
            jax.tree.leaves(inputs.gradient),
            inputs.value,
            None if inputs.features is None else jax.tree.leaves(inputs.features),
            list(map(jnp.subtract, jax.tree.leaves(inputs.point), origins)),
            origins,
        )
        fields, template = (state.table_columns, state.gradient_statistics), self._fill_columns(0)
        leaves = [tabular.from_columns(*x) for x in trees.split_leaves(fields, origins, template)]
        families = DiagonalFamilies(self.track)
        global_state, leaves = learner.update(families, state.global_state, leaves, step_inputs)
        offsets = [learner.compute_offset(global_state, leaf) for leaf in leaves]
        if inputs.features is not None and inputs.next_features is not None:
            thresholds = [feature_scaling.compute_thresholds(leaf.scaling) for leaf in leaves]
            next_features = jax.tree.leaves(inputs.next_features)
            offsets = list(map(feature_scaling.shrink_outliers, thresholds, next_features, offsets))
        points = list(map(jnp.add, origins, offsets))
        global_state, leaves = restart.restart_if_pending(
            families, global_state, leaves, step_inputs, points, jax.tree.leaves(inputs.point)
        )
        results = [
            ((tuple(tabular.to_columns(leaf)), leaf.gradient_statistics), point)
            for leaf, point in zip(leaves, points, strict=True)
        ]
        fields, point = trees.transpose_leaves(results, inputs.origin, (template, 0))
        return LeafwiseLearnerState(global_state, *fields), point

    def has_moved_origin(
        self, old: LeafwiseLearnerState, new: LeafwiseLearnerState, inputs: RoundInputs
    ) -> jax.Array | None:
        if inputs.features is not None:
            return None
        return restart.has_moved_origin(old.global_state, new.global_state)
