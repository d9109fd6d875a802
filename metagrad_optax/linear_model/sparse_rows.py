"""Splits sparse rows of any lengths into blocks of a few fixed sizes, on the host."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metagrad_optax.linear_model.sparse_loop import RESERVED_SLOT_COUNT

# Rows are padded to one of these widths. Closer widths waste less work, but each is compiled.
# The large ones avoid powers of two, at which a cell's fields would evict each other from cache.
PADDED_WIDTHS = (16, 64, *(4**power + 16 for power in range(4, 16)))
# A block has about this many cells, so that it stays in cache, but it always fits two long rows.
BLOCK_CELLS, MIN_BLOCK_ENTRIES = 2**14, 2**11
# A block's row capacity suffices for rows of this mean length or more.
MIN_MEAN_ROW_LENGTH = 8
# A longer row gets its own block, as does a row that is passed alone.
MAX_BATCHED_ROW_LENGTH = 2**10

_RESERVED_SLOTS = np.arange(RESERVED_SLOT_COUNT)


class BlockCapacity(NamedTuple):
    """The maximum numbers of rows and non-zeros in a block, and the widths of its padded rows."""

    row_count: int
    entry_count: int
    widths: tuple[int, ...]


class SparseRows(NamedTuple):
    """CSR rows that index slots instead of columns. `decays` is each round's penalty strength."""

    row_starts: np.ndarray
    slots: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    sample_weights: np.ndarray
    decays: np.ndarray

    def slice_rows(self, start: int, stop: int) -> "SparseRows":
        if stop - start == len(self.targets):
            return self
        row_starts = self.row_starts[start : stop + 1]
        entries = slice(row_starts[0], row_starts[-1])
        per_row = (x[start:stop] for x in (self.targets, self.sample_weights, self.decays))
        return SparseRows(
            row_starts - row_starts[0], self.slots[entries], self.values[entries], *per_row
        )

    def split_blocks(
        self, class_count: int, fit_intercept: bool, max_row_length: int, min_cell_count: int
    ) -> Iterator[tuple[int, int, BlockCapacity]]:
        """Yield each block's start row, stop row and capacity.

        Blocks of several rows support at least `max_row_length`. If that is 0, each row gets its
        own block, which is padded to at least `min_cell_count` cells.
        """

        def make_single_capacity(length: int) -> BlockCapacity:
            length = max(length + fit_intercept, min_cell_count // class_count)
            width = PADDED_WIDTHS[bisect.bisect_left(PADDED_WIDTHS, length)]
            return BlockCapacity(1, width, (width,))

        if not max_row_length:
            for row, (start, stop) in enumerate(itertools.pairwise(self.row_starts.tolist())):
                yield row, row + 1, make_single_capacity(stop - start)
            return
        row_starts, lengths = self.row_starts, np.diff(self.row_starts) + fit_intercept
        entry_count = max(BLOCK_CELLS // class_count, MIN_BLOCK_ENTRIES)
        is_long = lengths > MAX_BATCHED_ROW_LENGTH
        boundaries = [*np.flatnonzero(is_long).tolist(), len(lengths)]
        longest = lengths[~is_long].max(initial=max_row_length)
        widths = PADDED_WIDTHS[: bisect.bisect_left(PADDED_WIDTHS, longest) + 1]
        start = 0
        while start < len(lengths):
            if is_long[start]:
                stop, capacity = start + 1, make_single_capacity(lengths[start] - fit_intercept)
            else:
                capacity = BlockCapacity(entry_count // MIN_MEAN_ROW_LENGTH, entry_count, widths)
                entry_stop = min(int(row_starts[start]) + entry_count, int(row_starts[-1]))
                stop = min(
                    int(row_starts.searchsorted(row_starts.dtype.type(entry_stop), "right")) - 1,
                    start + capacity.row_count,
                    boundaries[bisect.bisect(boundaries, start)],
                )
            yield start, stop, capacity
            start = stop

    def renumber_slots(self, slot_count: int) -> tuple[np.ndarray, "SparseRows"]:
        """Return the reserved slots and then those in use, and the rows with indices into them."""
        if len(self.targets) == 1:  # A row has no slot twice.
            slots = np.concatenate([_RESERVED_SLOTS, self.slots])
            return slots, self._replace(slots=np.arange(RESERVED_SLOT_COUNT, len(slots)))
        scratch, positions = np.empty(slot_count, np.int32), np.arange(len(self.slots), dtype="i4")
        scratch[self.slots] = positions  # For a repeated slot, exactly one position is stored.
        used_slots = self.slots.compress(scratch.take(self.slots) == positions)
        slots = np.concatenate([_RESERVED_SLOTS, used_slots])
        scratch[slots] = np.arange(len(slots), dtype=np.int32)
        return slots, self._replace(slots=scratch.take(self.slots))

    def compute_lazy_penalties(
        self, cumulative_penalty: float, applied_penalties: np.ndarray
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """Return each non-zero's penalty since its slot's last update, and the new totals."""
        if not (cumulative_penalty or self.decays.any()):
            return np.zeros(0), cumulative_penalty, applied_penalties
        row_totals = np.cumsum(np.concatenate([[cumulative_penalty], self.decays]))[1:]
        order = np.argsort(self.slots, kind="stable")
        slots, totals = self.slots[order], np.repeat(row_totals, np.diff(self.row_starts))[order]
        is_first = np.diff(slots, prepend=-1) != 0
        penalties, applied_penalties = np.empty(len(slots)), applied_penalties.copy()
        penalties[order] = totals - np.where(is_first, applied_penalties[slots], np.roll(totals, 1))
        np.maximum.at(applied_penalties, slots, totals)
        return penalties, float(row_totals[-1]), applied_penalties
