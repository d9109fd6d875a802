"""The families whose Σ couples the coordinates: a full matrix, or a sketch of one."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad.families import Family, Lines, Observation
from metagrad_optax.core.control_flow import order_after
from metagrad_optax.core.pickling import register_state
from metagrad_optax.preconditioners import kalman
from metagrad_optax.preconditioners.base import CurvatureState, Rescalable
from metagrad_optax.preconditioners.rescalable_full import RescalableFullPreconditioner
from metagrad_optax.preconditioners.sketch_diagonal import SketchDiagonalPreconditioner

# Converges quickly on noise-free, ill-conditioned data.
WIDE_PRIOR = Family(2.5, 0.3)
# Is stable under noise.
NARROW_PRIOR = Family(1 / 3, 1.0)
# Takes NARROW_PRIOR's steps, enlarged as if it had seen only the last `memory` rounds.
SHORT_MEMORY = Family(NARROW_PRIOR.prior_width, 0.1, memory=20)
# A Kalman filter that assumes a new optimum in every round, as a smooth series requires.
KALMAN = Family(64.0, 0.003, memory=1)
# KALMAN's Σ decays to its prior in about this many rounds, in directions that it does not observe.
KALMAN_DECAY_ROUNDS = 1000

# Σ is a full matrix up to MAX_FULL_SIZE parameters. Beyond that, its default rank decreases as the
# power RANK_DECAY of the number of parameters, down to MIN_RANK.
MAX_FULL_SIZE, RANK_DECAY, MIN_RANK = 512, 4, 30


@register_state("metagrad.coupled")
class CoupledState(NamedTuple):
    """The stationary families' Σ, and KALMAN's, which is a scalar zero unless Σ is full."""

    stationary: CurvatureState
    kalman_covariance: jax.Array


def get_default_rank(size: int) -> int:
    """Returns the rank of Σ for `size` parameters."""
    return max(MIN_RANK, int(MAX_FULL_SIZE * (MAX_FULL_SIZE / size) ** RANK_DECAY))


@dataclasses.dataclass(frozen=True)
class CoupledFamilies:
    """`Families` on one flat vector. Σ is a full matrix if `rank` is at least its size."""

    rank: int
    track: bool

    @property
    def members(self) -> tuple[Family, ...]:
        stationary = WIDE_PRIOR, NARROW_PRIOR
        return (*stationary, KALMAN, SHORT_MEMORY) if self.track else stationary

    def _get_preconditioner(self, size: int) -> Rescalable:
        if self.rank >= size:
            return RescalableFullPreconditioner()
        return SketchDiagonalPreconditioner(self.rank)

    def init(self, initial_point: jax.Array) -> CoupledState:
        size, dtype = len(initial_point), initial_point.dtype
        has_covariance = self.track and self.rank >= size
        covariance = kalman.init_covariance(size, dtype) if has_covariance else jnp.zeros((), dtype)
        return CoupledState(self._get_preconditioner(size).init(2, size, dtype), covariance)

    def rescale(
        self, curvature: CoupledState, lines: Lines, ratios: jax.Array
    ) -> tuple[CoupledState, Lines]:
        """Rescales KALMAN's line with WIDE_PRIOR's Σ, and SHORT_MEMORY's with NARROW_PRIOR's."""
        preconditioner = self._get_preconditioner(len(ratios))
        stationary, lines = preconditioner.rescale(curvature.stationary, lines, ratios)
        covariance = curvature.kalman_covariance
        if covariance.ndim:
            ratios = order_after(lines[0][0], ratios)
            covariance = kalman.rescale_covariance(covariance, ratios)
        return CoupledState(stationary, covariance), lines

    def forget(self, curvature: CoupledState, mask: jax.Array) -> CoupledState:
        preconditioner = self._get_preconditioner(len(mask))
        return curvature._replace(stationary=preconditioner.forget(curvature.stationary, mask))

    def update(
        self, curvatures: list, observations: list[Observation]
    ) -> tuple[list, list[list[jax.Array]]]:
        ((stationary, covariance),), (observation,) = curvatures, observations
        vector = observation.vector
        widths = jnp.asarray([WIDE_PRIOR.prior_width, NARROW_PRIOR.prior_width], vector.dtype)
        gains, preconditioner = widths / math.sqrt(2), self._get_preconditioner(len(vector))
        stationary, directions = preconditioner.update(stationary, vector, gains)
        directions = [2 * gain * x for gain, x in zip(gains, directions, strict=True)]
        if self.track:
            if covariance.ndim:
                observation = order_after(stationary.factors[-1], observation)
            covariance, kalman_direction = _update_kalman(covariance, observation)
            narrow, boost = directions[1], observation.curvature_sum / SHORT_MEMORY.memory
            boosted = narrow * ((1 + boost) / (1 + boost * jnp.sum(vector * narrow)))
            directions += [kalman_direction, boosted]
        return [CoupledState(stationary, covariance)], [directions]


def _update_kalman(covariance: jax.Array, observation: Observation) -> tuple[jax.Array, jax.Array]:
    """Returns KALMAN's new covariance and Σv. Without a full matrix, Σ stays at its prior."""
    vector, width = observation.vector, KALMAN.prior_width
    if not covariance.ndim:
        return covariance, vector / (width**-2 + jnp.sum(vector**2))
    decay_rate = jnp.minimum(observation.curvature / KALMAN_DECAY_ROUNDS, 1)
    covariance, direction = kalman.update_covariance(covariance, width * vector, decay_rate)
    return covariance, width * direction
