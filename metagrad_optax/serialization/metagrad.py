"""Migrates the state of `metagrad()` from format 1.

Format 1 had two families of slaves on lines, with the Σ of the current stationary families. Its
master's point becomes the origin, and the scales and each Σ are kept.

The master keeps its weights on those families. The tracking families start with almost none, since
their steps would be far too large for a run that has converged. Given losses and features, the
master instead restarts from its prior, which is centred on the Newton step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import mixture
from metagrad_optax.algorithms.metagrad.coupled import (
    MAX_FULL_SIZE,
    WIDE_PRIOR,
    CoupledFamilies,
    CoupledState,
)
from metagrad_optax.algorithms.metagrad.feature_scaling import ScalingState
from metagrad_optax.algorithms.metagrad.flat import FlatLearnerState
from metagrad_optax.algorithms.metagrad.gradient_scaling import GradientStatistics
from metagrad_optax.algorithms.metagrad.loss_model import NEWTON_RADIUS, LossStatistics
from metagrad_optax.preconditioners.base import CurvatureState
from metagrad_optax.serialization import metagrad_format_2, records
from metagrad_optax.serialization.fields import pad_with_identity, rename_fields
from metagrad_optax.serialization.records import Record
from metagrad_optax.wrappers.transformation import WrapperState

# In format 1: the radii relative to the central one, the narrow family's prior width, and the
# number of rows of the default sketch.
RADII, NARROW_WIDTH, DEFAULT_SKETCH_ROWS = 4.0 ** np.arange(-6, 10), 0.25, 63
# A step of the same radius and Σ is now up to this many times as long: the ratio of the wide
# family's squared prior widths.
STEP_RATIO = (WIDE_PRIOR.prior_width / 1.5) ** 2


def needs_upgrade(record: Record, like: Any) -> bool:
    """Returns whether `record` is a format 1 state and `like` a state that it can migrate to."""
    if not (isinstance(like, WrapperState) and isinstance(like.learner, FlatLearnerState)):
        return False
    learner, curvature = record.get("learner"), like.learner.leaf_state.curvature
    has_old_fields = isinstance(learner, dict) and ("window" in learner or "units" in learner)
    return has_old_fields and isinstance(curvature, CoupledState)


def _get_expected_shapes(record: Record, like: WrapperState) -> Record:
    """Returns the shape of each field that format 1 had for the options of `like`."""
    vector = like.origin.shape
    stationary = like.learner.leaf_state.curvature.stationary
    curvature = jax.tree.map(np.shape, stationary)._asdict()
    is_sketch = bool(curvature["sketch_basis"])
    curvature["factors"] = (2, *(stationary.factors[0].shape if is_sketch else 2 * vector))
    saved_shapes = map(np.shape, jax.tree.leaves(record["learner"].get("curvature")))
    rows = DEFAULT_SKETCH_ROWS
    is_wide_sketch = like.origin.size > MAX_FULL_SIZE and is_sketch
    if is_wide_sketch and any(shape[-2:] == (rows, rows) for shape in saved_shapes):
        curvature |= {"factors": (2, rows, rows), "sketch_rows": (rows, rows)}
        curvature |= {"sketch_basis": (rows, *vector)}
    units = {"coordinate_scales": vector, "scale_evidence": vector}
    learner = {
        "units": units | {"slope_scale": (), "loss_scale": ()},
        "window": {"weights": (2, len(RADII)), "central_radius": (), "haste": ()},
        "slave_lines": (2, 2, *vector),
        "curvature": curvature,
        "outward": None if like.learner.constraint_normal is None else vector,
    }
    centre = None if like.domain_centre is None else vector
    return {
        "learner": learner,
        "origin": vector,
        "expected_params": vector,
        "domain_centre": centre,
    }


def _check_record(record: Record, like: WrapperState) -> Record:
    """Returns `record` as NumPy arrays, or raises a ValueError that names a damaged field."""
    learner = record["learner"]
    if isinstance(learner.get("curvature"), dict):
        learner = learner | {"curvature": rename_fields("curvature", learner["curvature"])}
    record = record | {"learner": learner}
    return records.check_shapes(record, _get_expected_shapes(record, like))


def _compute_scales(units: Record) -> np.ndarray:
    """Returns what the slaves' points were divided by to give parameters."""
    scales, evidence = units["coordinate_scales"], units["scale_evidence"]
    maximum = scales.max() or 1
    scales = np.where(scales > 0, scales, maximum)
    return np.maximum(scales, maximum * np.exp(-evidence)) if evidence.any() else scales


