"""The scikit-learn regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score

from metagrad_optax.linear_model import group, losses, quantiles
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.sklearn import passes, validation
from metagrad_optax.sklearn.linear_estimator import LinearEstimator
from metagrad_optax.streaming import conversion


class MetaGradRegressor(RegressorMixin, LinearEstimator):
    """A linear regressor that needs no learning rate, and no scaling of features or targets.

    >>> import numpy as np
    >>> seconds = 1.7e9 + np.arange(1000.0)[:, None]
    >>> model = MetaGradRegressor().fit(seconds, 0.5 * (seconds[:, 0] - 1.7e9))
    >>> model.predict([[1.7e9 + 2000]]).round()
    array([1000.])

    A two-dimensional `y` gives an independent model for each column.

    Args:
        loss: "squared" or "squared_error" for (p − y)², "absolute", "quantile", "huber", or
            "poisson" for half the deviance of the mean exp(p).
        quantile: The level of the quantile loss, or a list of levels. `predict` then returns a
            column for each level, and the columns never cross.
        delta: The error at which the Huber loss changes from ½(p − y)² to linear.
        alpha: The penalty α/2·‖coef‖² on the mean loss. With the squared loss and n rows, it is
            `Ridge(alpha=α·n/2)` and `SGDRegressor(alpha=α/2)`. It is `PoissonRegressor`'s `alpha`.
        fit_intercept: As for `MetaGradClassifier`, like all the options that follow.

    Attributes:
        coef_: A weight for each feature. For several targets or levels, it has a row for each.
        intercept_: A scalar, or one for each row of `coef_`.
        progressive_loss_: The mean loss so far on rows that were predicted before being learned:
            in blocks of `horizon` rows, or one row ahead if `horizon` is None.
        n_iter_: The passes made by the last call.
    """

    def __init__(
        self,
        loss: str = "squared",
        *,
        quantile: float | Sequence[float] = 0.5,
        delta: float = 1.0,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        shuffle: bool = True,
        warm_start: bool = False,
        track: bool = True,
        horizon: int | None = None,
        rank: int | None = None,
        random_state: Any = 0,
        progress: bool | str = "auto",
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.delta = delta
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.warm_start = warm_start
        self.track = track
        self.horizon = horizon
        self.rank = rank
        self.random_state = random_state
        self.progress = progress

    @atomic
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from each row once, in order.

        At a stated `horizon`, any split into calls gives the same model.
        """
        return self._partial_fit(X, y, sample_weight)

    @synchronized
    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each row. For the Poisson loss, that is the mean."""
        scores = self._compute_scores(X)
        if (levels := self._get_levels()) and len(levels) == group.count_members(self._model):
            return quantiles.sort_predictions(scores, levels)
        return np.exp(scores) if self.loss == "poisson" else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², or for a list of quantile levels the mean of their `d2_pinball_score`."""
        if not (levels := self._get_levels()):
            return super().score(X, y, sample_weight)
        scores = (
            d2_pinball_score(y, predictions, sample_weight=sample_weight, alpha=level)
            for level, predictions in zip(levels, self.predict(X).T, strict=True)
        )
        return sum(scores) / len(levels)

    def _get_levels(self) -> tuple[float, ...] | None:
        return quantiles.get_levels(self.loss, self.quantile)

    def _make_objective(self, level: Any = None) -> Objective:
        """Return the objective for `level`, by default the first of `quantile`."""
        name = losses.resolve_name(self.loss, losses.REGRESSION_LOSSES)
        if level is None:
            level = (quantiles.convert_levels(self.quantile) or [self.quantile])[0]
        return validation.make_regression_objective(name, level, self.delta).add_penalty(self.alpha)

    def _split_outputs(self, data: passes.TrainingData) -> list[passes.TrainingData] | None:
        levels = self._get_levels()
        if levels and data.y.ndim == 1:
            return [data._replace(objective=self._make_objective(level)) for level in levels]
        if levels:
            raise ValueError(
                f"A list of `quantile` levels requires one target, got `y` of shape "
                f"{data.y.shape}. Fit one model for each column of `y`."
            )
        return None if data.y.ndim == 1 else [data._replace(y=column) for column in data.y.T]

    def _encode_targets(self, y: np.ndarray, reset: bool, classes: Any) -> np.ndarray:
        y = conversion.to_dense(y).astype(float)
        y = y[:, 0] if y.shape[1:] == (1,) else y
        if self.loss == "poisson":
            losses.check_counts(y)
        return y

    def _format_weights(self, coefficients: np.ndarray, intercept: Any) -> dict[str, Any]:
        return {
            "coef_": coefficients.T,
            "intercept_": intercept if np.ndim(intercept) else float(intercept),
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        tags.target_tags.multi_output = True
        return tags
