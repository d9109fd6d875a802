"""What the classifier and the regressor share: validating a call and passing it to the model."""

import copy
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from metagrad_optax.core.validation import check_count
from metagrad_optax.linear_model import group
from metagrad_optax.linear_model.model import LinearModel, ModelConfig
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.resolution import ResolutionChecker
from metagrad_optax.linear_model.serving.schedule import check_horizon
from metagrad_optax.linear_model.sparse_learner import is_wide_sparse
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.sklearn import passes, validation
from metagrad_optax.sklearn.base import AtomicEstimator
from metagrad_optax.streaming import conversion, finite
from metagrad_optax.streaming.errors import DivergenceError
from metagrad_optax.streaming.progress import show_progress


def _calibrate_intercept(model: LinearModel, data: passes.TrainingData) -> None:
    """Set the intercept to the one that minimises the quantile loss on `data`."""
    coefficients, intercept = model.get_weights()
    residuals, level = data.y - (data.X @ coefficients + intercept), data.objective.loss_parameter
    offset = np.quantile(residuals, level, method="inverted_cdf", weights=data.sample_weight)
    model.set_weights(coefficients, intercept + offset)


class LinearEstimator(AtomicEstimator):
    """A linear model that is learned online.

    `coef_` and `intercept_` are computed on first access, since for a wide model that costs more
    than learning a row. `_exposed_weights` then holds them until the model next learns. The user
    may edit them in place, so predictions use them, and learning continues from them.
    """

    _RECORDED_ATTRIBUTES = ("_model", "_exposed_weights", "_loss_sum", "_weight_sum")

    alpha: float
    fit_intercept: bool
    max_iter: int | None
    shuffle: bool
    warm_start: bool
    track: bool
    horizon: int | None
    rank: int | None
    random_state: Any
    progress: bool | str
    _model: group.Model
    _exposed_weights: Mapping[str, Any] = MappingProxyType({})
    _loss_sum: float
    _weight_sum: float

    def _make_objective(self) -> Objective:
        raise NotImplementedError

    def _encode_targets(self, y: np.ndarray, reset: bool, classes: Any) -> np.ndarray:
        """Return `y` as the numbers that the model takes."""
        raise NotImplementedError

    def _get_output_shape(self) -> tuple[int, ...]:
        return ()

    def _split_outputs(self, data: passes.TrainingData) -> list[passes.TrainingData] | None:
        """Return the data of each member of a `ModelGroup`, or None for a single model."""
        return None

    def _apply_class_weight(
        self, targets: np.ndarray, sample_weight: np.ndarray, is_partial: bool
    ) -> np.ndarray:
        return sample_weight

    def _format_weights(self, coefficients: np.ndarray, intercept: Any) -> dict[str, Any]:
        """Return `coef_` and `intercept_` by name, in scikit-learn's shapes."""
        raise NotImplementedError

    @atomic
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn in passes over the rows, from scratch unless `warm_start` is set.

        It makes `max_iter` passes if that is given. Otherwise, with a penalty, it continues until
        the objective is within 1% of its minimum. Without one, it makes the number of passes that
        minimises the validation loss in a trial run.

        Args:
            X: The features: an array, list, data frame or sparse matrix.
            y: The targets.
            sample_weight: A factor on each row's loss.

        Returns:
            The estimator.
        """
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter, 1)
        reset = not (self.warm_start and self.__sklearn_is_fitted__())
        if not self.warm_start:
            self._exposed_weights = {}
        data = self._validate_call(X, y, sample_weight, reset, None, is_partial=False)
        if not len(data.rows):
            raise ValueError(
                "`sample_weight` must have a non-zero entry, but every weight is zero."
            )
        rng = check_random_state(self.random_state)
        # Shuffled rows do not drift, so the optimizer's own weights are already safe to freeze.
        horizon = 1 if self.shuffle else len(data.rows)
        member_data = self._prepare_model(data, reset, horizon)
        total_rows = self.max_iter and self.max_iter * len(data.rows) * len(member_data)
        with show_progress(self.progress, total_rows) as report_progress:
            schedule = passes.PassSchedule(rng, report_progress, self.shuffle)
            self._train(member_data, self.max_iter, schedule)
        for member in group.get_members(self._model):
            member.clips_features = False  # A batch fit extrapolates, as `Ridge` does.
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        reset = not self.__sklearn_is_fitted__()
        data = self._validate_call(X, y, sample_weight, reset, classes, is_partial=True)
        if not len(data.rows):
            return self
        # The horizon shrinks gradually, so that one short call does not discard the statistics.
        previous_horizon = 1 if reset else group.get_members(self._model)[0].get_horizon()
        member_data = self._prepare_model(data, reset, max(len(data.rows), previous_horizon // 2))
        total_rows = len(data.rows) * len(member_data)
        with show_progress(self.progress is True, total_rows) as report_progress:
            self._train(member_data, 1, passes.PassSchedule(None, report_progress))
        return self

    def _prepare_model(
        self, data: passes.TrainingData, reset: bool, default_horizon: int
    ) -> list[passes.TrainingData]:
        """Apply the options and any edit to the weights. Return the data of each member."""
        outputs = self._split_outputs(data)
        member_count = len(outputs) if outputs else None
        if reset:
            self._init_model(data, member_count)
        elif member_count != (fitted_count := group.count_members(self._model)):
            raise ValueError(
                f"The columns of `y` and the levels of `quantile` must give {fitted_count or 1} "
                f"outputs in the same shape as in the first call, got {member_count or 1}. Call "
                "`fit` without `warm_start` to start a new model."
            )
        # Edits are detected first, because a change of `track` or horizon also moves the weights.
        edited_weights, member_data = self._get_edited_weights(), outputs or [data]
        horizon, is_stated = self.horizon or default_horizon, self.horizon is not None
        for member, output in zip(group.get_members(self._model), member_data, strict=True):
            member.set_tracking(bool(self.track))
            member.set_horizon(horizon, is_stated, output.objective)
            if not is_stated:
                member.learner.end_block()  # Each call is scored as one block.
        if edited_weights:
            self._model.set_weights(*edited_weights)
        self._exposed_weights = {}
        return member_data

    def _train(
        self,
        member_data: list[passes.TrainingData],
        pass_count: int | None,
        schedule: passes.PassSchedule,
    ) -> None:
        """Run `pass_count` passes, or if that is None as many as the stopping rule selects."""
        members, self.n_iter_ = group.get_members(self._model), 0
        # Every member sees the rows in the same order.
        rngs = [schedule.rng, *(copy.deepcopy(schedule.rng) for _ in members[1:])]
        for member, data, rng in zip(members, member_data, rngs, strict=True):
            try:
                loss_sum, n_iter = passes.fit_model(
                    member, data, pass_count, schedule._replace(rng=rng)
                )
            except DivergenceError as error:
                names = self._get_feature_names()
                raise validation.make_overflow_error(data.X, data.y, error.row, names) from None
            if n_iter > 1 and data.objective.loss.is_quantile and member.config.fit_intercept:
                _calibrate_intercept(member, data)
            self._loss_sum = self._loss_sum + loss_sum / len(members)
            self.n_iter_ = max(self.n_iter_, n_iter)
        self._weight_sum = self._weight_sum + data.sample_weight.sum()
        self.progressive_loss_ = self._loss_sum / self._weight_sum

    def _check_options(self) -> None:
        for name in ("fit_intercept", "shuffle", "warm_start", "track"):
            validation.check_boolean(name, getattr(self, name))
        check_horizon(self.horizon, is_optional=True)
        if self.progress not in (True, False, "auto"):
            raise ValueError(f'`progress` must be True, False or "auto", got {self.progress!r}.')
        if not (self.rank is None or (isinstance(self.rank, int | np.integer) and self.rank >= 0)):
            raise ValueError(f"`rank` must be None, 0 or a positive integer, got {self.rank!r}.")

    def _validate_call(
        self, X: Any, y: Any, sample_weight: Any, reset: bool, classes: Any, is_partial: bool
    ) -> passes.TrainingData:
        self._check_options()
        is_converted = not reset and y is not None and validation.is_converted(X, y)
        if not is_converted:
            validation.check_targets(y)
        if not (is_converted and self._matches_unnamed_features(X)):
            options = {"reset": reset, "skip_check_array": is_converted, **validation.ARRAY_OPTIONS}
            multi_output = self.__sklearn_tags__().target_tags.multi_output
            X, y = validate_data(self, X, y, multi_output=multi_output, **options)
        validation.check_features(X, self._get_feature_names())
        targets = self._encode_targets(y, reset, classes)
        sample_weight = validation.convert_sample_weight(sample_weight, len(targets))
        sample_weight = self._apply_class_weight(targets, sample_weight, is_partial)
        rows = np.flatnonzero(sample_weight)
        return passes.TrainingData(X, targets, sample_weight, rows, self._make_objective())

    def _matches_unnamed_features(self, X: Any) -> bool:
        """Return whether the array `X` passes scikit-learn's checks on feature names and count."""
        return self._get_feature_names() is None and X.shape[1] == self.n_features_in_

    def _init_model(self, data: passes.TrainingData, member_count: int | None) -> None:
        rank = 0 if self.rank is None and is_wide_sparse(data.X) else self.rank
        if not self.fit_intercept and rank != 0:
            ResolutionChecker().check_chunk(data.X, self._get_feature_names())
        config = ModelConfig(
            feature_count=data.X.shape[1],
            output_shape=self._get_output_shape(),
            fit_intercept=bool(self.fit_intercept),
            center_targets=data.objective.loss.target_type == "real",
            rank=rank,
            track=bool(self.track),
        )
        self._model = group.make_model(config, member_count)
        self._loss_sum = self._weight_sum = 0.0

    def _get_edited_weights(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the output of `_convert_exposed_weights`, or None if it equals the model's."""
        if not self._exposed_weights:
            return None
        weights = self._convert_exposed_weights()
        if not finite.is_finite(*weights):
            raise ValueError("`coef_` and `intercept_` must be finite, but hold NaN or infinity.")
        return None if all(map(np.array_equal, weights, self._model.get_weights())) else weights

    @synchronized
    def _get_exposed_weight(self, name: str) -> Any:
        if name not in self._exposed_weights:
            if not self.__sklearn_is_fitted__():
                raise AttributeError(
                    f"This {type(self).__name__} has no `{name}` until it is fitted."
                )
            weights = self._format_weights(*self._model.get_weights())
            self._exposed_weights = {**weights, **self._exposed_weights}
        return self._exposed_weights[name]

    @property
    def coef_(self) -> np.ndarray:
        return self._get_exposed_weight("coef_")

    @coef_.setter
    @atomic
    def coef_(self, value: Any) -> None:
        self._exposed_weights = {**self._exposed_weights, "coef_": value}

    @property
    def intercept_(self) -> Any:
        return self._get_exposed_weight("intercept_")

    @intercept_.setter
    @atomic
    def intercept_(self, value: Any) -> None:
        self._exposed_weights = {**self._exposed_weights, "intercept_": value}

    def _convert_exposed_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_` in the model's shapes."""
        feature_count, output_shape = (
            self._model.config.feature_count,
            self._model.config.output_shape,
        )
        coef = np.asarray(conversion.to_dense(self.coef_), float)
        intercept, score_count = np.asarray(self.intercept_, float), math.prod(output_shape)
        has_valid_coef = np.atleast_2d(coef).shape == (score_count, feature_count)
        if not has_valid_coef or intercept.size not in (1, score_count):
            raise ValueError(
                f"`coef_` must have {score_count} × {feature_count} entries, and `intercept_` "
                f"{score_count}. Got the shapes {coef.shape} and {intercept.shape}."
            )
        intercept = np.broadcast_to(intercept.ravel(), score_count).reshape(output_shape)
        return coef.reshape(*output_shape, feature_count).T, intercept

    def _compute_scores(self, X: Any) -> np.ndarray:
        """Return a score for each row, or for more than two classes a column for each class."""
        is_fitted = self.__sklearn_is_fitted__()
        if not (is_fitted and validation.is_converted(X) and self._matches_unnamed_features(X)):
            check_is_fitted(self)
            X = validate_data(self, X, reset=False, **validation.ARRAY_OPTIONS)
        validation.check_features(X, self._get_feature_names())
        weights = self._convert_exposed_weights() if self._exposed_weights else None
        return self._model.compute_scores(X, weights)

    def _to_record(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return {"exposed_weights": dict(self._exposed_weights)}
        model = self._model
        if edited_weights := self._get_edited_weights():
            model = model.copy()
            model.set_weights(*edited_weights)
        return {
            "model": model.to_record(),
            "loss_sum": self._loss_sum,
            "weight_sum": self._weight_sum,
        }

    def _load_record(self, record: dict[str, Any]) -> None:
        self._exposed_weights = record.get("exposed_weights", {})
        if "model" in record:
            self._model = group.load_model(record["model"])
            self._loss_sum, self._weight_sum = record["loss_sum"], record["weight_sum"]

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
