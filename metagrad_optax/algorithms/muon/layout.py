"""Views each leaf of the parameters as a stack of matrices."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

# Two equal axes up to this long are the window of a convolution.
MAX_WINDOW = 7


class MatrixLayout(NamedTuple):
    """The axes of an array that form a stack of matrices, each with its shorter side first."""

    shape: tuple[int, ...]
    batch_axes: tuple[int, ...]
    short_axes: tuple[int, ...]
    long_axes: tuple[int, ...]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        groups = self.batch_axes, self.short_axes, self.long_axes
        return tuple(math.prod(self.shape[axis] for axis in group) for group in groups)

    @property
    def axis_order(self) -> tuple[int, ...]:
        return self.batch_axes + self.short_axes + self.long_axes

    def to_stack(self, array: jax.Array) -> jax.Array:
        """Returns `array` with the shape (matrices, shorter side, longer side)."""
        return array.transpose(self.axis_order).reshape(self.stack_shape)

    def from_stack(self, stack: jax.Array) -> jax.Array:
        """Inverts `to_stack`."""
        transposed = stack.reshape([self.shape[axis] for axis in self.axis_order])
        return transposed.transpose(np.argsort(self.axis_order).tolist())


def infer_dimension_numbers(shape: tuple[int, ...]) -> MuonDimensionNumbers | None:
    """Returns the matrix axes of a leaf, counted from the end. All other axes are batch axes.

    A doubtful axis becomes a batch axis, since mixing layers or experts is the worse mistake.
    """

    def is_window(start: int) -> bool:
        return len(shape) >= 4 and shape[start] == shape[start + 1] <= MAX_WINDOW

    if len(shape) < 2:
        return None
    if is_window(-4):  # A convolution, as (height, width, inputs, outputs).
        return MuonDimensionNumbers((-4, -3, -2), -1)
    if is_window(-2):  # A convolution, as (outputs, inputs, height, width).
        return MuonDimensionNumbers((-3, -2, -1), -4)
    if len(shape) >= 3 and 2 * shape[-3] >= shape[-2] * shape[-1]:  # (features, heads, head size)
        return MuonDimensionNumbers(-3, (-2, -1))
    return MuonDimensionNumbers(-2, -1)


def _build_layout(shape: tuple[int, ...], numbers: Any) -> MatrixLayout | None:
    """Returns None for a leaf that holds no matrix with both sides above 1."""
    if numbers is None:
        return None
    if not isinstance(numbers, MuonDimensionNumbers):
        raise TypeError(
            "`weight_dimension_numbers` must hold `optax.contrib.MuonDimensionNumbers` or None, "
            f"got {numbers!r}."
        )
    if len(shape) < 2:  # A prefix also covers the biases below it.
        return None
    sides = [np.atleast_1d(axes).tolist() for axes in numbers]
    axes = [
        axis % len(shape) for side in sides for axis in side if -len(shape) <= axis < len(shape)
    ]
    if len(set(axes)) != sum(map(len, sides)):
        raise ValueError(
            f"`weight_dimension_numbers` must name distinct axes of shape {shape}, got {numbers}."
        )
    short_axes, long_axes = sorted(
        (tuple(axis % len(shape) for axis in side) for side in sides),
        key=lambda side: math.prod(shape[axis] for axis in side),
    )
    batch_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    layout = MatrixLayout(shape, batch_axes, short_axes, long_axes)
    return layout if layout.stack_shape[1] > 1 and 0 not in shape else None


def get_layouts(params: Any, dimension_numbers: Any) -> tuple[MatrixLayout | None, ...]:
    """Returns each leaf's layout. `dimension_numbers` is as for `metagrad_muon`."""
    if dimension_numbers is None:
        shapes = [leaf.shape for leaf in jax.tree.leaves(params)]
        return tuple(_build_layout(shape, infer_dimension_numbers(shape)) for shape in shapes)

    def is_label(node: Any) -> bool:
        return node is None or isinstance(node, MuonDimensionNumbers)

    prefix = dimension_numbers(params) if callable(dimension_numbers) else dimension_numbers
    labels, structure = jax.tree.flatten(prefix, is_leaf=is_label)
    subtrees = structure.flatten_up_to(params)  # type: ignore[attr-defined]
    return tuple(
        _build_layout(leaf.shape, label)
        for label, subtree in zip(labels, subtrees, strict=True)
        for leaf in jax.tree.leaves(subtree)
    )
