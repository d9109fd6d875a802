"""The factories of the three published variants of MetaGrad.

Reference: van Erven, Koolen and van der Hoeven, "MetaGrad: Adaptation using Multiple Learning
Rates in Online Learning", JMLR 22(161), 2021.
"""

from typing import Any

import optax

from metagrad_optax.algorithms.published import grid
from metagrad_optax.algorithms.published.coordinate import CoordinateLearner
from metagrad_optax.algorithms.published.matrix import MatrixLearner
from metagrad_optax.core import validation
from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.prediction_bound import PredictionBound
from metagrad_optax.domains.simplex import Simplex
from metagrad_optax.domains.support import check_domain
from metagrad_optax.wrappers.transformation import wrap_learner

# This keeps the state within 40 elements per parameter.
DEFAULT_COORDINATE_SLOT_COUNT = 11
DEFAULT_RANK = 10


def _check_sigma(domain: Any, sigma: Any) -> None:
    if sigma is not None:
        validation.check_positive("sigma", sigma)
    elif isinstance(domain, PredictionBound):
        raise ValueError(
            "A PredictionBound has no default `sigma`: pass `sigma`, an estimate of the optimal "
            "weights' norm, or use `metagrad`, which requires neither."
        )


def metagrad_full(
    domain: Ball | Box | Simplex | PredictionBound,
    sigma: Any = None,
    *,
    weight_decay: Any = 0.0,
    num_slaves: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns MetaGrad with a full covariance matrix for each slave.

    Its regret is O(√T) on any convex losses, and O(d·log T) on exp-concave, strongly convex and
    many stochastic ones, with no setting for the loss class. Time and memory grow as d².

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> tx = mg.metagrad_full(mg.Ball(1.0))
    >>> run = mg.run_online(tx, lambda w, x: jnp.abs(w - x), 0.0, jnp.full(2000, 0.25))
    >>> round(float(run.params), 2)
    0.25

    Args:
        domain: The set that constrains the parameters. The initial ones must lie in it.
        sigma: An estimate of the distance from the initial parameters to the optimum. By
            default a Ball's radius, a Box's largest half-width, or 1 for the Simplex.
        weight_decay: λ, where λ·params is added to each gradient.
        num_slaves: The number of rates in the grid; 16 by default.

    Returns:
        A transformation whose `update` requires `params`.
    """
    check_domain("metagrad_full", domain)
    _check_sigma(domain, sigma)
    learner = MatrixLearner(sigma, None, grid.check_slot_count(num_slaves))
    return wrap_learner(learner, domain, weight_decay)


def metagrad_sketch(
    domain: Ball | PredictionBound,
    sigma: Any = None,
    rank: int | None = None,
    *,
    weight_decay: Any = 0.0,
    num_slaves: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns MetaGrad with a Frequent Directions sketch of the covariance.

    Time and memory are linear in the number of parameters d.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> tx = mg.metagrad_sketch(mg.Ball(10.0), rank=4)
    >>> loss = lambda w, x: jnp.sum((w - x) ** 2)
    >>> run = mg.run_online(tx, loss, jnp.zeros(1000), jnp.full(500, 0.1))
    >>> round(float(run.params.mean()), 2)
    0.1

    Args:
        domain: As for `metagrad_full`.
        sigma: As for `metagrad_full`.
        rank: The number of directions kept; 10 by default. If it is at least d, this equals
            `metagrad_full`.
        weight_decay: As for `metagrad_full`.
        num_slaves: As for `metagrad_full`.

    Returns:
        A transformation whose `update` requires `params`.
    """
    check_domain("metagrad_sketch", domain)
    _check_sigma(domain, sigma)
    rank = validation.check_count("rank", rank, DEFAULT_RANK)
    learner = MatrixLearner(sigma, rank, grid.check_slot_count(num_slaves))
    return wrap_learner(learner, domain, weight_decay)


def metagrad_coordinate(
    domain: Box, sigma: Any = None, *, weight_decay: Any = 0.0, num_slaves: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Returns a one-dimensional MetaGrad for each parameter, with a state sharded like them.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> tx = mg.metagrad_coordinate(mg.Box(-1.0, 1.0))
    >>> targets = jnp.tile(jnp.array([0.5, 3.0]), (500, 1))
    >>> run = mg.run_online(tx, lambda w, x: jnp.sum((w - x) ** 2), jnp.zeros(2), targets)
    >>> [round(float(w), 1) for w in run.params]
    [0.5, 1.0]

    Args:
        domain: A Box.
        sigma: An estimate of each parameter's distance to its optimum. By default the Box's
            largest half-width.
        weight_decay: As for `metagrad_full`.
        num_slaves: The number of rates in the grid of each parameter; 11 by default.

    Returns:
        A transformation whose `update` requires `params`.
    """
    check_domain("metagrad_coordinate", domain)
    _check_sigma(domain, sigma)
    slot_count = grid.check_slot_count(num_slaves, DEFAULT_COORDINATE_SLOT_COUNT)
    return wrap_learner(CoordinateLearner(sigma, slot_count), domain, weight_decay)
