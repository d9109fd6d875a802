"""The configuration of each of the package's optimizers for a linear task."""

from typing import Any

import numpy as np
import optax

import metagrad_optax as mg
from benchmarks.tasks import LinearTask

SKETCH_RANK = 10


def drop_extra_args(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return `tx` without extra arguments, so that the runners pass it no loss and no features."""
    return optax.GradientTransformation(tx.init, tx.update)


GRADIENTS_ONLY = drop_extra_args(mg.metagrad())


def get_paper_settings(task: LinearTask) -> tuple[float, float, float, float]:
    """Return the paper's settings, which depend on the best fixed weights.

    They are the prediction bound and σ of the full and sketch variants, then the box's half-width
    and σ of the coordinate variant.
    """
    reference = task.reference
    max_weight = reference["u_norm_inf"]
    return 3 * reference["max_prediction"], reference["u_norm2"], 3 * max_weight, max_weight


def build_paper_variants(task: LinearTask) -> dict[str, Any]:
    prediction_bound, sigma, half_width, coordinate_sigma = get_paper_settings(task)
    return {
        "full": mg.metagrad_full(mg.PredictionBound(prediction_bound), sigma),
        "sketch": mg.metagrad_sketch(mg.PredictionBound(prediction_bound), sigma, SKETCH_RANK),
        "coordinate": mg.metagrad_coordinate(mg.Box(-half_width, half_width), coordinate_sigma),
    }


def measure_regret(tx: Any, task: LinearTask, dtype: Any = np.float32) -> float:
    return task.compute_regret(mg.run_linear(tx, task.X.astype(dtype), task.y, task.loss).losses)
