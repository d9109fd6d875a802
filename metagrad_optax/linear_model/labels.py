"""Encodes class labels as indices, for `run_linear` and every adapter."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.streaming.errors import StreamError


def is_missing(label: Any) -> bool:
    """Return whether one label is None, NaN, NaT or pandas' NA."""
    return label is None or str(label == label) != "True"


def find_missing(labels: np.ndarray) -> np.ndarray:
    """Return the mask of the labels that are missing, or infinite in a float array."""
    if labels.dtype.kind == "O":
        return np.vectorize(is_missing, [bool])(labels)
    return ~np.isfinite(labels) if labels.dtype.kind == "f" else labels != labels


class ClassIndex(NamedTuple):
    """An immutable mapping from each class to its index."""

    indices: dict[Hashable, int]

    @classmethod
    def from_classes(cls, classes: Iterable[Hashable]) -> "ClassIndex":
        return cls({label: index for index, label in enumerate(classes)})

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of each entry of the vector `labels`."""
        try:
            return np.fromiter(map(self.indices.__getitem__, labels.tolist()), int, len(labels))
        except KeyError as error:
            raise StreamError(
                f"The label {error.args[0]!r} is not among the classes {list(self.indices)[:10]}. "
                "Pass all labels as `classes` in the first call."
            ) from None

    def add_label(self, label: Any) -> "ClassIndex":
        """Return the index with `label` appended, if it is new. A first boolean adds both."""
        if label in self.indices:
            return self
        if is_missing(label):
            raise ValueError(f"The label `y` must not be missing, got {label}. Skip that row.")
        is_first_boolean = not self.indices and isinstance(label, bool | np.bool_)
        return self.from_classes((False, True) if is_first_boolean else (*self.indices, label))


class StreamLabelEncoder:
    """Infers the sorted classes of a stream from its chunks, and encodes every chunk alike.

    Attributes:
        classes: The classes so far. If there are two, one that has not yet appeared is None.
    """

    def __init__(self, classes: tuple | None, is_multiclass: bool) -> None:
        self.classes, self.is_multiclass = classes, is_multiclass

    def encode_chunk(self, labels: Any) -> np.ndarray:
        """Return class indices as floats, with NaN for a missing label, whose row is reported."""
        is_masked = labels.mask if np.ma.is_masked(labels) else False
        labels = np.asarray(labels)
        is_present = ~(find_missing(labels) | is_masked)
        unique, inverse = np.unique(labels[is_present], return_inverse=True)
        infer_classes = self._infer_multiclass if self.is_multiclass else self._infer_binary
        self.classes = infer_classes(unique.tolist())
        indices = np.full(labels.shape, np.nan)
        indices[is_present] = ClassIndex.from_classes(self.classes).encode_labels(unique)[inverse]
        return indices

    def encode_traced(self, labels: jax.Array) -> jax.Array:
        """Return the class indices of numeric labels that are traced."""
        if not self.is_multiclass:
            is_larger = labels == (self.classes[-1] if self.classes else labels.max())
            return is_larger if self.classes else is_larger & (labels > 0)
        if self.classes is None:
            raise ValueError("The labels of a traced stream cannot be read: pass `classes`.")
        return jnp.searchsorted(jnp.asarray(self.classes), labels)

    def _infer_multiclass(self, chunk_labels: list) -> tuple:
        classes = self.classes or tuple(chunk_labels)
        if len(classes) < 2:
            raise StreamError(
                f"This loss needs two or more classes, got {list(classes)}. If the first chunk "
                "lacks some, pass them all as `classes`."
            )
        return classes

    def _infer_binary(self, chunk_labels: list) -> tuple:
        """Return the two classes. A single label has a known sign only if it is −1, 0 or 1."""
        known = self.classes or (None, None)
        seen = sorted({*chunk_labels, *known} - {None})
        if len(seen) == 2 and known[0] in (None, seen[0]) and known[1] in (None, seen[1]):
            return tuple(seen)
        if seen in ([], [-1], [0], [1]):
            return (None, 1) if seen == [1] else (next(iter(seen), None), None)
        raise StreamError(
            f"This loss needs labels of two values, got {seen[:5]}. Unless they are ±1 or 0 and 1, "
            "both must be in the first chunk or in `classes`. For more classes, use the loss "
            '"softmax" or "multiclass_hinge".'
        )
