"""An array that can be forked without copying it."""

import numpy as np

# Once a fork has overwritten this fraction of the rows, it copies the array and stops logging.
# That bounds the undo log, and the copy costs a constant multiple of the writes before it.
MAX_LOGGED_FRACTION = 0.25

_UndoLog = list[tuple[np.ndarray, np.ndarray]]


def _view_rows(array: np.ndarray) -> np.ndarray:
    """Return a view with one element for each row, which NumPy assigns twice as fast as rows."""
    return np.ndarray(len(array), (np.void, array.strides[0]), array)


class VersionedArray:
    """An array whose fork writes to the same buffer, and logs the rows that it overwrites.

    Usually the fork replaces its parent, and the log is never used. If the parent is read again,
    it first rebuilds its own contents in a new buffer. An interrupt at any point leaves the parent
    valid. Only the parent is protected: do not fork a fork while its parent is still needed, and
    use only one fork of an array at a time.
    """

    def __init__(self, buffer: np.ndarray, parent_log: _UndoLog | None = None) -> None:
        # One attribute, so that both change in one assignment.
        self._buffer_and_log: tuple[np.ndarray, _UndoLog] = buffer, []
        self._parent_log, self._logged_row_count = parent_log, 0

    def read(self) -> np.ndarray:
        """Return the contents. The caller must not modify them, or keep them across a write."""
        buffer, log = self._buffer_and_log
        if log:
            buffer = buffer.copy()
            for rows, values in reversed(log):
                buffer[rows] = values
            self._buffer_and_log = buffer, []
        return buffer

    def fork(self) -> "VersionedArray":
        """Return an array with the same contents, whose writes do not affect this one."""
        buffer = self.read()
        return VersionedArray(buffer, parent_log=self._buffer_and_log[1])

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Assign `values` to the rows with the indices `rows`."""
        buffer = self.read()
        if self._parent_log is not None:
            self._logged_row_count += len(rows)
            if self._logged_row_count <= MAX_LOGGED_FRACTION * len(buffer):
                self._parent_log.append((rows, buffer.take(rows, axis=0)))
            else:
                buffer = buffer.copy()
                self._buffer_and_log, self._parent_log = (buffer, []), None
        _view_rows(buffer)[rows] = _view_rows(np.ascontiguousarray(values, buffer.dtype))
