"""Independent linear models on the same columns: one for each target or quantile level."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from metagrad_optax.linear_model.model import LinearModel, ModelConfig


class ModelGroup:
    """Reads and edits its members as one `LinearModel` with an output for each.

    Each member learns alone, so it equals the model of its output alone. All share one compilation.
    """

    def __init__(self, members: Sequence[LinearModel]) -> None:
        self.members = tuple(members)

    @property
    def config(self) -> ModelConfig:
        return self.members[0].config._replace(output_shape=(len(self.members),))

    def fork(self) -> Self:
        return type(self)([member.fork() for member in self.members])

    def copy(self) -> Self:
        return type(self)([member.copy() for member in self.members])

    def get_weights(self) -> tuple[np.ndarray, np.ndarray]:
        coefficients, intercepts = zip(*(x.get_weights() for x in self.members), strict=True)
        return np.stack(coefficients, axis=1), np.stack(intercepts)

    def set_weights(self, coefficients: np.ndarray, intercepts: np.ndarray) -> None:
        for member, *weights in zip(self.members, coefficients.T, intercepts, strict=True):
            member.set_weights(*weights)

    def compute_scores(self, X: Any, weights: tuple | None = None) -> np.ndarray:
        scores = [
            member.compute_scores(X, weights and (weights[0][:, index], weights[1][index]))
            for index, member in enumerate(self.members)
        ]
        return np.stack(scores, axis=1)

    def to_record(self) -> dict[str, Any]:
        return {"members": [member.to_record() for member in self.members]}


Model = LinearModel | ModelGroup


def make_model(config: ModelConfig, member_count: int | None) -> Model:
    """Return a group of `member_count` models, or for None a single model."""
    if member_count is None:
        return LinearModel(config)
    return ModelGroup([LinearModel(config) for _ in range(member_count)])


def load_model(record: dict[str, Any]) -> Model:
    """Return the model or the group whose `to_record` gave `record`."""
    if "members" in record:
        return ModelGroup([LinearModel.from_record(member) for member in record["members"]])
    return LinearModel.from_record(record)


def get_members(model: Model) -> tuple[LinearModel, ...]:
    return model.members if isinstance(model, ModelGroup) else (model,)


def count_members(model: Model) -> int | None:
    """Return the `member_count` that `model` was made with."""
    return len(model.members) if isinstance(model, ModelGroup) else None
