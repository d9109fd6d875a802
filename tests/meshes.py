"""Meshes of the eight CPU devices that `conftest.py` creates, also on a machine with a GPU."""

import jax
from jax.sharding import AxisType


def make_cpu_mesh(axis_type=AxisType.Auto, **axis_sizes):
    shape, names = tuple(axis_sizes.values()), tuple(axis_sizes)
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))
