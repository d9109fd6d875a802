"""Projected online gradient descent, the paper's baseline."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core.numerics import replace_zeros, safe_norm
from metagrad_optax.core.pickling import register_state
from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.simplex import Simplex
from metagrad_optax.domains.support import check_domain
from metagrad_optax.wrappers.learner import Learner, RoundInputs
from metagrad_optax.wrappers.transformation import wrap_learner


@register_state("ogd")
class OgdState(NamedTuple):
    round_count: jax.Array
    max_gradient_norm: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OgdLearner(Learner):
    def init(self, initial_point: jax.Array) -> OgdState:
        return OgdState(jnp.zeros((), jnp.int32), jnp.zeros((), initial_point.dtype))

    def update(self, state: OgdState, inputs: RoundInputs) -> tuple[OgdState, jax.Array]:
        count = jnp.asarray(optax.safe_increment(state.round_count))
        max_norm = jnp.maximum(state.max_gradient_norm, safe_norm(inputs.gradient))
        step_size = inputs.domain.get_diameter() * jax.lax.rsqrt(2 * count.astype(max_norm.dtype))
        point = inputs.point - step_size * (inputs.gradient / replace_zeros(max_norm))
        return OgdState(count, max_norm), inputs.domain.project(point)


def ogd(
    domain: Ball | Box | Simplex, *, weight_decay: Any = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Returns projected online gradient descent, with the rate diameter / (√(2t)·max‖g‖).

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> run = mg.run_online(mg.ogd(mg.Ball(1.0)), lambda w, x: w * x, 0.0, jnp.ones(10))
    >>> float(run.params)
    -1.0

    Args:
        domain: The set that constrains the parameters. The initial ones must lie in it.
        weight_decay: λ, where λ·params is added to each gradient.

    Returns:
        A transformation whose `update` requires `params`.
    """
    check_domain("ogd", domain)
    return wrap_learner(OgdLearner(), domain, weight_decay)
