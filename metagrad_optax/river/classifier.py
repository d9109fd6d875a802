"""The river classifier."""

import dataclasses
import functools
import math
from typing import Any

from river import base

from metagrad_optax.linear_model.labels import ClassIndex
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.transaction import atomic, synchronized
from metagrad_optax.river.keyed_model import KeyedEstimator, KeyedModel


class MetaGradClassifier(KeyedEstimator, base.Classifier):
    """Logistic regression, for any number of classes, with no learning rate and no scaler.

    Features and classes may appear at any time, and an absent feature is zero.

    >>> from river import datasets, evaluate, metrics
    >>> model, accuracy = MetaGradClassifier(), metrics.Accuracy()
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, accuracy).get() > 0.88
    True

    Args:
        alpha: The penalty α/2·‖weights‖² on each row's loss. The intercept is not penalised.
        fit_intercept: Whether to learn an intercept.
        track: Whether to follow weights that drift, as for `metagrad`.
        horizon: The number of rows that are predicted before their labels arrive. By default it is
            inferred from the number of predictions between a row's own and its label.
    """

    _RECORDED_ATTRIBUTES = ("_model", "_class_index")

    def __init__(
        self,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        track: bool = True,
        horizon: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.track = track
        self.horizon = horizon
        self._model = KeyedModel.make_empty(fit_intercept, center_targets=False, track=track)
        self._class_index = ClassIndex({})

    @property
    def _multiclass(self) -> bool:
        return True

    @atomic
    def learn_one(self, x: dict, y: Any, w: float = 1.0) -> None:
        """Learn from one row, with the sample weight `w`."""
        self._class_index = self._class_index.add_label(y)
        indices = self._class_index.indices
        objective = _get_objective(len(indices), self.alpha)
        self._model.learn_row(x, indices[y], w, [objective], self.horizon)

    @synchronized
    def predict_proba_one(self, x: dict, **options: Any) -> dict[Any, float]:
        """Return the probability of each class seen so far."""
        scores, classes = self._model.compute_scores(x, self.horizon), self._class_index.indices
        scores = (scores.tolist() if scores.ndim else [0.0, float(scores)])[: len(classes)]
        max_score = max(scores, default=0.0)
        odds = [math.exp(score - max_score) for score in scores]
        total = sum(odds)
        return {label: value / total for label, value in zip(classes, odds, strict=True)}

    def _to_record(self) -> dict[str, Any]:
        return super()._to_record() | {"classes": list(self._class_index.indices)}

    def _load_record(self, record: dict[str, Any]) -> None:
        super()._load_record(record)
        self._class_index = ClassIndex.from_classes(record["classes"])


@functools.lru_cache
def _get_objective(class_count: int, alpha: float) -> Objective:
    objective = Objective.from_name("softmax" if class_count > 2 else "logistic")
    return dataclasses.replace(objective.add_penalty(alpha), class_count=class_count)
