"""Implements `fit` as passes of the online learner over the rows, with its stopping rules."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from metagrad_optax.linear_model.model import LinearModel
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.sklearn import overfitting
from metagrad_optax.sklearn.batch_objective import BatchObjective, Minimum
from metagrad_optax.sklearn.validation import warn_caller
from metagrad_optax.streaming import conversion
from metagrad_optax.streaming.errors import DivergenceError

# Rows are gathered in their order about this many elements at a time, so that no copy is large.
CHUNK_ELEMENTS, MIN_CHUNK_ROWS = 2**18, 256

# The learner restarts each time that a pass's loss has fallen by this factor. Its scales and its
# curvature come from errors that no longer occur, and would slow every later pass.
RESTART_LOSS_RATIO = 16.0

# With a penalty, the objective should end within 1% of its minimum. The target is slightly lower,
# since the minimum is an estimate.
TOLERANCE, TARGET_GAP = 0.01, 0.008
MAX_PASSES = 4096
# From this many passes on, `fit` also stops if doubling them left this fraction of the gap or more.
MIN_PASSES_BEFORE_STALL, STALLED_GAP_RATIO = 64, 0.9

# Without a penalty, a regression also runs to its minimum if its signal is clear: if its
# coefficients gain this many times what they would on pure noise. That ratio is the F statistic.
MIN_SIGNAL_RATIO = 5.0
# A relative gap g on n rows changes the test loss by about √(g/n), so g is at most this times n.
TARGET_GAP_PER_ROW = 2e-6
# The minimum may be 0, so this fraction of the loss with no coefficients is added to the target.
NOISE_FREE_GAP = 1e-10
# It makes at most `MAX_TRIAL_PASSES` passes, or more as long as they total at most this many rows.
MAX_REPEATED_ROWS = 2**16
# A minimum overfits if its validation loss exceeds a trial run's by this many standard errors.
# With fewer rows than this, the standard error is too uncertain, and a regression with a weak
# signal instead stops at a gap that depends on F.
OVERFITTING_STANDARD_ERRORS, MIN_ROWS_TO_VALIDATE_MINIMUM = 2.0, 150

# Otherwise, a trial run holds out one row in this many for validation.
VALIDATION_FOLD_COUNT, MIN_VALIDATION_ROWS = 5, 2
# It stops after this many consecutive passes have not cut the validation loss by this fraction.
MAX_PASSES_WITHOUT_IMPROVEMENT, MIN_IMPROVEMENT, MAX_TRIAL_PASSES = 2, 0.002, 100
# With this many rows per weight, a second pass cannot overfit, and its mean has less variance than
# the end of the first. With fewer, more passes must beat one by this many standard errors.
LARGE_SAMPLE_ROWS_PER_WEIGHT, MIN_STANDARD_ERRORS = 50, 3.0


class TrainingData(NamedTuple):
    """The validated data of one call. `rows` are the indices whose sample weight is not zero."""

    X: Any
    y: np.ndarray
    sample_weight: np.ndarray
    rows: np.ndarray
    objective: Objective

    def make_batch_objective(self, rows: np.ndarray) -> BatchObjective:
        X = self.X if len(rows) == len(self.y) else self.X[rows]
        return BatchObjective(X, self.y[rows], self.sample_weight[rows], self.objective)


class TrialResult(NamedTuple):
    pass_count: int
    minimum_overfits: bool


class PassSchedule(NamedTuple):
    """The order of the rows in each pass, and the progress callback."""

    rng: Any
    report_progress: Callable[[int], Any]
    shuffle: bool = False

    def run_pass(self, model: LinearModel, data: TrainingData) -> float:
        order = self.rng.permutation(data.rows) if self.shuffle else data.rows
        return _learn_rows(model, data, order, self.report_progress)


def _learn_rows(
    model: LinearModel, data: TrainingData, order: np.ndarray, report_progress: Callable[[int], Any]
) -> float:
    """Learn the rows in `order`, and return the sum of their weighted losses."""
    X, loss_sum = data.X, 0.0
    row_length = X.nnz // X.shape[0] if sparse.issparse(X) else X.shape[1]
    row_elements = (row_length + 1) * math.prod(model.config.output_shape)
    chunk_size = max(CHUNK_ELEMENTS // row_elements, MIN_CHUNK_ROWS)
    for start in range(0, len(order), chunk_size):
        rows = order[start : start + chunk_size]
        chunk = X if X.shape[0] == 1 else X[rows], data.y[rows], data.sample_weight[rows]
        try:
            loss_sum += model.learn_rows(*chunk, data.objective).sum()
        except DivergenceError as error:
            raise DivergenceError(int(rows[error.row])) from None
        report_progress(len(rows))
    return loss_sum


def _iterate_later_passes(
    model: LinearModel, data: TrainingData, schedule: PassSchedule, first_loss: float
) -> Iterator[int]:
    """Run passes 2, 3, ... and yield the count after each. The model's average is the last pass's.

    These passes do not track, since repeated rows do not drift, however they are sorted.
    """
    model.freeze_centering()
    model.stop_serving()
    model.set_tracking(False)
    for pass_count in itertools.count(2):
        model.learner.reset_average()
        loss = schedule.run_pass(model, data)
        yield pass_count
        # The loss of separable classes falls for ever, and calls for no larger steps.
        if RESTART_LOSS_RATIO * loss < first_loss and not data.objective.loss.is_classification:
            model.restart_learner()
            first_loss = loss


def fit_model(
    model: LinearModel, data: TrainingData, pass_count: int | None, schedule: PassSchedule
) -> tuple[float, int]:
    """Return the summed loss of the first pass, whose rows were unseen, and the pass count."""
    run_trial = None
    if pass_count is None and not data.objective.alpha:
        trial_schedule = schedule._replace(rng=copy.deepcopy(schedule.rng))
        run_trial = functools.partial(_run_trial, model.copy(), data, trial_schedule)
    loss_sum, track = schedule.run_pass(model, data), model.config.track
    later_passes = _iterate_later_passes(model, data, schedule, loss_sum)
    if run_trial:
        pass_count = _run_unpenalized(model, data, later_passes, run_trial)
    elif pass_count is None:
        pass_count = _run_penalized(model, data, later_passes)
    else:
        _run_passes(later_passes, pass_count)
    if pass_count > 1:
        # The mean over a pass is free of the noise of single rows, and of their order.
        X = data.X
        columns = conversion.find_unique_indices(X.indices) if sparse.issparse(X) else None
        average = model.get_weights(columns, average=True)
        model.set_tracking(track)
        model.set_weights(*average, columns)
    return loss_sum, pass_count


def _is_stalled(gaps: list[float]) -> bool:
    half = len(gaps) // 2
    return len(gaps) >= MIN_PASSES_BEFORE_STALL and (
        min(gaps[half:]) > STALLED_GAP_RATIO * min(gaps[half // 2 : half])
    )


def _run_passes(later_passes: Iterator[int], pass_count: int) -> int:
    """Run passes 2 to `pass_count`, and return `pass_count`."""
    return max(itertools.islice(later_passes, pass_count - 1), default=1)


def _run_until_converged(
    model: LinearModel,
    batch: BatchObjective,
    later_passes: Iterator[int],
    minimum: float,
    target_gap: float,
    pass_range: tuple[int, int],
) -> list[float]:
    """Run passes until the objective is near `minimum`. Return the gap after each, from pass 1."""
    gaps = [batch.compute_value(*model.get_weights(batch.columns)) - minimum]
    while len(gaps) < pass_range[0] or (
        gaps[-1] > target_gap and len(gaps) < pass_range[1] and not _is_stalled(gaps)
    ):
        next(later_passes)
        gaps.append(batch.compute_value(*model.get_weights(batch.columns, average=True)) - minimum)
    return gaps


def _estimate_minimum(model: LinearModel, batch: BatchObjective) -> Minimum:
    return batch.estimate_minimum(*model.get_weights(batch.columns), model.config.fit_intercept)


def _run_penalized(model: LinearModel, data: TrainingData, later_passes: Iterator[int]) -> int:
    """Run more passes until the penalised objective is near its minimum. Return the pass count."""
    batch = data.make_batch_objective(data.rows)
    minimum = _estimate_minimum(model, batch).value
    limits = TARGET_GAP * minimum, (1, MAX_PASSES)
    gaps = _run_until_converged(model, batch, later_passes, minimum, *limits)
    if gaps[-1] > TOLERANCE * minimum:
        warn_caller(
            f"After {len(gaps)} passes the objective is still {gaps[-1] / minimum:.1%} above its "
            "minimum. Raise `alpha`, set `shuffle=True`, or set `max_iter` to a number of passes.",
            ConvergenceWarning,
        )
    return len(gaps)


def _run_unpenalized(
    model: LinearModel,
    data: TrainingData,
    later_passes: Iterator[int],
    run_trial: Callable[[bool], TrialResult],
) -> int:
    """Run to the minimum if the signal is clear, and otherwise stop before it overfits."""
    weight_count = data.X.shape[1] + model.config.fit_intercept
    row_count = data.sample_weight.sum() ** 2 / (data.sample_weight**2).sum()  # Kish's size.
    degrees_of_freedom = row_count - weight_count
    # Separable classes have no minimum, and too many weights have one that only fits the noise.
    # With too few rows to tell by any test, a regression is expected to pass through them.
    if data.objective.loss.is_classification or (degrees_of_freedom < 1 and _can_validate(data)):
        return _run_passes(later_passes, run_trial(False).pass_count)
    batch = data.make_batch_objective(data.rows)
    minimum = _estimate_minimum(model, batch)
    null_value = batch.estimate_null_value(minimum, model.config.fit_intercept)
    noise_gain = data.X.shape[1] * minimum.value / max(degrees_of_freedom, 1)
    gain = null_value - minimum.value
    is_clear = degrees_of_freedom < 1 or gain >= MIN_SIGNAL_RATIO * noise_gain
    is_large_sample = row_count >= LARGE_SAMPLE_ROWS_PER_WEIGHT * weight_count
    if row_count >= MIN_ROWS_TO_VALIDATE_MINIMUM and not (is_clear and is_large_sample):
        pass_count, minimum_overfits = run_trial(is_clear)
        if minimum_overfits or not is_clear:
            return _run_passes(later_passes, pass_count)
    max_passes = np.clip(MAX_REPEATED_ROWS // len(data.rows), MAX_TRIAL_PASSES, MAX_PASSES)
    relative_gap = min(TARGET_GAP, TARGET_GAP_PER_ROW * row_count)
    target_gap = relative_gap * minimum.value + NOISE_FREE_GAP * null_value
    if not is_clear:  # The gap of James and Stein's estimator, which shrinks by 1/F.
        target_gap = noise_gain**2 / max(gain, noise_gain)
    limits = target_gap, (2 if is_clear else 1, max_passes)
    return len(_run_until_converged(model, batch, later_passes, minimum.value, *limits))


def _can_validate(data: TrainingData) -> bool:
    return len(data.rows) >= MIN_VALIDATION_ROWS * VALIDATION_FOLD_COUNT


def _run_trial(
    model: LinearModel, data: TrainingData, schedule: PassSchedule, checks_minimum: bool
) -> TrialResult:
    """Train `model` on all but some validation rows, until its loss on those stops falling."""
    if not _can_validate(data):
        return TrialResult(1, False)
    shuffled = schedule.rng.permutation(data.rows)
    validation_count = len(data.rows) // VALIDATION_FOLD_COUNT
    batch = data.make_batch_objective(np.sort(shuffled[:validation_count]))
    compute_losses = functools.partial(overfitting.compute_smoothed_losses, batch)
    data = data._replace(rows=np.sort(shuffled[validation_count:]))
    loss_sum = schedule.run_pass(model, data)
    first_losses = best_losses = compute_losses(*model.get_weights(batch.columns))
    weight_count = (len(batch.columns) + 1) * math.prod(model.config.output_shape)
    best_count, is_large_sample = 1, len(data.rows) >= LARGE_SAMPLE_ROWS_PER_WEIGHT * weight_count
    for pass_count in _iterate_later_passes(model, data, schedule, loss_sum):
        losses = compute_losses(*model.get_weights(batch.columns, average=True))
        # In a large sample, a second pass need only do about as well as the first.
        max_ratio = 1 + TOLERANCE if is_large_sample and pass_count == 2 else 1 - MIN_IMPROVEMENT
        if losses.sum() < max_ratio * best_losses.sum():
            best_losses, best_count = losses, pass_count
        if pass_count >= min(best_count + MAX_PASSES_WITHOUT_IMPROVEMENT, MAX_TRIAL_PASSES):
            break
    if checks_minimum:
        training = data.make_batch_objective(data.rows)
        losses = overfitting.validate_minimum(_estimate_minimum(model, training), training, batch)
        if overfitting.is_significant(losses - best_losses, OVERFITTING_STANDARD_ERRORS):
            return TrialResult(best_count, True)
    is_significant = overfitting.is_significant(first_losses - best_losses, MIN_STANDARD_ERRORS)
    return TrialResult(best_count if is_large_sample or is_significant else 1, False)
