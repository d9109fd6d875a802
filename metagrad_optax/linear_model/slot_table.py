"""The host storage of a sparse model: a slot for each column seen, and an index to find it."""

import math
from typing import Any, Self

import numpy as np

from metagrad_optax.core.validation import MAX_STATE_SIZE
from metagrad_optax.linear_model.sparse_loop import RESERVED_SLOT_COUNT, UNSEEN_SLOT
from metagrad_optax.linear_model.transaction import copy_shallow
from metagrad_optax.linear_model.versioned_array import VersionedArray
from metagrad_optax.streaming import conversion
from metagrad_optax.streaming.batching import pad_rows
from metagrad_optax.streaming.errors import StreamError

# A full table is copied to one this many times as large. Both exist until the call returns.
GROWTH_FACTOR = 1.25


def check_element_count(
    element_count: int,
    description: str,
    remedy: str = "Hash the features into fewer columns, drop the rarest, or use fewer classes.",
) -> None:
    if element_count > MAX_STATE_SIZE:
        raise StreamError(
            f"{description} would need {element_count:,} elements, over the limit of "
            f"{MAX_STATE_SIZE:,}. {remedy}"
        )


class SlotTable:
    """Slots in the order that their columns first appeared, after the reserved ones.

    Forks share the column-to-slot index and the slot-to-column list, and only append to them. An
    index entry counts only if the list confirms it within `slot_count`, so a table ignores the
    entries that a discarded fork has left.

    Attributes:
        cells: The optimizer state, of shape (capacity, *output_shape, cell_size).
        applied_penalties: For each slot, the cumulative penalty at its last update.
        slot_count: The number of slots in use, including the reserved ones.
        feature_count: The number of columns, seen or not.
    """

    def __init__(
        self, feature_count: int, columns: Any, cells: np.ndarray, applied_penalties: np.ndarray
    ) -> None:
        """Take ownership of the slots of `columns`, which follow the reserved slots."""
        class_count = math.prod(cells.shape[1:-1])
        check_element_count(
            feature_count * class_count, f"The weights of {feature_count:,} columns"
        )
        self.feature_count, self.slot_count = feature_count, len(cells)
        self.cells = VersionedArray(cells)
        self.applied_penalties = VersionedArray(applied_penalties)
        self._column_by_slot = np.concatenate([np.full(RESERVED_SLOT_COUNT, -1), columns])
        # The operating system commits this array's pages only where they are written.
        self._slot_by_column = np.zeros(feature_count, np.int32)
        self._slot_by_column[columns] = np.arange(RESERVED_SLOT_COUNT, self.slot_count)

    @classmethod
    def make_empty(cls, feature_count: int, slot_shape: tuple[int, ...], dtype: Any) -> Self:
        cells = np.zeros((RESERVED_SLOT_COUNT, *slot_shape), dtype)
        return cls(feature_count, np.zeros(0, int), cells, np.zeros(RESERVED_SLOT_COUNT))

    def fork(self) -> Self:
        fork = copy_shallow(self)
        fork.cells, fork.applied_penalties = self.cells.fork(), self.applied_penalties.fork()
        return fork

    def get_columns(self) -> np.ndarray:
        """Return the column of each slot after the reserved ones."""
        return self._column_by_slot[RESERVED_SLOT_COUNT : self.slot_count]

    def find_slots(self, columns: np.ndarray) -> np.ndarray:
        """Return the slot of each column, or `UNSEEN_SLOT`."""
        slots = self._slot_by_column.take(columns).astype(np.intp)
        is_valid = self._column_by_slot[: self.slot_count].take(slots, mode="clip") == columns
        return slots * is_valid  # UNSEEN_SLOT is 0.

    def allocate_slots(self, columns: np.ndarray) -> np.ndarray:
        """Return the slot of each column, after adding one for each new column."""
        slots = self.find_slots(columns)
        unseen_indices = (slots == UNSEEN_SLOT).nonzero()[0]
        if not len(unseen_indices):
            return slots
        unseen_columns = columns.take(unseen_indices)
        new_columns = conversion.find_unique_indices(unseen_columns)
        start, stop = self.slot_count, self.slot_count + len(new_columns)
        self.check_size(stop, self.cells.read().shape[1:])
        if stop > len(self._column_by_slot):
            self._reserve(min(int(GROWTH_FACTOR * stop), self.feature_count + RESERVED_SLOT_COUNT))
        self._column_by_slot[start:stop], self.slot_count = new_columns, stop
        self._slot_by_column[new_columns] = np.arange(start, stop)
        slots[unseen_indices] = self._slot_by_column.take(unseen_columns)
        return slots

    @staticmethod
    def check_size(slot_count: int, slot_shape: tuple[int, ...]) -> None:
        description = f"The state for the {slot_count - RESERVED_SLOT_COUNT:,} columns seen"
        check_element_count(slot_count * math.prod(slot_shape), description)

    def _reserve(self, capacity: int) -> None:
        def extend_array(array: np.ndarray) -> np.ndarray:
            return pad_rows(array[: self.slot_count], capacity, array.dtype)

        self._column_by_slot = extend_array(self._column_by_slot)
        self.cells = VersionedArray(extend_array(self.cells.read()))
        self.applied_penalties = VersionedArray(extend_array(self.applied_penalties.read()))
