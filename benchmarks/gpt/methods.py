"""The optimizers that the benchmark compares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import metagrad_optax as mg

WARMUP_FRACTION = 0.05
# The usual GPT recipe. Adam's default of 0.999 is less stable on transformers.
ADAM_B2, DEFAULT_WEIGHT_DECAY = 0.95, 0.1
# Scales Muon's updates to the size of Adam's, so that one learning rate suits both.
MUON_UPDATE_RMS = 0.2


class Method(NamedTuple):
    """An optimizer, built as `build(schedule, **hyperparameters)` from a schedule that peaks at 1.

    `swept` names its hyperparameters in the order of their sweeps. Their values are traced.
    """

    build: Callable[..., optax.GradientTransformation]
    swept: tuple[str, ...] = ()


def build_schedule(step_count: int) -> optax.Schedule:
    """Return a linear warm-up to 1 followed by a linear decay. No step has a rate of zero."""
    warmup_steps = max(1, round(WARMUP_FRACTION * step_count))
    warmup = optax.linear_schedule(1 / (warmup_steps + 1), 1.0, warmup_steps)
    decay = optax.linear_schedule(1.0, 0.0, step_count - warmup_steps)
    return optax.join_schedules([warmup, decay], [warmup_steps])


def select_matrices(params: optax.Params) -> Any:
    """Return the weight-decay mask, which excludes biases and normalisation parameters."""
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def get_muon_dimension_numbers(params: optax.Params) -> Any:
    """Assign every attention and MLP kernel to Muon, and all other leaves to Adam."""
    return jax.tree.map_with_path(
        lambda path, _: optax.contrib.MuonDimensionNumbers() if path[-1].key == "kernel" else None,
        params,
    )


def build_adamw(schedule: optax.Schedule, rate: Any) -> optax.GradientTransformation:
    return optax.adamw(
        lambda count: rate * schedule(count),
        b2=ADAM_B2,
        weight_decay=DEFAULT_WEIGHT_DECAY,
        mask=select_matrices,
    )


def build_muon(
    schedule: optax.Schedule, rate: Any, weight_decay: Any
) -> optax.GradientTransformation:
    return optax.contrib.muon(
        lambda count: rate * schedule(count),
        weight_decay=weight_decay,
        adam_b2=ADAM_B2,
        muon_weight_dimension_numbers=get_muon_dimension_numbers,
        consistent_rms=MUON_UPDATE_RMS,
    )


METHODS = {
    "adamw": Method(build_adamw, ("rate",)),
    "muon": Method(build_muon, ("rate", "weight_decay")),
    "prodigy": Method(optax.contrib.prodigy),
    "metagrad_adamw": Method(mg.metagrad_adamw),
    "metagrad_muon": Method(lambda schedule: mg.metagrad_muon()),
}


def get_initial_hyperparameters(name: str, initial_rate: float) -> dict[str, float]:
    """Return the values from which the sweeps of method `name` start."""
    values = {"rate": initial_rate, "weight_decay": DEFAULT_WEIGHT_DECAY}
    return {key: values[key] for key in METHODS[name].swept}
