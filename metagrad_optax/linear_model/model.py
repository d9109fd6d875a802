"""The linear model behind every adapter, with an intercept, a penalty, and dense or sparse rows."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from metagrad_optax.linear_model.centering import Centering, OffsetReview
from metagrad_optax.linear_model.dense_learner import DenseConfig, DenseLearner
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving.schedule import ServingOptions
from metagrad_optax.linear_model.serving.sparse import ServingSparseLearner
from metagrad_optax.linear_model.sparse_learner import SparseLearner
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.streaming import batching, conversion, finite
from metagrad_optax.streaming.errors import DivergenceError

# At each of these row counts, a model with an intercept recomputes its offsets as the medians of
# the rows so far, and relearns those rows. The first row alone might be an outlier.
RECENTERING_ROW_COUNTS = (2, 3, 15, 127)
# Learning a row with no larger value cannot overflow, so it may be deferred.
MAX_DEFERRED_VALUE = 1e6

# The keys in a record for the fields of `ModelConfig` and `Centering`. They are part of the format.
_CONFIG_KEYS = ("feature_count", "output_shape", "fit_intercept", "center_targets", "rank", "track")
_CENTERING_KEYS = ("columns", "offsets", "tolerances", "target_offset")


class ModelConfig(NamedTuple):
    """The shape and the options of a model.

    Attributes:
        feature_count: The number of columns.
        output_shape: () for one score, or (class_count,).
        fit_intercept: Whether the model has an intercept.
        center_targets: Whether a shift of the targets only shifts the intercept, as it does for
            the squared loss.
        rank: As for `metagrad`. 0 selects `SparseLearner`.
        track: As for `metagrad`.
    """

    feature_count: int
    output_shape: tuple[int, ...]
    fit_intercept: bool
    center_targets: bool
    rank: int | None
    track: bool


def _make_learner(config: ModelConfig) -> DenseLearner | ServingSparseLearner:
    feature_count, output_shape, fit_intercept, _, rank, track = config
    if rank == 0:
        return ServingSparseLearner(feature_count, output_shape, fit_intercept, track)
    return DenseLearner(DenseConfig((*output_shape, feature_count + 1), rank, track), fit_intercept)


class LinearModel:
    """Learns in float32 on the CPU, and returns its coefficients in float64.

    Targets are numbers or class indices. Coefficients have a row for each column. A method that
    raises may leave the model invalid, so adapters call them on a `fork`.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.centering, self.learner = config, Centering(), _make_learner(config)
        # The `(X, y, sample_weight)` batches so far, or None once the offsets are final.
        self.warmup_buffer: list[tuple] | None = [] if config.fit_intercept else None
        self.offset_review: OffsetReview | None = None
        # Whether `compute_scores` clips outlying features, as `learn_rows` does.
        self.clips_features = False
        self.min_cell_count = 0  # See `SparseLearner`.

    def fork(self) -> Self:
        """Return a copy that may learn without affecting this model; see `transaction`."""
        fork = copy_shallow(self)
        fork.learner = self.learner.fork()
        return fork

    def copy(self) -> Self:
        """Return a copy that shares no mutable memory with this model."""
        return self.from_record(self.to_record())

    def learn_rows(
        self, X: Any, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> np.ndarray:
        """Predict and then learn each row in order, and return the weighted losses.

        Raises:
            DivergenceError: If a row overflows.
        """
        self.learner.select_loop(X)
        self.clips_features = True
        row_count = len(y)
        if self.warmup_buffer is None and row_count == 1:
            features = self._convert_rows(X)
            losses = self._learn_centered(features, y, sample_weight, objective)
            self._review_offsets(features, y)
            return losses
        is_sparse = self.config.rank == 0 and sparse.issparse(X)
        batch_size = row_count if is_sparse else batching.choose_block_size(X)
        losses, start = np.empty(row_count), 0
        while start < row_count:
            rows_until_recentering = self._count_rows_until_recentering()
            stop = int(min(start + batch_size, start + rows_until_recentering, row_count))
            features = self._convert_rows(X if stop - start == row_count else X[start:stop])
            batch = features, y[start:stop], sample_weight[start:stop]
            try:
                losses[start:stop] = self._learn_centered(*batch, objective)
            except DivergenceError as error:
                raise DivergenceError(start + error.row) from None
            self._review_offsets(*batch[:2])
            if self.warmup_buffer is not None:
                self.warmup_buffer = [*self.warmup_buffer, tuple(array.copy() for array in batch)]
                if stop - start == rows_until_recentering:
                    self._relearn_warmup_rows(objective, reported_row=stop - 1)
            start = stop
        return losses

    def defer_first_row(self, X: Any, y: np.ndarray, sample_weight: np.ndarray) -> bool:
        """Buffer the first row without learning it, and return whether that was possible.

        It would change no weight, and is learned again with the second row.
        """
        if self.warmup_buffer != []:
            return False
        X = self._convert_rows(X)
        values = np.concatenate([finite.get_stored_values(X).ravel(), y, sample_weight])
        if np.abs(values).max() > MAX_DEFERRED_VALUE:
            return False
        self.warmup_buffer = [(X, y, sample_weight)]
        return True

    def count_buffered_rows(self) -> int:
        return sum(len(y) for _, y, _ in self.warmup_buffer or ())

    def _count_rows_until_recentering(self) -> float:
        if self.warmup_buffer is None:
            return self.offset_review.rows_left if self.offset_review else math.inf
        buffered_count = self.count_buffered_rows()
        return min(n for n in RECENTERING_ROW_COUNTS if n > buffered_count) - buffered_count

    def _start_review(self) -> OffsetReview | None:
        """Return the review of dense rows' offsets, or of a sparse model's target offset."""
        centering = self.centering
        if self.config.rank != 0:
            return OffsetReview(centering.offsets, centering.tolerances)
        offset = centering.target_offset
        return OffsetReview(np.array([offset]), np.zeros(1)) if offset else None

    def _review_offsets(self, X: Any, y: np.ndarray) -> None:
        """Add rows to the review. If it changes the offsets, a new learner keeps the scores."""
        if self.offset_review is None:
            return
        is_sparse = self.config.rank == 0
        review = self.offset_review = self.offset_review.add_rows(y[:, None] if is_sparse else X)
        if review.rows_left:
            return
        self.offset_review = review.start_period()
        if is_sparse:
            self._revise_target_offset(review)
        elif revised := review.revise_centering(self.centering):
            coefficients, intercept = self.learner.get_weights(revised.columns)
            intercept = intercept + (revised.offsets - self.centering.offsets) @ coefficients
            self.centering = revised
            self.restart_learner(intercept)

    def _revise_target_offset(self, review: OffsetReview) -> None:
        """End a sparse model's review if this period refutes or confirms its target offset.

        A diagonal Σ spreads a wrong target offset over all weights, so those are discarded.
        """
        if review.revise_centering(Centering(offsets=review.medians)):
            self.centering = self.centering._replace(target_offset=0.0)
            self.offset_review = None
            self._replace_learner(self.config)
        elif review.minima < review.medians < review.maxima:
            self.offset_review = None

    def _convert_rows(self, X: Any) -> Any:
        """Return `X` in the representation that the learner takes."""
        return conversion.to_canonical_csr(X) if self.config.rank == 0 else conversion.to_dense(X)

    def _learn_centered(
        self, X: Any, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> np.ndarray:
        centering = self.centering
        if isinstance(self.learner, SparseLearner):
            self.learner.min_cell_count = self.min_cell_count
        y = y - centering.target_offset if centering.target_offset else y
        return self.learner.learn_rows(centering.center_features(X), y, sample_weight, objective)

    def _concatenate_warmup_rows(self) -> tuple:
        assert self.warmup_buffer
        X, y, sample_weight = zip(*self.warmup_buffer, strict=True)
        stack = sparse.vstack if sparse.issparse(X[0]) else np.vstack
        return stack(X), np.concatenate(y), np.concatenate(sample_weight)

    def _replace_learner(self, config: ModelConfig, weights: tuple | None = None) -> None:
        """Make a new learner that serves in the same way, from `weights` or else from zero.

        `weights` holds column indices, their coefficients and the intercept.
        """
        previous, self.learner = self.learner, _make_learner(config)
        if weights is not None:
            self.learner.set_weights(*weights)
        if isinstance(previous, SparseLearner) and isinstance(self.learner, SparseLearner):
            self.learner.max_row_length = previous.max_row_length
        self.learner.set_serving(previous.serving_options)

    def _relearn_warmup_rows(self, objective: Objective, reported_row: int) -> None:
        """Learn the buffered rows with a new learner. An overflow is reported at `reported_row`."""
        X, y, sample_weight = self._concatenate_warmup_rows()
        if len(y) in RECENTERING_ROW_COUNTS:
            self.centering = Centering.from_rows(X, y if self.config.center_targets else None)
        self._replace_learner(self.config)
        is_final = len(y) == RECENTERING_ROW_COUNTS[-1]
        self.warmup_buffer = None if is_final else [(X, y, sample_weight)]
        if is_final:
            self.offset_review = self._start_review()
        try:
            self._learn_centered(X, y, sample_weight, objective)
        except DivergenceError:
            raise DivergenceError(reported_row) from None

    def freeze_centering(self) -> None:
        """Make the current offsets final, and discard the buffered rows."""
        self.warmup_buffer = self.offset_review = None

    def restart_learner(self, new_intercept: Any = None) -> None:
        """Continue from the current weights with a new learner, which has no scales yet."""
        coefficients, intercept = self.learner.get_weights()
        intercept = intercept if new_intercept is None else new_intercept
        columns = np.flatnonzero(coefficients.reshape(len(coefficients), -1).any(axis=1))
        self._replace_learner(self.config, (columns, coefficients[columns], intercept))

    def get_weights(self, columns: Any = None, average: bool = False) -> tuple[np.ndarray, Any]:
        """Return the coefficients of `columns`, or of all, and the intercept.

        With `average`, they are the means since the learner's `reset_average`.
        """
        centering = self.centering
        if columns is None:
            coefficients, intercept = self.learner.get_weights(None, average)
            centered = coefficients.take(centering.columns, axis=0)
        else:  # One read serves both sets of columns.
            both, intercept = self.learner.get_weights(
                np.concatenate([columns, centering.columns]), average
            )
            coefficients, centered = both[: len(columns)], both[len(columns) :]
        return coefficients, intercept + centering.target_offset - centering.offsets @ centered

    def compute_scores(self, X: Any, weights: tuple | None = None) -> np.ndarray:
        """Return the scores of the model's weights, or of these coefficients and intercept.

        A sparse model reads only the slots of sparse rows' non-zeros.
        """
        if self.clips_features and isinstance(self.learner, SparseLearner):
            X = self._clip_stored_values(X, self.learner)
        if weights is not None:
            coefficients, intercept = weights
        elif self.config.rank == 0 and sparse.issparse(X):
            coefficients, intercept = self.get_weights(X.indices)
            if X.shape[0] == 1:
                return (X.data @ coefficients + intercept)[None]
            X = sparse.csr_array((X.data, np.arange(X.nnz), X.indptr), (X.shape[0], X.nnz))
        else:
            coefficients, intercept = self.get_weights()
        scores = X @ coefficients + intercept
        if self.clips_features and isinstance(self.learner, DenseLearner):
            block_size = batching.choose_block_size(X)
            for start in range(0, X.shape[0], block_size):
                block = conversion.to_dense(X[start : start + block_size])
                centered = self.centering.center_features(block)
                clipped = self.learner.clip_features(centered)
                if clipped is not centered:
                    offsets = self.centering.get_offsets(np.arange(X.shape[1]))
                    block = np.where(clipped == centered, block, offsets + clipped)
                    scores[start : start + block_size] = block @ coefficients + intercept
        return scores

    def _clip_stored_values(self, X: Any, learner: SparseLearner) -> Any:
        """Return `X` with its outliers clipped, or the same object if it has none."""
        rows = conversion.to_canonical_csr(X) if sparse.issparse(X) else X
        columns = rows.indices if sparse.issparse(X) else np.arange(X.shape[1])
        offsets = self.centering.get_offsets(columns) if len(self.centering.columns) else 0
        values, thresholds = finite.get_stored_values(rows), learner.get_thresholds(columns)
        if not (abs(values - offsets) > thresholds).any():
            return X
        values = np.clip(values, offsets - thresholds, offsets + thresholds)
        return (
            sparse.csr_array((values, columns, rows.indptr), X.shape)
            if sparse.issparse(X)
            else values
        )

    def set_weights(self, coefficients: np.ndarray, intercept: Any, columns: Any = None) -> None:
        """Set the coefficients of `columns`, or of all, and the intercept. Learning continues."""
        old_coefficients, old_intercept = self.get_weights(columns)
        differs = (old_coefficients != coefficients).reshape(len(old_coefficients), -1)
        changed = np.flatnonzero(differs.any(axis=1))
        if not len(changed) and np.array_equal(intercept, old_intercept):
            return
        self.freeze_centering()  # Relearning the buffered rows would discard the change.
        changed_columns = changed if columns is None else columns[changed]
        centered_intercept = self.learner.get_weights(changed_columns[:0])[1]
        if self.config.fit_intercept:
            changes = coefficients[changed] - old_coefficients[changed]
            offset_term = self.centering.get_offsets(changed_columns) @ changes
            centered_intercept = centered_intercept + (intercept - old_intercept) + offset_term
        self.learner.set_weights(changed_columns, coefficients[changed], centered_intercept)

    def set_horizon(self, horizon: int, is_stated: bool, objective: Objective) -> None:
        """Serve weights that suit `horizon` rows, and a calibrated quantile, from the next row on.

        `learn_rows` then returns the losses at that horizon if `is_stated`, and otherwise one row
        ahead.
        """
        calibrates = objective.loss.is_quantile and (
            self.config.fit_intercept or self.config.rank != 0
        )
        options = ServingOptions.select(horizon, calibrates, is_stated or horizon == 1)
        if options != self.learner.serving_options:
            if is_stated:
                self.learner.end_block()
            self.learner.set_serving(options)

    def get_horizon(self) -> int:
        options = self.learner.serving_options
        return options.horizon if options else 1

    def stop_serving(self) -> None:
        """Serve the optimizer's own weights, and discard the other candidates."""
        self.learner.set_serving(None)

    def set_tracking(self, track: bool) -> None:
        """Set `track`. If that is a change, it implies `stop_serving`."""
        if track != self.config.track:
            self.stop_serving()
            self.config = self.config._replace(track=track)
            self.learner.set_tracking(track)

    def resize(
        self, feature_count: int, output_shape: tuple[int, ...], rank: Any, objective: Objective
    ) -> None:
        """Add features or classes, and keep what was learned. `rank` may change from None to 0.

        While rows are buffered, it may also change back. `objective` is that of the new classes.
        """
        old = self.config
        self.config = old._replace(
            feature_count=feature_count, output_shape=output_shape, rank=rank
        )
        if rank == 0:
            self.centering = self.centering.drop_zero_offsets()
        if rank != old.rank:
            self.offset_review = self.offset_review and self._start_review()
        if self.warmup_buffer:
            X, y, sample_weight = self._concatenate_warmup_rows()
            X = sparse.csr_array(X)
            X = sparse.csr_array((X.data, X.indices, X.indptr), (len(y), feature_count))
            self.warmup_buffer = [(self._convert_rows(X), y, sample_weight)]
            self._relearn_warmup_rows(objective, reported_row=0)
            return
        if rank != old.rank:
            weights = np.arange(old.feature_count), *self.learner.get_weights()
            self._replace_learner(old._replace(rank=rank), weights)
        self.learner.resize(feature_count, output_shape)
        if output_shape and not old.output_shape:
            self._init_new_classes()

    def _init_new_classes(self) -> None:
        """Give the classes after a binary model's two the mean of their scores.

        With zero weights they would tie with the first class on all of its rows.
        """
        coefficients, intercept = self.learner.get_weights()
        columns = np.flatnonzero(coefficients.any(axis=1))
        weights = np.vstack([coefficients[columns], intercept])
        weights[:, 2:] = weights[:, :2].mean(axis=1, keepdims=True)
        self.learner.set_weights(columns, weights[:-1], weights[-1])

    def to_record(self) -> dict[str, Any]:
        """Return the model as dictionaries of plain arrays and numbers."""
        warmup_buffer = self.warmup_buffer
        if warmup_buffer:
            X, y, sample_weight = self._concatenate_warmup_rows()
            X = (X.data, X.indices, X.indptr) if sparse.issparse(X) else X
            warmup_buffer = [(X, y, sample_weight)]
        return {
            "config": dict(zip(_CONFIG_KEYS, self.config, strict=True)),
            "centering": dict(zip(_CENTERING_KEYS, self.centering, strict=True)),
            "warmup_buffer": warmup_buffer,
            "offset_review": self.offset_review and self.offset_review._asdict(),
            "clips_features": self.clips_features,
            "learner": self.learner.to_record(),
            "serving": self.learner.to_serving_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        model = cls(ModelConfig(*(record["config"][key] for key in _CONFIG_KEYS)))
        model.centering = Centering(*(record["centering"][key] for key in _CENTERING_KEYS))
        model.warmup_buffer = record["warmup_buffer"]
        if model.warmup_buffer and model.config.rank == 0:
            [(csr_parts, y, sample_weight)] = model.warmup_buffer
            X = sparse.csr_array(csr_parts, (len(y), model.config.feature_count))
            model.warmup_buffer = [(X, y, sample_weight)]
        if review := record.get("offset_review"):
            model.offset_review = OffsetReview(**review)
        model.clips_features = bool(record.get("clips_features"))
        model.learner.load_record(record["learner"])
        model.learner.load_serving_record(record["serving"])
        return model
