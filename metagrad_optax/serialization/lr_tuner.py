"""Migrates the tuner's state from formats 1 and 2, and from `optax.adamw`.

The old tuner's rates determine the new prior. The moments and the average are kept, and the
displacement is measured from the point of resumption.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.lr_tuner import rates, scalar_learner
from metagrad_optax.algorithms.lr_tuner.normalization import StepStatistics
from metagrad_optax.algorithms.lr_tuner.step import TunerState
from metagrad_optax.serialization import records
from metagrad_optax.serialization.records import Record

_ADAM_FIELDS = {"count", "mu", "nu"}
_SCALAR_FIELDS = "first_rate", "rounds_tuned", "last_multiplier", "peak_multiplier"
# A run resumes at this fraction of its recorded rate. That rate omits the old limit on each step's
# length, and the loss responds sooner to a rate that is too high than to one that is too low.
_RATE_FRACTION = 0.2


def _is_adam_chain(record: Record) -> bool:
    return isinstance(record.get("0"), dict) and set(record["0"]) == _ADAM_FIELDS


def needs_upgrade(record: Record, like: Any) -> bool:
    """Returns whether `like` is a tuner's state, and `record` an old one or that of AdamW."""
    is_old = not record.keys().isdisjoint({"tuning", "displacement", "origin_placed"})
    return isinstance(like, TunerState) and (is_old or _is_adam_chain(record))


def upgrade(record: Record, like: TunerState) -> TunerState:
    """Returns the current state, whose `base_state` and `iterate_average` are still records."""
    if _is_adam_chain(record):
        return _upgrade_adamw(record, like)
    leaf_count = len(like.rate_state.last_rates)
    tuning = {name: _read_array(record, (), "tuning", name) for name in _SCALAR_FIELDS}
    log_scales, slope_count = (
        _read_scales(record, x, leaf_count) for x in ("log_scale", "slope_count")
    )
    base_state = record.get("base_state")
    # A rate was a first rate times a shared and a per-leaf scale.
    leaf_rates = tuning["first_rate"] * np.exp(np.clip(log_scales[0] + log_scales[1:], -20, 20))
    if "displacement" in record or "slope_norm" in record["tuning"]["scales"]:  # Format 1.
        slope_norm = _read_scales(record, "slope_norm", leaf_count)
        slope_rms = slope_norm / np.sqrt(np.maximum(slope_count, 1))
        base_state = _upgrade_format_1_base(record)
        leaf_rates *= tuning["peak_multiplier"]  # The schedule was not divided by its peak.
    else:
        slope_rms = _read_scales(record, "slope_size", leaf_count)

    is_constant = tuning["last_multiplier"] == tuning["peak_multiplier"]
    state = like._replace(
        base_state=base_state,
        iterate_average=record.get("iterate_average"),
        rate_state=like.rate_state._replace(
            last_rates=leaf_rates,
            step_count=tuning["rounds_tuned"],
            constant_step_count=tuning["rounds_tuned"] * is_constant,
            last_multiplier=tuning["last_multiplier"],
            peak_multiplier=tuning["peak_multiplier"],
        ),
    )
    return _match_rates(state, slope_count, slope_rms) if leaf_rates.any() else state


def _upgrade_adamw(record: Record, like: TunerState) -> TunerState:
    """Keeps the moments and their count. The tuner and any schedules start from step 0."""
    base_state = records.to_record(like.base_state)
    if not _is_adam_chain(base_state):
        raise records.make_mismatch_error("state", "Adam's moments", "those of another base")
    return like._replace(base_state=base_state | {"0": record["0"]})


def _get_field(record: Record, *names: str) -> Record:
    """Returns a nested field, or raises an error that names it."""
    for name in names:
        if not (isinstance(record, dict) and name in record):
            path = ".".join(["state", *names])
            raise records.make_mismatch_error(path, "nothing", "a field of the tuner")
        record = record[name]
    return record


def _read_array(record: Record, shape: tuple[int, ...], *names: str) -> Any:
    return records.check_shapes(_get_field(record, *names), shape, ".".join(["state", *names]))


def _read_scales(record: Record, name: str, leaf_count: int) -> Any:
    return _read_array(record, (1 + leaf_count,), "tuning", "scales", name)


def _upgrade_format_1_base(record: Record) -> Record:
    """`tune_learning_rate` chained its base with a limiter; `metagrad_adamw` nested its decay."""
    first = _get_field(record, "base_state", "0")
    second = record["base_state"].get("1")
    second = second if isinstance(second, dict) else {}
    is_adamw = isinstance(first, dict) and first.keys() & _ADAM_FIELDS
    return (
        {"0": first, "1": second.get("0")} if is_adamw and "typical_step" not in second else first
    )


def _match_rates(state: TunerState, slope_count: Any, slope_rms: Any) -> TunerState:
    """Caps the rate at the geometric mean of `last_rates`, and starts at `_RATE_FRACTION` of it."""
    sizes = [max(np.size(leaf), 1) for leaf in jax.tree.leaves(state.tuning_origin)]
    rate = np.exp(np.average(np.log(state.rate_state.last_rates), weights=sizes))
    points = jnp.zeros(1 + len(sizes)).at[0].set(rates.get_log_cap(state.rate_state))
    learners = scalar_learner.init(points)._replace(slope_count=slope_count, slope_rms=slope_rms)
    rate_state = state.rate_state._replace(learners=learners, weight_scale=jnp.ones(()))
    is_soap = state.recorded_extremes is not None  # No other base of these formats records them.
    unit_rate = rates.compute_rates(rate_state, state.iterate_average is not None, not is_soap)[0]
    learners = learners._replace(
        slave_points=learners.slave_points.at[0].add(np.log(_RATE_FRACTION))
    )
    return state._replace(
        rate_state=rate_state._replace(learners=learners, weight_scale=rate / unit_rate),
        step_statistics=state.step_statistics and StepStatistics(-jnp.ones(()), jnp.zeros(())),
    )
