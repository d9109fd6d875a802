"""A sparse model's candidate weights as of an earlier row, copied only as columns appear."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from metagrad_optax.linear_model.serving.mixture import Combination

# Returns the coefficients of some columns, of shape (columns, candidates, *outputs), and their
# thresholds. Its second argument is `global_states`.
CandidateReader = Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]]


class FrozenCandidates(NamedTuple):
    """The candidates at one row.

    A round changes only the global state and the slots of its own columns. So the earlier global
    state gives the earlier weights of every column that has not appeared since.

    Attributes:
        global_states: The learners' global states at that row. None if `columns` has every column
            that had appeared by then.
        columns: The sorted columns that have been copied.
        coefficients: Their weights in each candidate.
        thresholds: The magnitudes to which their values are clipped.
        intercepts: The intercept of each candidate.
        combination: The combination that was served.
    """

    global_states: Any
    columns: np.ndarray
    coefficients: np.ndarray
    thresholds: np.ndarray
    intercepts: np.ndarray
    combination: Combination

    def copy_columns(self, columns: np.ndarray, read: CandidateReader) -> "FrozenCandidates":
        """Return a copy that holds the sorted, distinct `columns`. Call it before they change."""
        indices = self.columns.searchsorted(columns)
        is_new = np.append(self.columns, [-1])[indices] != columns
        indices, columns = indices[is_new], columns[is_new]
        if not len(columns):
            return self
        if self.global_states is None:
            coefficients = np.zeros((len(columns), *self.intercepts.shape))
            thresholds = np.full(len(columns), np.inf)
        else:
            coefficients, thresholds = read(columns, self.global_states)
        return self._replace(
            columns=np.insert(self.columns, indices, columns),
            coefficients=np.insert(self.coefficients, indices, coefficients, axis=0),
            thresholds=np.insert(self.thresholds, indices, thresholds),
        )

    def compute_scores(self, X: Any) -> np.ndarray:
        """Return each candidate's scores for CSR rows, all of whose columns have been copied."""
        indices = self.columns.searchsorted(X.indices)
        thresholds = self.thresholds[indices]
        csr_parts = np.clip(X.data, -thresholds, thresholds), indices, X.indptr
        X = sparse.csr_array(csr_parts, (X.shape[0], len(self.columns)))
        scores = X @ self.coefficients.reshape(len(self.columns), self.intercepts.size)
        return scores.reshape(X.shape[0], *self.intercepts.shape) + self.intercepts
