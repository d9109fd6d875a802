"""The paper's MetaGrad with a full or a sketched covariance."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.published import controller
from metagrad_optax.algorithms.published.controller import ControllerState
from metagrad_optax.core import master, slave
from metagrad_optax.core.numerics import matvec
from metagrad_optax.core.pickling import register_state
from metagrad_optax.preconditioners.base import CurvatureState, Projectable
from metagrad_optax.preconditioners.full import FullPreconditioner, reset_members
from metagrad_optax.preconditioners.sketch import SketchPreconditioner
from metagrad_optax.wrappers.learner import Learner, RoundInputs, static_field


@register_state("published.matrix")
class MatrixState(NamedTuple):
    """The master, each slave's offset w^η − w₁ and covariance Σ^η/σ², and the last σ."""

    controller: ControllerState
    slave_offsets: jax.Array
    curvature: CurvatureState
    prior_width: jax.Array

    def master(self) -> master.Master:
        rates = controller.get_rates(self.controller)
        return master.Master(rates, controller.get_tilted_weights(self.controller))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MatrixLearner(Learner):
    sigma: Any
    rank: int | None = static_field()
    slot_count: int = static_field()

    extra_arg_names = ("features", "next_features")
    size_limit_remedy = (
        "Use `metagrad_sketch` with a small `rank` (for a Ball or a PredictionBound), "
        "`metagrad_coordinate` (for a Box), or `metagrad`."
    )

    def _get_preconditioner(self, size: int) -> Projectable:
        if self.rank and self.rank < size:
            return SketchPreconditioner(self.rank)
        return FullPreconditioner()

    def init(self, initial_point: jax.Array) -> MatrixState:
        size, dtype = len(initial_point), initial_point.dtype
        zero, offsets = jnp.zeros((), dtype), jnp.zeros((self.slot_count, size), dtype)
        curvature = self._get_preconditioner(size).init(self.slot_count, size, dtype)
        return MatrixState(controller.init(zero, self.slot_count), offsets, curvature, zero)

    def update(self, state: MatrixState, inputs: RoundInputs) -> tuple[MatrixState, jax.Array]:
        """Runs one round. The step numbers are those of `docs/algorithms.md`."""
        gradient, origin, next_domain = inputs.gradient, inputs.origin, inputs.next_domain
        preconditioner = self._get_preconditioner(len(gradient))
        sigma = inputs.domain.get_default_sigma() if self.sigma is None else self.sigma
        sigma = jnp.asarray(sigma, gradient.dtype)

        # Steps 4, 5 and 7: range, master and counters. Then step 1 of the next round: the grid.
        offsets = state.slave_offsets
        regrets = jnp.sum((inputs.point - origin) * gradient) - matvec(offsets, gradient)
        round_range = inputs.domain.compute_regret_range(inputs.point, gradient, regrets)
        controller_state, rates = controller.update(state.controller, regrets, round_range)

        # Step 6: the slaves.
        curvature, directions = preconditioner.update(state.curvature, gradient, rates * sigma)
        offsets = slave.update_point(offsets, sigma * directions, (rates * regrets)[:, None])
        curvature = reset_members(curvature, keep=rates > 0)
        offsets = jnp.where(rates[:, None] > 0, offsets, 0)

        # Steps 2 and 3 of the next round: project and mix.
        offsets = next_domain.project_slaves(origin, offsets, preconditioner, curvature)
        offset = master.mix_points(controller.get_tilted_weights(controller_state), offsets.T)
        point = next_domain.project(origin + offset)
        return MatrixState(controller_state, offsets, curvature, sigma), point
