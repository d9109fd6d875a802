"""The forecast combiner."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from metagrad_optax.diagnostics import plots
from metagrad_optax.linear_model import losses
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.serialization import records
from metagrad_optax.serialization.states import upgrade_state
from metagrad_optax.sklearn import validation
from metagrad_optax.sklearn.base import AtomicEstimator
from metagrad_optax.streaming import devices, finite, fixed_share_runner

_ARRAY_OPTIONS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class ForecastCombiner(RegressorMixin, AtomicEstimator):
    """A weighted mean of several forecasts, whose weights track the currently best forecaster.

    The rows of `X` are rounds in time order, and its columns are forecasters. A NaN marks a
    sleeping forecaster: it has no weight in that round, and its stored weight does not change.
    A forecaster is also excluded from a round in which it is far from one whose errors have been
    much smaller. There is no hyperparameter to tune.

    >>> import numpy as np
    >>> y = np.sin(np.arange(400.0))
    >>> late = np.arange(400) >= 200
    >>> forecasts = np.column_stack([y + late, y + ~late])  # The second is right from round 200.
    >>> ForecastCombiner().fit(forecasts, y).weights_.round(1)
    array([0., 1.])

    Args:
        loss: "squared", "absolute" or "quantile".
        quantile: The level of the quantile loss.
        keep_history: Whether `predictions_` and `weights_history_` cover all calls since `fit`,
            and so grow without limit. By default they cover the last call.

    Attributes:
        weights_: Each forecaster's weight in the next round, if all are awake and their errors are
            like their recent ones. They sum to 1.
        progressive_loss_: The mean loss of all predictions, each made before its target was seen.
        predictions_: Those predictions.
        weights_history_: The weights of each prediction, with 0 for sleeping forecasters.
    """

    _RECORDED_ATTRIBUTES = ("_state", "_loss_sum", "_round_count")

    def __init__(
        self, loss: str = "squared", *, quantile: float = 0.5, keep_history: bool = False
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.keep_history = keep_history

    @atomic
    def fit(self, X: Any, y: Any) -> Self:
        """Start from equal weights, and predict and then learn each row of forecasts in order."""
        return self._learn_rows(X, y, reset=True)

    @atomic
    def partial_fit(self, X: Any, y: Any) -> Self:
        """Continue with more rows. Any split into calls gives the same weights."""
        return self._learn_rows(X, y, reset=not hasattr(self, "weights_"))

    @synchronized
    def predict(self, X: Any) -> np.ndarray:
        """Return the weighted mean of each row, as if it were the next round."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_ARRAY_OPTIONS)
        _check_awake(X)
        return fixed_share_runner.predict_rows(self._state, X).predictions

    @synchronized
    def plot_weights(self, ax: Any = None) -> Any:
        """Plot `weights_history_` on the given or new matplotlib axes, and return the axes."""
        check_is_fitted(self)
        return plots.plot_weights(self.weights_history_, self._get_feature_names(), ax)

    def _learn_rows(self, X: Any, y: Any, reset: bool) -> Self:
        name = losses.resolve_name(self.loss, ("squared", "absolute", "quantile"))
        objective = validation.make_regression_objective(name, self.quantile)
        validation.check_boolean("keep_history", self.keep_history)
        validation.check_targets(y)
        X, y = validate_data(self, X, y, reset=reset, **_ARRAY_OPTIONS)
        _check_awake(X)
        if reset:
            self._state = fixed_share_runner.init_state(X.shape[1])
            self._loss_sum, self._round_count = 0.0, 0
        self._state, log = fixed_share_runner.run_rows(
            self._state, X, y.astype(float), objective.loss.function, objective.loss_parameter
        )
        self.weights_ = fixed_share_runner.compute_next_weights(self._state)
        # An update that overflows shows in the weights of the following round.
        next_weights = np.vstack([log.weights[1:], self.weights_])
        is_finite = np.isfinite(log.losses + next_weights.sum(axis=1))
        if entry := finite.find_first_entry(log.losses, ~is_finite):
            raise ValueError(f"The loss overflowed in row {entry[0]}. Drop or repair that row.")
        weights, predictions = log.weights, log.predictions
        if self.keep_history and not reset:
            weights = np.concatenate([self.weights_history_, weights])
            predictions = np.concatenate([self.predictions_, predictions])
        self.weights_history_: np.ndarray = weights
        self.predictions_: np.ndarray = predictions
        self._loss_sum = self._loss_sum + log.losses.sum()
        self._round_count += len(y)
        self.progressive_loss_ = self._loss_sum / self._round_count
        return self

    def _to_record(self) -> dict[str, Any]:
        if not hasattr(self, "weights_"):
            return {}
        state = records.to_record(self._state)
        return {"state": state, "loss_sum": self._loss_sum, "round_count": self._round_count}

    def _load_record(self, record: dict[str, Any]) -> None:
        if record:
            template = fixed_share_runner.init_state(len(self.weights_))
            self._state = devices.call_on_cpu(upgrade_state, record["state"], template)
            self._loss_sum, self._round_count = record["loss_sum"], record["round_count"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.regressor_tags.poor_score = True  # A convex combination of the columns fits few y.
        return tags


def _check_awake(X: np.ndarray) -> None:
    """Raise unless every row has a forecast that is not NaN."""
    if entry := finite.find_first_entry(X, np.isnan(X).all(axis=1)):
        raise ValueError(
            f"Every forecast in row {entry[0]} of `X` is NaN. Drop that row, or add a forecaster "
            "that has a value in every row."
        )
