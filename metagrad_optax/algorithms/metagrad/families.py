"""The interface of the families of slaves. Each family has a covariance Σ.

Up to a factor, a slave of radius D has the prior covariance D²·prior_width²·I and the rate 1/D. Its
Σ is then D² times a matrix that does not depend on D, so a whole family shares that matrix.
"""

import math
from typing import Any, NamedTuple, Protocol

import jax

from metagrad_optax.preconditioners.base import Points

# For each family, the two vectors of its line: see `mixture`. They are not stacked, since a CPU
# would spend longer on stacking them than on a round.
Lines = Points


class Family(NamedTuple):
    """The slaves' prior width, the master's prior weight on them, and their memory in rounds."""

    prior_width: float
    prior_weight: float
    memory: float = math.inf


class Observation(NamedTuple):
    """One round, for one array of parameters.

    Attributes:
        vector: The features times the square root of `curvature`.
        feature_scales: The scales after this round's update.
        max_feature_scale: The largest scale in any array.
        curvature: This round's curvature. A tracking family measures time by it, so that its steps
            shrink with the gradients instead of oscillating around the optimum.
        curvature_sum: The sum of `curvature` over all rounds so far.
    """

    vector: jax.Array
    feature_scales: jax.Array
    max_feature_scale: jax.Array
    curvature: jax.Array
    curvature_sum: jax.Array


class Families(Protocol):
    """Two stationary families, which have infinite memory, followed by any tracking families."""

    @property
    def members(self) -> tuple[Family, ...]: ...

    def init(self, initial_point: jax.Array) -> Any:
        """Returns the curvature state of one array before the first round."""

    def rescale(self, curvature: Any, lines: Lines, ratios: jax.Array) -> tuple[Any, Lines]:
        """Implements `Rescalable.rescale` for every family."""

    def forget(self, curvature: Any, mask: jax.Array) -> Any:
        """Returns the variance of each coordinate in `mask` to its prior."""

    def update(
        self, curvatures: list, observations: list[Observation]
    ) -> tuple[list, list[list[jax.Array]]]:
        """Adds vvᵀ to each Σ⁻¹. Returns each array's new state, and each family's new Σv."""
