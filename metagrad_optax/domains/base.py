"""The interface of a domain, and the conditional projection that all domains share."""

import abc
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from metagrad_optax.core import control_flow
from metagrad_optax.core.numerics import get_epsilon, matmul
from metagrad_optax.preconditioners.base import CurvatureState, Projectable, Projector

# A point counts as inside a domain up to this many machine epsilons. Without a tolerance, a slave
# on the boundary would be projected in every round.
TOLERANCE_EPSILONS = 4


class Domain(abc.ABC):
    """A closed convex set. Methods that take `points` operate along the last axis."""

    around_init: bool = False

    @abc.abstractmethod
    def measure_violation(self, points: jax.Array) -> jax.Array:
        """Returns how far outside each point is, relative to the domain's size; ≤ 0 if inside."""

    @abc.abstractmethod
    def project(self, point: jax.Array) -> jax.Array:
        """Returns the Euclidean projection."""

    @abc.abstractmethod
    def compute_regret_range(
        self, point: jax.Array, gradient: jax.Array, regrets: jax.Array
    ) -> jax.Array:
        """Returns the paper's b: the largest |(u − point)·gradient| over u in the domain."""

    @abc.abstractmethod
    def compute_corrections(
        self, points: jax.Array, preconditioner: Projectable, state: CurvatureState
    ) -> jax.Array:
        """Returns what to add to each slave's point to project it, in the norm of its Σ⁻¹."""

    def is_outside(self, points: jax.Array) -> jax.Array:
        return self.measure_violation(points) > TOLERANCE_EPSILONS * get_epsilon(points)

    def project_slaves(
        self,
        origin: jax.Array,
        offsets: jax.Array,
        preconditioner: Projectable,
        state: CurvatureState,
    ) -> jax.Array:
        """Returns the projected offsets of slaves at `origin + offsets`, if any is outside."""

        def correct_offsets(
            offsets: jax.Array, domain: Domain, origin: jax.Array, state: CurvatureState
        ) -> jax.Array:
            points = origin[None] + offsets
            return offsets + domain.compute_corrections(points, preconditioner, state)

        any_outside = jnp.any(self.is_outside(origin[None] + offsets))
        return control_flow.apply_if(correct_offsets, any_outside, offsets, self, origin, state)

    def make_projector(
        self, compute_correction: Callable[[Self, jax.Array, jax.Array], jax.Array]
    ) -> Projector:
        """Returns a projector that calls `compute_correction(domain, factor, point)`.

        It does so only for the slaves that are outside.
        """

        def correct_slave(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
            factor, point = operands
            return control_flow.apply_if(
                lambda _, *arguments: compute_correction(*arguments),
                self.is_outside(point),
                jnp.zeros_like(point),
                self,
                factor,
                point,
            )

        return lambda factors, points: jax.lax.map(correct_slave, (factors, points))


class BoundedDomain(Domain):
    """A bounded domain that is the same in every round."""

    # Whether the parameters are probabilities, so that all have the scale of the domain.
    holds_probabilities: ClassVar[bool] = False

    @abc.abstractmethod
    def get_default_sigma(self) -> jax.typing.ArrayLike:
        """Returns the default estimate of the distance to the optimum."""

    @abc.abstractmethod
    def get_diameter(self) -> jax.typing.ArrayLike:
        """Returns the largest distance between two points."""

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        """Returns the component of `gradient` that is parallel to the domain's affine hull."""
        return gradient


def compute_covariance(factor: jax.Array) -> jax.Array:
    """Returns Σ = FᵀF, with its diagonal increased by the rounding error so Cholesky succeeds."""
    product = matmul(factor.T, factor)
    return product + len(product) * get_epsilon(product) * jnp.diag(jnp.diag(product))
