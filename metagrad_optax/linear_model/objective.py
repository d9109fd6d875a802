"""The function that a linear model minimises, for `run_linear` and every adapter.

Weights have the shape (features,), or (classes, features) for a multiclass loss.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import validation
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.linear_model.losses import LOSSES, Loss
from metagrad_optax.streaming import compilation

# One row's features, target and sample weight.
Example = tuple[jax.Array, jax.Array, jax.Array]

# The score of an output that is allocated but has no class yet. It is finite to avoid NaNs.
UNUSED_CLASS_SCORE = -1e30
# `evaluate_scores` takes this many scores per call, so that one compilation serves any row count.
EVALUATION_BLOCK_SIZE = 2**12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss and a penalty. The scalar fields can be traced, so all values share one compilation.

    Attributes:
        loss: An entry of `LOSSES`, or a custom loss.
        loss_parameter: `quantile` or `delta`, for a loss that has one.
        alpha: The penalty is α/2·‖weights‖², excluding the intercept.
        class_count: The number of scores that belong to a class, or None for all.
    """

    loss: Loss = dataclasses.field(metadata={"static": True})
    loss_parameter: Any = 0.0
    alpha: Any = 0.0
    class_count: Any = None

    @classmethod
    def from_name(cls, name: str, quantile: float = 0.5, delta: float = 1.0) -> "Objective":
        """Return the objective for a key of `LOSSES`, after validating that loss's parameter."""
        if name == "huber":
            validation.check_positive("delta", delta)
        if name == "quantile" and not 0 < quantile < 1:
            raise ValueError(f"`quantile` must lie strictly between 0 and 1, got {quantile}.")
        return cls(LOSSES[name], float({"quantile": quantile, "huber": delta}.get(name, 0)))

    def add_penalty(self, alpha: float) -> "Objective":
        validation.check_positive("alpha", alpha, or_zero=True)
        return Objective(self.loss, self.loss_parameter, float(alpha), self.class_count)

    def get_scalars(self) -> tuple[float, float, float]:
        """Return the scalar fields, such that `Objective(loss, *scalars)` is equivalent."""
        class_count = np.inf if self.class_count is None else self.class_count
        return self.loss_parameter, self.alpha, class_count

    def compute_loss(self, scores: jax.Array, target: jax.Array) -> jax.Array:
        """Return one row's loss, with no sample weight and no penalty."""
        if self.class_count is not None and scores.ndim:
            indices = jnp.arange(len(scores), dtype=scores.dtype)
            scores = jnp.where(indices < self.class_count, scores, UNUSED_CLASS_SCORE)
        return self.loss.function(scores, target, self.loss_parameter)

    def compute_features(self, weights: jax.Array, row: Example, decay: Any = None) -> jax.Array:
        """Return the row's features in the shape of `weights`, with 0 for unused classes.

        A penalty adds the curvature of a feature of size √decay, so that is each feature's minimum.
        """
        features, _, sample_weight = row
        if decay is not None:
            minimum = jnp.sqrt(decay / replace_zeros(sample_weight))
            features = jnp.maximum(jnp.abs(features), minimum)
        features = jnp.broadcast_to(features, weights.shape)
        if self.class_count is None or weights.ndim == 1:
            return features
        indices = jnp.arange(len(weights), dtype=weights.dtype)[:, None]
        return jnp.where(indices < self.class_count, features, 0)

    def compute_scores(self, weights: jax.Array, row: Example) -> jax.Array:
        return jnp.sum(weights * jnp.broadcast_to(row[0], weights.shape), axis=-1)

    def evaluate_row(self, weights: jax.Array, row: Example) -> tuple[jax.Array, jax.Array]:
        """Return the row's weighted loss, with no penalty, and its scores."""
        _, target, sample_weight = row
        scores = self.compute_scores(weights, row)
        return sample_weight * self.compute_loss(scores, target), scores

    def __call__(self, weights: jax.Array, row: Example, decay: Any = None) -> jax.Array:
        """Return the row's weighted loss, plus Σ ½·decay·weight² if `decay` is given."""
        value = self.evaluate_row(weights, row)[0]
        if decay is None:
            return value
        return value + jnp.sum(jnp.broadcast_to(decay, weights.shape) * weights * weights) / 2

    def evaluate_scores(self, scores: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's loss and its derivative with respect to the scores, in float64."""
        block_size = max(EVALUATION_BLOCK_SIZE // math.prod(scores.shape[1:]), 1)
        losses, derivatives = np.empty(len(scores)), np.empty(scores.shape)
        block, targets = np.zeros((block_size, *scores.shape[1:])), np.zeros(block_size)
        program, scalars = _compile_evaluation(self.loss), np.array(self.get_scalars())
        for start in range(0, len(scores), block_size):
            rows, count = slice(start, start + block_size), min(block_size, len(scores) - start)
            block[:count], targets[:count] = scores[rows], y[rows]
            outputs = program(scalars, block, targets)
            losses[rows], derivatives[rows] = (np.asarray(output)[:count] for output in outputs)
        return losses, derivatives


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_evaluation(loss: Loss) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def evaluate_block(scalars: jax.Array, scores: jax.Array, targets: jax.Array) -> Any:
        return jax.vmap(jax.value_and_grad(Objective(loss, *scalars).compute_loss))(scores, targets)

    return compilation.jit_on_cpu(evaluate_block, float64=True)
