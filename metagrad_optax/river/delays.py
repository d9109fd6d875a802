"""Infers the horizon from the number of predictions between a row's own and its label."""

import collections
import functools
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

# The number of predictions that are logged. An older row's label is assumed to be in order.
LOG_CAPACITY = 1024
# The mean delay covers this many horizons, plus this many labels.
MEMORY_HORIZONS, MEMORY_LABELS = 4, 16
# With more unlabelled predictions than this multiple of the longest run, labels are being skipped.
MAX_BACKLOG_RATIO = 4


@functools.lru_cache(2**14, typed=True)
def _hash_key(key: Hashable) -> int:
    """Return a hash that, unlike a string's own, is the same in every process."""
    return zlib.crc32(repr(key).encode(errors="backslashreplace"))


def compute_fingerprint(x: Mapping) -> int:
    """Return a hash of a valid row that does not depend on the order of its keys."""
    return hash(frozenset(zip(map(_hash_key, x), map(float, x.values()), strict=True)))


class PredictionLog:
    """The fingerprints of the latest predictions, newest first, and the number of all of them."""

    def __init__(self, fingerprints: Iterable[int] = (), count: int = 0) -> None:
        self.fingerprints, self.count = collections.deque(fingerprints, LOG_CAPACITY), count

    def add_row(self, x: Mapping) -> None:
        self.fingerprints.appendleft(compute_fingerprint(x))
        self.count += 1


class DelayEstimate(NamedTuple):
    """The delays of the labels so far. Positions count the predictions.

    Attributes:
        mean_delay: The running mean of the predictions between a row's own and its label.
        label_count: The number of labels.
        next_position: The position after that of the last label's prediction.
        is_in_order: Whether the last label was that of the prediction after the one before.
        last_count: The number of predictions at the last label.
        longest_run: The most predictions that were made with no label between them.
    """

    mean_delay: float = 0.0
    label_count: int = 0
    next_position: int = 0
    is_in_order: bool = True
    last_count: int = 0
    longest_run: int = 0

    def get_horizon(self) -> int:
        """Return the size of a block that is predicted and then learned with this mean delay."""
        return round(2 * self.mean_delay) + 1

    def add_label(self, x: Mapping, log: PredictionLog) -> "DelayEstimate":
        """Return the estimate after the label of the row `x`."""
        longest_run = max(self.longest_run, log.count - self.last_count)
        backlog = log.count - 1 - self.next_position
        # Labels that arrive in order keep the backlog near the run of predictions that built it.
        in_order_delay = backlog if 0 <= backlog < MAX_BACKLOG_RATIO * longest_run else None
        delay = self._find_delay(compute_fingerprint(x), log, in_order_delay)
        memory = min(self.label_count + 1, MEMORY_HORIZONS * self.get_horizon() + MEMORY_LABELS)
        return DelayEstimate(
            mean_delay=self.mean_delay + ((delay or 0) - self.mean_delay) / memory,
            label_count=self.label_count + 1,
            next_position=self.next_position if delay is None else log.count - delay,
            is_in_order=delay in (backlog, None),
            last_count=log.count,
            longest_run=longest_run,
        )

    def _find_delay(
        self, fingerprint: int, log: PredictionLog, in_order_delay: int | None
    ) -> int | None:
        """Return the number of predictions since that of this row, or None if it had none.

        Among equal rows, that is the next in order if the labels have been in order, and otherwise
        the newest. A row with no match, as after a scaler that learns, is the next in order.
        """
        fingerprints = log.fingerprints
        is_logged = in_order_delay is not None and in_order_delay < len(fingerprints)
        if self.is_in_order and is_logged and fingerprints[in_order_delay or 0] == fingerprint:
            return in_order_delay
        try:
            return fingerprints.index(fingerprint)
        except ValueError:
            return in_order_delay
