"""The scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from metagrad_optax.linear_model import losses
from metagrad_optax.linear_model.labels import ClassIndex
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.sklearn.linear_estimator import LinearEstimator


def _has_probabilities(classifier: Any) -> bool:
    return classifier.loss in ("logistic", "log_loss")


class MetaGradClassifier(ClassifierMixin, LinearEstimator):
    """A linear classifier that needs no learning rate and no feature scaling.

    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> MetaGradClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True

    Args:
        loss: "logistic" or "log_loss" (multinomial for more than two classes), or "hinge"
            (Crammer-Singer).
        alpha: The penalty α/2·‖coef‖² on the mean loss. The intercept is not penalised. For n
            rows it is `LogisticRegression`'s `alpha=α·n`, and `SGDClassifier`'s `alpha`.
        class_weight: A factor on the loss of each class's rows, as a dictionary, or "balanced"
            to give every class the same total in `fit`.
        fit_intercept: Whether to learn an intercept.
        max_iter: The number of passes that `fit` makes. By default a stopping rule decides.
        shuffle: Whether `fit` shuffles the rows for each pass. `partial_fit` never does.
        warm_start: Whether `fit` continues from the current model.
        track: Whether to follow weights that drift, as for `metagrad`. Passes after the first
            never do.
        horizon: The number of rows that are predicted before their labels arrive. `coef_` and the
            predictions suit it. By default it is the size of the recent `partial_fit` calls, and
            `fit` gives weights to freeze. With 1, they are the optimizer's own.
        rank: As for `metagrad`. By default it is 0 if the first rows are sparse and have more
            than 512 columns. With 0, a row's cost is proportional to its non-zeros. A fitted
            model keeps its initial rank.
        random_state: The seed for shuffling.
        progress: Whether to show a progress bar; "auto" shows one once `fit` has run 5 seconds.

    Attributes:
        classes_: The labels, sorted.
        coef_: Weights of shape (1, features) for two classes, and (classes, features) for more.
        intercept_: One for each row of `coef_`.
        progressive_loss_: The mean loss so far on rows that were predicted before being learned:
            in blocks of `horizon` rows, or one row ahead if `horizon` is None.
        n_iter_: The passes made by the last call.
    """

    def __init__(
        self,
        loss: str = "logistic",
        *,
        alpha: float = 0.0,
        class_weight: dict | str | None = None,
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
        self.alpha = alpha
        self.class_weight = class_weight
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
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from each row once, in order.

        At a stated `horizon`, any split into calls gives the same model.
        The first call needs `classes`, all labels of the stream, unless its `y` has them all.
        """
        return self._partial_fit(X, y, sample_weight, classes)

    @synchronized
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the score of `classes_[1]` for two classes, or else a column for each class."""
        return self._compute_scores(X)

    @synchronized
    def predict(self, X: Any) -> np.ndarray:
        """Return the label with the highest score."""
        indices = self._compute_class_scores(X).argmax(axis=1)
        return self.classes_[indices]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`. This requires the logistic loss."""
        return special.softmax(self._compute_class_scores(X), axis=1)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, accurate also where that rounds to 0."""
        return special.log_softmax(self._compute_class_scores(X), axis=1)

    def _compute_class_scores(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return np.stack([np.zeros(len(scores)), scores], axis=1) if scores.ndim == 1 else scores

    def _get_output_shape(self) -> tuple[int, ...]:
        return () if len(self.classes_) == 2 else (len(self.classes_),)

    def _make_objective(self) -> Objective:
        name = losses.resolve_name(self.loss, losses.MULTICLASS_LOSSES)
        name = losses.MULTICLASS_LOSSES[name] if self._get_output_shape() else name
        return Objective.from_name(name).add_penalty(self.alpha)

    def _apply_class_weight(
        self, targets: np.ndarray, sample_weight: np.ndarray, is_partial: bool
    ) -> np.ndarray:
        class_weight, classes = self.class_weight, self.classes_
        if class_weight is None:
            return sample_weight
        if class_weight != "balanced":
            factors = compute_class_weight(class_weight, classes=classes, y=classes)
        elif is_partial:
            raise ValueError(
                '`class_weight="balanced"` needs all the rows at once. With `partial_fit`, pass '
                "a dictionary, such as one from `sklearn.utils.compute_class_weight`."
            )
        else:
            totals = np.bincount(targets, sample_weight, len(classes))
            factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
        if not ((factors >= 0) & np.isfinite(factors)).all():
            raise ValueError(f"`class_weight` must be finite and non-negative, got {class_weight}.")
        return sample_weight * factors[targets]

    def _encode_targets(self, y: np.ndarray, reset: bool, classes: Any) -> np.ndarray:
        if reset:
            check_classification_targets(y)
            self.classes_ = np.unique(y if classes is None else classes)
            if len(self.classes_) < 2:
                raise ValueError(
                    f"A classifier needs at least two classes, got one class: {self.classes_}. "
                    "With `partial_fit`, pass all labels as `classes`."
                )
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(
                f"`classes` must equal those of the first call, {self.classes_}, got {classes}."
            )
        return ClassIndex.from_classes(self.classes_.tolist()).encode_labels(y)

    def _format_weights(self, coefficients: np.ndarray, intercept: Any) -> dict[str, Any]:
        return {"coef_": np.atleast_2d(coefficients.T), "intercept_": np.atleast_1d(intercept)}
