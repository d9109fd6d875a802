"""The loss functions of a linear model's scores and a target.

Each is 0 for a perfect fit, and its derivative at a non-differentiable point is 0. Optax's hinge
and absolute losses have other derivatives there, so those two are defined here.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.streaming import finite
from metagrad_optax.streaming.errors import StreamError

# The Poisson loss is linear where the score exceeds log(1 + target) by more than this. No fitted
# model has so large an error, and a single large step cannot overflow.
POISSON_MAX_LOG_RATIO = 10.0


def _clip_negative(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)


def _compute_margin(score: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.where(label > 0, score, -score)


def _hinge_loss(score: jax.Array, label: jax.Array, _: Any) -> jax.Array:
    return _clip_negative(1 - _compute_margin(score, label))


def _logistic_loss(score: jax.Array, label: jax.Array, _: Any) -> jax.Array:
    return jax.nn.softplus(-_compute_margin(score, label))


def _split_scores(scores: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the true class's score, and `scores` with −∞ for the true class."""
    is_true = jnp.arange(len(scores), dtype=label.dtype) == label
    return jnp.sum(jnp.where(is_true, scores, 0)), jnp.where(is_true, -jnp.inf, scores)


def _softmax_loss(scores: jax.Array, label: jax.Array, _: Any) -> jax.Array:
    # Relative to the true class, a confident prediction's small loss is not lost to rounding.
    true_score, other_scores = _split_scores(scores, label)
    return jax.nn.softplus(jax.nn.logsumexp(other_scores) - true_score)


def _multiclass_hinge_loss(scores: jax.Array, label: jax.Array, _: Any) -> jax.Array:
    """Return Crammer and Singer's loss, with a margin of 1 over the highest other score."""
    true_score, other_scores = _split_scores(scores, label)
    return _clip_negative(1 + jnp.max(other_scores) - true_score)


def _squared_loss(score: jax.Array, target: jax.Array, _: Any) -> jax.Array:
    return optax.losses.squared_error(score, target)


def _absolute_loss(score: jax.Array, target: jax.Array, _: Any) -> jax.Array:
    return _clip_negative(score - target) + _clip_negative(target - score)


def _quantile_loss(score: jax.Array, target: jax.Array, level: Any) -> jax.Array:
    return level * _clip_negative(target - score) + (1 - level) * _clip_negative(score - target)


def _huber_loss(score: jax.Array, target: jax.Array, delta: Any) -> jax.Array:
    return optax.losses.huber_loss(score, target, delta=delta)


def _poisson_loss(score: jax.Array, target: jax.Array, _: Any) -> jax.Array:
    """Return half the Poisson deviance of the mean exp(score)."""
    threshold = jnp.log1p(target) + POISSON_MAX_LOG_RATIO
    clipped = jnp.where(score < threshold, score, threshold)
    log_ratio = clipped - jnp.log(jnp.where(target > 0, target, 1))
    # This form avoids catastrophic cancellation for a near-perfect fit of a large count.
    loss = jnp.where(target > 0, target * (jnp.expm1(log_ratio) - log_ratio), jnp.exp(clipped))
    return loss + (score - clipped) * (jnp.exp(threshold) - target)


@dataclasses.dataclass(frozen=True)
class CustomLossFunction:
    """Adapts a user's `function(prediction, target)` to the signature of `Loss.function`."""

    function: Callable[[jax.Array, jax.Array], jax.Array]

    def __call__(self, score: jax.Array, target: jax.Array, _: Any) -> jax.Array:
        return self.function(score, target)


class Loss(NamedTuple):
    """A loss function and the type of its target.

    Attributes:
        function: Takes the scores, the target, and the loss's parameter (`quantile` or `delta`).
        target_type: A real number, a non-negative count, or the index of one of two or of many
            classes. Only "multiclass" has more than one score.
    """

    function: Callable[[jax.Array, jax.Array, Any], jax.Array]
    target_type: Literal["real", "count", "binary", "multiclass"]

    @property
    def is_classification(self) -> bool:
        return self.target_type in ("binary", "multiclass")

    @property
    def is_quantile(self) -> bool:
        return self.function is _quantile_loss


LOSSES = {
    "logistic": Loss(_logistic_loss, "binary"),
    "hinge": Loss(_hinge_loss, "binary"),
    "softmax": Loss(_softmax_loss, "multiclass"),
    "multiclass_hinge": Loss(_multiclass_hinge_loss, "multiclass"),
    "squared": Loss(_squared_loss, "real"),
    "absolute": Loss(_absolute_loss, "real"),
    "quantile": Loss(_quantile_loss, "real"),
    "huber": Loss(_huber_loss, "real"),
    "poisson": Loss(_poisson_loss, "count"),
}
# The generalisation of each binary loss to more classes.
MULTICLASS_LOSSES = {"logistic": "softmax", "hinge": "multiclass_hinge"}
REGRESSION_LOSSES = [name for name, loss in LOSSES.items() if not loss.is_classification]
# scikit-learn's names.
ALIASES = {"log_loss": "logistic", "squared_error": "squared", "absolute_error": "absolute"}


def resolve_name(name: Any, choices: Iterable[str] = LOSSES) -> str:
    """Return the key in `LOSSES` for a name or alias. It must be one of `choices`."""
    resolved = ALIASES.get(name, name) if isinstance(name, str) else None
    if resolved is None or resolved not in choices:
        raise ValueError(f"Unknown loss {name!r}. `loss` must be one of {', '.join(choices)}.")
    return resolved


def check_counts(y: np.ndarray) -> None:
    if entry := finite.find_first_entry(y, y < 0):
        raise StreamError(
            f"The Poisson loss requires y >= 0, but `y` is negative in row {entry[0]}: "
            f"{y[entry]}. Repair that row, or choose another loss."
        )
