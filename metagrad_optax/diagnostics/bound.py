"""The regret bounds of the paper's three variants, evaluated on a recorded run."""

import jax
import numpy as np

from metagrad_optax.algorithms.published.matrix import MatrixState
from metagrad_optax.core import introspection
from metagrad_optax.streaming.result import Result


def _flatten_rounds(tree: object, round_count: int) -> np.ndarray:
    """Return the leaves as one float64 matrix, with a row for each round."""
    leaves = jax.tree.leaves(tree)
    return np.hstack([np.asarray(leaf, float).reshape(round_count, -1) for leaf in leaves])


def _evaluate_theorem_7(
    variance: np.ndarray,
    squared_gradient_sum: np.ndarray,
    distance: np.ndarray | np.floating,
    regret_range: np.ndarray,
    sigma: float,
    rank: int,
) -> np.ndarray:
    """Return the smaller of Theorem 7's two bounds, with rounds on the first axis."""
    rounds = np.arange(1, len(variance) + 1)[:, None]
    prior_complexity = (
        (distance / sigma) ** 2 / 2 + 2 * np.log(np.maximum(1, np.ceil(2 * np.log2(rounds)))) + 0.5
    )
    log_determinant = rank * np.log1p(
        sigma**2
        * squared_gradient_sum
        / (2 * np.where(regret_range > 0, regret_range, 1) ** 2 * rank)
    )

    def compute_bound(variance: np.ndarray, complexity: np.ndarray) -> np.ndarray:
        return (
            2.5 * np.sqrt(variance * complexity) + 5 * regret_range * complexity + 2 * regret_range
        )

    return np.minimum(
        compute_bound(variance, prior_complexity + log_determinant),
        compute_bound(variance + 2 * sigma**2 * squared_gradient_sum, prior_complexity),
    )


def regret_bound(result: Result) -> np.ndarray:
    """Return the paper's bound on the regret against the run's comparator, after each round.

    It bounds Σ(w − u)·g, and so the regret for convex losses, provided that the comparator u lies
    in every round's domain. The range B and the gradients' spectrum are those of the whole run,
    so before the last round the bound is looser than necessary.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> tx, loss = mg.metagrad_full(mg.Ball(1.0)), lambda w, x: jnp.abs(w - x)
    >>> run = mg.run_online(tx, loss, 0.0, jnp.full(1000, 0.25), comparator=0.25, record=True)
    >>> bool(run.regret[-1] < mg.regret_bound(run)[-1] < 200)
    True

    Args:
        result: A run from the start, with a `comparator` and `record=True`, of `metagrad_full`,
            `metagrad_sketch` or `metagrad_coordinate` with no weight decay.
    """
    round_count = len(result.losses)
    if result.history is None or result.comparator is None or round_count != result.rounds:
        raise ValueError("`result` must be a run with `comparator=u, record=True` and no `resume`.")
    if not introspection.find_states(result.state, "prior_width"):
        raise ValueError("Only `metagrad_full`, `_sketch` and `_coordinate` have a proved bound.")
    state = introspection.find_single_state(result.state, "prior_width")
    sigma = float(state.prior_width)
    gradients = _flatten_rounds(result.history.gradients, round_count)
    params = _flatten_rounds(result.history.params, round_count)
    differences = params - _flatten_rounds(result.comparator, 1)

    if not isinstance(state, MatrixState):  # Each coordinate has its own learner and its own bound.
        variance = np.cumsum((differences * gradients) ** 2, axis=0)
        squared_sum = np.cumsum(gradients**2, axis=0)
        regret_range = _flatten_rounds(state.controller.regret_range, 1)
        bounds = _evaluate_theorem_7(variance, squared_sum, differences[:1], regret_range, sigma, 1)
        return bounds.sum(axis=1)

    variance = np.cumsum(np.sum(differences * gradients, axis=1) ** 2)[:, None]
    squared_sum = np.cumsum(np.sum(gradients**2, axis=1))[:, None]
    rank = max(int(np.linalg.matrix_rank(gradients)), 1)
    if state.curvature.sketch_basis.ndim:
        rank = 2 * (len(state.curvature.sketch_basis) // 2)
        variance = variance + 2 * sigma**2 * _compute_sketch_error(gradients, rank // 2)
    regret_range = np.asarray(state.controller.regret_range, float)
    distance = np.linalg.norm(differences[0])
    return _evaluate_theorem_7(variance, squared_sum, distance, regret_range, sigma, rank)[:, 0]


def _compute_sketch_error(gradients: np.ndarray, sketch_rank: int) -> float:
    """Return Theorem 12's term for the tail of the gradients' spectrum."""
    spectrum = np.pad(np.linalg.svd(gradients, compute_uv=False) ** 2, (0, sketch_rank))
    tails = np.cumsum(spectrum[::-1])[::-1][:sketch_rank]
    return sketch_rank * np.min(tails / (sketch_rank - np.arange(sketch_rank)))
