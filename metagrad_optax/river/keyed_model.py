"""A linear model whose columns are dictionary keys, and which grows as new keys appear."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from metagrad_optax.linear_model import group
from metagrad_optax.linear_model.model import RECENTERING_ROW_COUNTS, LinearModel, ModelConfig
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.persistence import PersistentEstimator
from metagrad_optax.linear_model.serving.schedule import check_horizon
from metagrad_optax.linear_model.sparse_learner import MAX_DENSE_COLUMNS
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.river.delays import DelayEstimate, PredictionLog
from metagrad_optax.streaming.errors import DivergenceError

# The capacity for weights, including the intercept, doubles from this, so few sizes are compiled.
MIN_CAPACITY = 16
# Sparse rows are padded to this many cells, so that one compiled loop serves nearly all of them.
MIN_CELL_COUNT = 256


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@functools.cache
def _get_empty_row(column_count: int) -> sparse.csr_array:
    row = sparse.csr_array((1, column_count))
    row.has_canonical_format = True
    return row


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, OverflowError):
        return False


def _check_features(x: Mapping) -> None:
    with contextlib.suppress(TypeError, OverflowError):
        if all(map(math.isfinite, x.values())):
            return
    key = next(key for key, value in x.items() if not is_finite_number(value))
    raise ValueError(
        f"The feature {key!r} is {x[key]!r}, but must be a finite number. Omit it if it is "
        "missing, or encode it, for example with `river.preprocessing.OneHotEncoder`."
    )


class KeyedModel:
    """Uses the dense learner up to a capacity of 512 weights, and the sparse learner beyond.

    Forks share `column_by_key`, and only append to it. Entries from `key_count` on were left by a
    discarded fork, and are ignored. They also share `prediction_log`, which learning only reads.
    """

    def __init__(self, keys: Iterable[Hashable], model: group.Model) -> None:
        self.column_by_key = {key: column for column, key in enumerate(keys)}
        self.key_count, self.model = len(self.column_by_key), model
        self.prediction_log, self.delays = PredictionLog(), DelayEstimate()

    @classmethod
    def make_empty(
        cls, fit_intercept: bool, center_targets: bool, track: bool, member_count: int | None = None
    ) -> Self:
        config = ModelConfig(MIN_CAPACITY - 1, (), fit_intercept, center_targets, None, track)
        return cls((), group.make_model(config, member_count))

    def fork(self) -> Self:
        """Return a copy that may learn without affecting this model; see `transaction`."""
        fork = copy_shallow(self)
        fork.model = self.model.fork()
        return fork

    def get_keys(self) -> list[Hashable]:
        return list(itertools.islice(self.column_by_key, self.key_count))

    def _to_row(self, x: Mapping) -> Any:
        """Return `x` as a matrix of one row, without the keys that have no column."""
        config, count, get_column = self.model.config, self.key_count, self.column_by_key.get
        entries = [(c, value) for key, value in x.items() if (c := get_column(key, count)) < count]
        if config.rank == 0:
            columns, values = zip(*sorted(entries), strict=True) if entries else ((), ())
            # SciPy's constructor takes longer to validate a row than the model takes to learn it.
            matrix = copy_shallow(_get_empty_row(config.feature_count))
            matrix.data, matrix.indices = np.array(values, float), np.array(columns, np.int32)
            matrix.indptr = np.array([0, len(entries)], np.int32)
            return matrix
        row = [0.0] * config.feature_count
        for column, value in entries:
            row[column] = value
        return np.array([row], float)

    def compute_scores(self, x: Mapping, horizon: int | None) -> Any:
        """Return the scores. If `horizon` is None, log the prediction to infer one."""
        _check_features(x)
        scores = self.model.compute_scores(self._to_row(x))[0]
        if horizon is None:
            self.prediction_log.add_row(x)
        return scores

    def learn_row(
        self,
        x: Mapping,
        y: float,
        sample_weight: float,
        objectives: Sequence[Objective],
        horizon: int | None,
    ) -> None:
        """Learn one row, with an objective for each member of the model."""
        _check_features(x)
        check_horizon(horizon, is_optional=True)
        if not 0 <= sample_weight < math.inf:
            raise ValueError(
                f"The weight `w` must be finite and non-negative, got {sample_weight}."
            )
        old_key_count = self.key_count
        self._add_keys(x)
        has_mostly_new_keys = 2 * (self.key_count - old_key_count) > len(x)
        if horizon is None:
            self.delays = self.delays.add_label(x, self.prediction_log)
        try:
            for member, objective in zip(group.get_members(self.model), objectives, strict=True):
                member.min_cell_count = MIN_CELL_COUNT
                self._reserve_capacity(member, objective, has_mostly_new_keys)
                member.set_horizon(horizon or self.delays.get_horizon(), bool(horizon), objective)
                if sample_weight:
                    row = self._to_row(x), np.array([y]), np.array([sample_weight], float)
                    if not member.defer_first_row(*row):
                        member.learn_rows(*row, objective)
        except DivergenceError:
            raise ValueError(
                f"Learning overflowed float32 on the target {y} with the features {x}. The row "
                "was not learned. Repair it, or rescale the data."
            ) from None

    def _add_keys(self, x: Mapping) -> None:
        column_by_key = self.column_by_key
        while len(column_by_key) > self.key_count:
            column_by_key.popitem()
        if not x.keys() <= column_by_key.keys():
            # Sorted, so that the model does not depend on the order of a dictionary's keys.
            for key in sorted((key for key in x if key not in column_by_key), key=repr):
                column_by_key[key] = len(column_by_key)
            self.key_count = len(column_by_key)

    def _reserve_capacity(
        self, model: LinearModel, objective: Objective, has_mostly_new_keys: bool
    ) -> None:
        """Resize the model to suit the keys and the classes.

        After a row of mostly new keys, as in text, each dense size would be compiled and soon
        outgrown. So the model is sparse until its buffered rows are learned for the last time.
        """
        config, class_count = model.config, objective.class_count or 0
        output_shape = (_round_up_to_power_of_two(class_count),) if class_count > 2 else ()
        capacity = _round_up_to_power_of_two(max(self.key_count + 1, MIN_CAPACITY))
        is_growing = config.rank == 0 or (has_mostly_new_keys and capacity > MIN_CAPACITY)
        is_provisional = 0 < model.count_buffered_rows() < RECENTERING_ROW_COUNTS[-1] - 1
        is_large = capacity * math.prod(output_shape) > MAX_DENSE_COLUMNS
        shape = (
            capacity - 1,
            output_shape,
            0 if is_large or (is_growing and is_provisional) else None,
        )
        if shape != (config.feature_count, config.output_shape, config.rank):
            model.resize(*shape, objective)


class KeyedEstimator(PersistentEstimator):
    """The base class of the river estimators, which hold a `KeyedModel`."""

    _RECORDED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("_model",)

    horizon: int | None
    _model: KeyedModel

    def _to_record(self) -> dict[str, Any]:
        log = self._model.prediction_log
        return {
            "keys": self._model.get_keys(),
            "model": self._model.model.to_record(),
            "prediction_log": {"fingerprints": list(log.fingerprints), "count": log.count},
            "delays": self._model.delays._asdict(),
        }

    def _load_record(self, record: dict[str, Any]) -> None:
        self._model = KeyedModel(record["keys"], group.load_model(record["model"]))
        self._model.prediction_log = PredictionLog(**record["prediction_log"])
        self._model.delays = DelayEstimate(**record["delays"])
