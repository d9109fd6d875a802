"""Four supervised tasks with models and data of their own."""

import flax.linen as nn
import jax
import numpy as np

from benchmarks.networks import data, models
from benchmarks.networks.tasks import (
    compute_cross_entropy,
    compute_squared_error,
    make_supervised_task,
)
from benchmarks.networks.training import Task

HISTORY, HORIZON = 72, 12  # in hours


class VisionTransformer(nn.Module):
    """Two pre-norm blocks over the sixteen 7 × 7 patches of an image."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), (16, 32))
        x = nn.Dense(32)(models.extract_patches(images)) + positions
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(models.DIGITS)(nn.LayerNorm()(x.mean(1)))


class Inpainter(nn.Module):
    """Draws the lower half of an image from the upper."""

    @nn.compact
    def __call__(self, upper: jax.Array) -> jax.Array:
        x = nn.elu(nn.Conv(8, (3, 3), strides=2)(upper[..., None]))
        return models.MLP((96, 96, upper[0].size))(x).reshape(upper.shape)


def make_vision_transformer() -> Task:
    return make_supervised_task(
        VisionTransformer(), compute_cross_entropy, data.load_mnist(), 1000, batch_size=32
    )


def make_inpainter() -> Task:
    upper, lower = np.split(data.load_small_mnist()[0], 2, axis=1)
    return make_supervised_task(
        Inpainter(), compute_squared_error, (upper, lower), steps=1000, batch_size=64
    )


def make_tabular() -> Task:
    features, labels = data.load_table("ijcnn1_train")
    rows = features, (labels > 0).astype(np.int32)
    return make_supervised_task(
        models.MLP((64, 64, 64, 2)), compute_cross_entropy, rows, 1500, batch_size=128
    )


def make_forecaster() -> Task:
    """The next hours of bicycle rentals, from those of the last three days."""
    windows = np.lib.stride_tricks.sliding_window_view(data.load_rentals(), HISTORY + HORIZON)
    rows = windows[:, :HISTORY], windows[:, HISTORY:]
    return make_supervised_task(
        models.MLP((128, 64, HORIZON)), compute_squared_error, rows, 1500, batch_size=64
    )
