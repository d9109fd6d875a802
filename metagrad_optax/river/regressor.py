"""The river regressor."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from river import base

from metagrad_optax.linear_model import losses, quantiles
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.river.keyed_model import KeyedEstimator, KeyedModel, is_finite_number


class MetaGradRegressor(KeyedEstimator, base.Regressor):
    """A linear regressor with no learning rate, and no scaling of features or targets.

    Features may appear at any time, and an absent feature is zero.

    >>> model = MetaGradRegressor()
    >>> for hour in range(200):
    ...     model.learn_one({"time": 1.7e9 + 3600 * hour}, 2.0 * hour)
    >>> round(model.predict_one({"time": 1.7e9 + 3600 * 200}))
    400

    Args:
        loss: "squared", "absolute", "quantile", "huber" or "poisson".
        quantile: The level of the quantile loss, or a list of levels. `predict_one` then returns a
            dictionary by level, whose values never cross.
        delta: The error at which the Huber loss changes from quadratic to linear.
        alpha: The penalty α/2·‖weights‖² on each row's loss. The intercept is not penalised.
        fit_intercept: Whether to learn an intercept.
        track: Whether to follow weights that drift, as for `metagrad`.
        horizon: The number of rows that are predicted before their labels arrive. By default it is
            inferred from the number of predictions between a row's own and its label.
    """

    def __init__(
        self,
        loss: str = "squared",
        quantile: float | Sequence[float] = 0.5,
        delta: float = 1.0,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        track: bool = True,
        horizon: int | None = None,
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.delta = delta
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.track = track
        self.horizon = horizon
        center_targets = self._get_objectives()[0].loss.target_type == "real"
        member_count = len(levels) if (levels := self._get_levels()) else None
        self._model = KeyedModel.make_empty(fit_intercept, center_targets, track, member_count)

    def _get_levels(self) -> tuple[float, ...] | None:
        return quantiles.get_levels(self.loss, self.quantile)

    def _get_objectives(self) -> list[Objective]:
        levels = self._get_levels() or [self.quantile if self.loss == "quantile" else 0.5]
        return [_get_objective(self.loss, level, self.delta, self.alpha) for level in levels]

    @atomic
    def learn_one(self, x: dict, y: float, w: float = 1.0) -> None:
        """Learn from one row, with the sample weight `w`."""
        if not is_finite_number(y) or (y < 0 and self.loss == "poisson"):
            raise ValueError(
                "The target `y` must be a finite number, and non-negative for the Poisson loss. "
                f"Got {y!r}. Skip that row."
            )
        self._model.learn_row(x, float(y), w, self._get_objectives(), self.horizon)

    @synchronized
    def predict_one(self, x: dict) -> Any:
        """Return the prediction. For the Poisson loss, that is the mean."""
        score = self._model.compute_scores(x, self.horizon)
        if levels := self._get_levels():
            predictions = quantiles.sort_predictions(score, levels).tolist()
            return dict(zip(levels, predictions, strict=True))
        return float(np.exp(score) if self.loss == "poisson" else score)


@functools.lru_cache
def _get_objective(loss: str, quantile: float, delta: float, alpha: float) -> Objective:
    name = losses.resolve_name(loss, losses.REGRESSION_LOSSES)
    return Objective.from_name(name, quantile, delta).add_penalty(alpha)
