"""Divides a stream into blocks of `horizon` rows, and sets the memory of the statistics on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core.pickling import register_state

# The memory is this fraction of the rows so far, so that an untrained model's errors are forgotten.
MEMORY_FRACTION = 0.25
# It stops growing at this many blocks or this many rows, whichever is longer.
MAX_MEMORY_BLOCKS, MAX_MEMORY_ROWS = 64, 4096
# Row counts are int32. A longer horizon is equivalent to this one.
MAX_HORIZON = 2**30


class ServingOptions(NamedTuple):
    """How a learner serves a mixture.

    Attributes:
        horizon: The number of rows that are predicted before their labels arrive.
        calibrates: Whether to calibrate a quantile.
        logs_served_loss: Whether a row's logged loss is that of the weights served at the start of
            its block. Otherwise it is that of the optimizer's parameters, one row ahead.
    """

    horizon: int
    calibrates: bool
    logs_served_loss: bool = True

    @classmethod
    def select(
        cls, horizon: int, calibrates: bool, logs_served_loss: bool = True
    ) -> "ServingOptions | None":
        """Return the options, or None if the optimizer's own parameters are the ones to serve."""
        if horizon == 1 and not calibrates:
            return None
        return cls(int(horizon), bool(calibrates), bool(logs_served_loss))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ServingOptions":
        flags = (bool(record[name]) for name in ("calibrates", "logs_served_loss"))
        return cls(int(record["horizon"]), *flags)


@register_state("serving.schedule")
class Schedule(NamedTuple):
    """The position in the stream.

    Attributes:
        horizon: The number of rows in a block.
        block_rows_left: The rows until the served weights are next replaced.
        frozen_rows_left: The rows until the candidates are next frozen. That happens at the start
            of each block, and also within one while `memory` is shorter than a block.
        block_count: The number of blocks so far, with a fraction for the current one.
        memory: The number of recent rows that a running mean covers.
    """

    horizon: Any
    block_rows_left: Any
    frozen_rows_left: Any
    block_count: Any
    memory: Any

    def get_step_size(self, memory_factor: float = 1.0) -> jax.Array:
        """Return the step size of a running mean over `memory_factor` times the memory."""
        return 1 / jnp.maximum(memory_factor * self.memory, 1)

    def get_block_step_size(self, block_count: float, extra_rows: float = 0.0) -> jax.Array:
        """Return the step size of a running mean over `block_count` blocks, or all rows so far."""
        row_count = block_count * self.horizon.astype(self.memory.dtype) + extra_rows
        return jnp.maximum(1 / row_count, self.get_step_size(1 / MEMORY_FRACTION))


def check_horizon(horizon: Any, is_optional: bool = False) -> None:
    """Raise ValueError unless `horizon` is a positive integer, or None if that is optional."""
    is_integer = isinstance(horizon, int | np.integer) and not isinstance(horizon, bool)
    if not ((is_integer and horizon >= 1) or (is_optional and horizon is None)):
        raise ValueError(
            f"`horizon` must be a positive integer{' or None' * is_optional}, got {horizon!r}. "
            "Pass the number of rows that are predicted before their labels arrive."
        )


def convert_horizon(horizon: int) -> np.int32:
    """Return `horizon` as the value of `Schedule.horizon`."""
    return np.int32(min(horizon, MAX_HORIZON))


def init(horizon: int, dtype: Any) -> Schedule:
    no_rows, zero = jnp.zeros((), jnp.int32), jnp.zeros((), dtype)
    return Schedule(jnp.asarray(convert_horizon(horizon)), no_rows, no_rows, zero, zero)


def set_horizon(schedule: Schedule, horizon: int) -> Schedule:
    """Return the schedule for `horizon`. If that is a change, the next row starts a block."""
    new_horizon = jnp.full_like(schedule.horizon, convert_horizon(horizon))
    block_rows_left = jnp.where(new_horizon == schedule.horizon, schedule.block_rows_left, 0)
    return schedule._replace(horizon=new_horizon, block_rows_left=block_rows_left)


def clear_memory(schedule: Schedule) -> Schedule:
    """Return the schedule in which the next row freezes the candidates and replaces every mean."""
    no_rows, zero = jnp.zeros_like(schedule.frozen_rows_left), jnp.zeros_like(schedule.memory)
    return schedule._replace(frozen_rows_left=no_rows, block_count=zero, memory=zero)


def start_row(schedule: Schedule) -> tuple[Schedule, jax.Array, jax.Array]:
    """Return the schedule, whether the row starts a block, and whether it freezes candidates."""
    horizon, block_rows_left, frozen_rows_left, _, memory = schedule
    starts_block = block_rows_left == 0
    freezes = starts_block | (frozen_rows_left == 0)
    block_rows_left = jnp.where(starts_block, horizon, jnp.minimum(block_rows_left, horizon))
    frozen_rows_left = jnp.where(freezes, memory.astype(jnp.int32) + 1, frozen_rows_left)
    schedule = schedule._replace(
        block_rows_left=block_rows_left,
        frozen_rows_left=jnp.minimum(frozen_rows_left, block_rows_left),
    )
    return schedule, starts_block, freezes


def count_row(schedule: Schedule) -> Schedule:
    """Return the schedule after one more row."""
    horizon = schedule.horizon.astype(schedule.memory.dtype)
    block_count = schedule.block_count + 1 / horizon
    # The first limit applies after the horizon has shrunk: a few long blocks are little evidence.
    max_memory = jnp.minimum(
        MEMORY_FRACTION * block_count * horizon,
        jnp.maximum(MAX_MEMORY_BLOCKS * horizon, MAX_MEMORY_ROWS),
    )
    return Schedule(
        schedule.horizon,
        schedule.block_rows_left - 1,
        schedule.frozen_rows_left - 1,
        block_count,
        jnp.minimum(schedule.memory + MEMORY_FRACTION, max_memory),
    )
