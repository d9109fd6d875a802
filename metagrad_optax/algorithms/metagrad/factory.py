"""The factory `metagrad`, and access to the options of the transformation that it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax

from metagrad_optax.algorithms.metagrad import tracking
from metagrad_optax.algorithms.metagrad.flat import FlatLearner, FlatLearnerState
from metagrad_optax.algorithms.metagrad.leafwise import LeafwiseLearner
from metagrad_optax.core import validation
from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.reduction import ProjectionDomain
from metagrad_optax.domains.simplex import Simplex
from metagrad_optax.domains.support import check_domain
from metagrad_optax.wrappers.transformation import WrapperState, wrap_learner


class Options(NamedTuple):
    domain: Any
    rank: int | None
    track: bool
    weight_decay: Any


class MetaGradTransformation(optax.GradientTransformationExtraArgs):
    """The transformation that `metagrad` returns, with the options that it was given."""

    options: Options


def metagrad(
    domain: Ball | Box | Simplex | Callable[[Any], Any] | None = None,
    *,
    rank: int | None = None,
    track: bool = True,
    weight_decay: Any = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Returns MetaGrad with no learning rate, radius, horizon or feature scaling to choose.

    It is intended for convex losses and small networks. The first update is zero, since the first
    gradient only initialises the scales. Gradients are sufficient, but `update` converges faster
    with these keywords, which `run_linear` passes:

    - `value`: the loss. It is ignored once it is negative or, without `features`, once it or a
      gradient is an outlier.
    - `features`: for a loss h(params·x), the x of this round, in a tree like the parameters.
      Pass it in every round or in none. It is ignored with a `domain`.
    - `next_features`: the x of the next round, so that an outlier cannot dominate a prediction.

    >>> import jax, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx, params = mg.metagrad(), jnp.zeros(2)
    >>> state = tx.init(params)
    >>> gradient = jax.jit(jax.grad(lambda w: jnp.sum((w - jnp.array([300.0, -20.0])) ** 2)))
    >>> for _ in range(300):
    ...     updates, state = tx.update(gradient(params), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> [round(float(w)) for w in params]
    [300, -20]

    Args:
        domain: An optional constraint on the parameters: a Ball, Box or Simplex, or a function
            that returns a pytree's Euclidean projection onto a convex set, such as
            `optax.projections.projection_l1_ball`.
        rank: The number of directions of curvature to keep, in addition to the diagonal. If it is
            at least the number of parameters d, the curvature is a full matrix. By default it is
            full up to d = 512, and the rank then decreases gradually to 30. With 0 only the
            diagonal is kept. That suits sparse rows and, without a domain, has no size limit and
            is sharded like the parameters.
        track: Whether to follow an optimum that changes over time. If False, the optimizer
            competes only with fixed parameters, and a step costs less.
        weight_decay: λ, where λ·params is added to each gradient.

    Returns:
        A transformation whose `update` requires `params` if there is a domain or weight decay.
    """
    check_domain("metagrad", domain)
    if not isinstance(track, bool | np.bool_):
        raise TypeError(f"`track` must be True or False, got {track!r}.")
    track = bool(track)
    rank = None if rank is None else validation.check_count("rank", rank, 0, minimum=0)
    if rank == 0 and domain is None:
        tx = wrap_learner(LeafwiseLearner(track), None, weight_decay)
    else:
        constraint = ProjectionDomain(domain) if callable(domain) else domain
        tx = wrap_learner(FlatLearner(rank, track, domain is not None), constraint, weight_decay)
    transformation = MetaGradTransformation(*tx)
    transformation.options = Options(domain, rank, track, weight_decay)
    return transformation


def get_options(tx: optax.GradientTransformation) -> Options | None:
    """Returns the options that `metagrad` was given, or None for any other transformation."""
    return tx.options if isinstance(tx, MetaGradTransformation) else None


def set_tracking(state: WrapperState, rank: int | None, track: bool) -> WrapperState:
    """Converts a state with the other `track` to that of `metagrad(rank=rank, track=track)`."""
    families = FlatLearner(rank, track, constrained=False).get_families(len(state.origin))
    global_state, leaf_state, constraint_normal = state.learner
    global_state = tracking.convert_global_state(global_state, families)
    leaf_state = tracking.convert_leaf_state(leaf_state, families)
    return state._replace(learner=FlatLearnerState(global_state, leaf_state, constraint_normal))