def _pad_sketch(curvature: Record, like: CurvatureState) -> Record:
    """Returns the same Σ with as many sketch rows as `like`, which may be more."""
    rows, new_rows = curvature["factors"].shape[-1], len(like.factors[0])
    if rows >= new_rows or not like.sketch_basis.ndim:
        return curvature
    return curvature | {
        "factors": pad_with_identity(curvature["factors"], new_rows),
        "sketch_basis": np.pad(curvature["sketch_basis"], ((0, new_rows - rows), (0, 0))),
        "sketch_rows": np.pad(curvature["sketch_rows"], (0, new_rows - rows)),
    }


def _estimate_curvature_sum(curvature: Record) -> float:
    """Returns the sum of the rounds' curvatures, which the narrow family's Σ⁻¹ accumulated."""
    precision = np.linalg.svd(curvature["factors"][1], compute_uv=False) ** -2.0
    if curvature["diagonal_root"].ndim:
        precision = precision * np.mean(curvature["diagonal_root"] ** -2.0)
    return float(np.ceil(np.mean(precision - 1) / NARROW_WIDTH**2)) + 2


def _migrate_mixture(weights: np.ndarray, like: Any, round_count: float) -> Any:
    """Returns a master with the old `weights`, and elsewhere what fixed share would have left."""
    prior = np.asarray(like.slave_weights, float)
    new_weights = prior * mixture.HEURISTIC_PRIOR.fixed_share / round_count
    new_weights[:2, np.isin(mixture.RADII, RADII)] += weights / weights.sum()
    new_weights /= new_weights.sum()
    families = CoupledFamilies(MAX_FULL_SIZE, track=len(prior) > 2).members
    return mixture.build_state(
        families, jnp.asarray(new_weights, like.slave_weights.dtype), like.squared_regret_sums
    )


def _migrate_global_state(learner: Record, like: Any) -> Any:
    units, curvature_sum = learner["units"], _estimate_curvature_sum(learner["curvature"])
    # Format 1 did not count rounds, but each added at most about 1 to both of these.
    round_count = max(curvature_sum, float(np.ceil(units["scale_evidence"].max())))
    has_losses = units["loss_scale"] > 0 and not units["scale_evidence"].any()  # With features.
    slope = float(units["slope_scale"])
    loss = float(units["loss_scale"]) if has_losses else slope
    radius, mixture_state = NEWTON_RADIUS, like.mixture
    if not has_losses:
        radius = float(learner["window"]["central_radius"]) * slope / loss / STEP_RATIO
        mixture_state = _migrate_mixture(learner["window"]["weights"], like.mixture, round_count)
    statistics = np.array([round_count, slope, loss, loss / slope, not has_losses])
    # The old scales already include any floor, so the new floor is set to decay.
    state = like._replace(
        loss_statistics=LossStatistics(*statistics),
        mixture=mixture_state,
        initial_radius=np.array(radius),
        started_at_zero=np.array(1),
        curvature_sum=np.array(curvature_sum),
    )
    return metagrad_format_2.fill_new_fields(state)


def _migrate_scaling(units: Record, scales: Any, like: Any, round_count: Any) -> Any:
    """Returns the leaf state with the old `scales`.

    Without features they were the largest gradients, far above the recent ones, so the root mean
    square is left to be initialised. Otherwise it would soon be reset, and the scales with it.
    """
    zeros, has_features = 0 * scales, not units["scale_evidence"].any()
    rms, max_magnitudes = (scales, zeros) if has_features else (zeros, scales)
    return like._replace(
        scaling=ScalingState(
            rms, metagrad_format_2.limit_counts((scales > 0) * round_count), scales
        ),
        gradient_statistics=GradientStatistics(
            max_magnitudes, zeros, zeros + metagrad_format_2.FLOOR_DECAY * round_count
        ),
    )


def upgrade(record: Record, like: WrapperState) -> Any:
    """Returns the current state's fields for a format 1 `record`."""
    record = _check_record(record, like)
    learner, (global_state, leaf, normal) = record["learner"], like.learner
    units, window = learner["units"], learner["window"]

    tilted_weights = window["weights"].astype(float) / RADII
    tilted_weights /= tilted_weights.sum()
    radii, scales = window["central_radius"] * RADII, _compute_scales(units)
    basis = np.c_[np.ones_like(radii), radii]
    offset = np.einsum("fk,kl,fld->d", tilted_weights, basis, learner["slave_lines"])
    # With a domain, that point may lie outside it. The point played is then the better origin.
    origin = record["origin"] + offset / scales if normal is None else record["expected_params"]

    if units["slope_scale"] > 0:
        global_state = _migrate_global_state(learner, global_state)
        seen_scales = np.where(units["coordinate_scales"] > 0, scales, 0)
        leaf = _migrate_scaling(units, seen_scales, leaf, global_state.loss_statistics.round_count)

    stationary = _pad_sketch(learner["curvature"], leaf.curvature.stationary)
    leaf = leaf._replace(curvature=leaf.curvature._replace(stationary=stationary))
    return record | {"learner": FlatLearnerState(global_state, leaf, normal), "origin": origin}
