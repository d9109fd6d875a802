"""The result of a run over a panel."""

from typing import Any, NamedTuple

import jax
import numpy as np

from metagrad_optax.core.pickling import register_state


@register_state("panel.series")
class SeriesState(NamedTuple):
    """What one series needs to resume. In a panel, each array has a leading axis of series.

    Attributes:
        carry: The loop's carry before `pending_row`.
        pending_row: The last row learned. Its update is repeated with the next row's features.
        round_count: The number of rows learned, including `pending_row`.
        params: The parameters to predict with, after `pending_row`.
    """

    carry: Any
    pending_row: Any
    round_count: Any
    params: Any


@register_state("panel.result")
class PanelResult(NamedTuple):
    """A run of `run_panel` so far. The first axis of each array is the series.

    Attributes:
        losses: The loss in each row of the last call, before its update. It is NaN where the
            target is missing.
        predictions: As `Result.predictions`. A row with a missing target has one too, unless its
            features are missing.
        failed_rows: The row at which each series failed in the last call, or −1. From that row on
            its losses and predictions are NaN, and the series is left as it was before the call.
        end: The state of each series.
        horizon: The run's `horizon`.
        classes: As `Result.classes`.
        columns: As `Result.columns`.
    """

    losses: jax.Array
    predictions: jax.Array
    failed_rows: jax.Array
    end: SeriesState
    horizon: int
    classes: tuple | None
    columns: dict[int, tuple] | None

    @property
    def params(self) -> jax.Array:
        """The parameters of each series for its next round, or with a `horizon` for that many."""
        return self.end.params

    @property
    def rounds(self) -> jax.Array:
        """The number of rounds of each series, including those of earlier calls."""
        return self.end.round_count

    def find_failures(self) -> dict[int, int]:
        """Return the row at which each failed series failed, for the series on this host."""
        failures: dict[int, int] = {}
        for shard in jax.numpy.asarray(self.failed_rows).addressable_shards:
            rows, start = np.asarray(shard.data), shard.index[0].start or 0
            failures |= {start + int(i): int(rows[i]) for i in np.flatnonzero(rows >= 0)}
        return dict(sorted(failures.items()))
