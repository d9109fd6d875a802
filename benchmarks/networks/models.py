"""The networks, each small enough to train in seconds on one core."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

CHARACTERS = 65
DIGITS = 10


def extract_patches(images: jax.Array) -> jax.Array:
    """The sixteen 7 × 7 patches of each image, flattened."""
    return images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array] = nn.relu

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = inputs.reshape(len(inputs), -1)
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(128)(pixels))
        x = nn.relu(nn.Dense(128)(nn.Dense(16)(x)))
        return nn.sigmoid(nn.Dense(pixels.shape[-1])(x))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(8, (3, 3), strides=2)(images[..., None]))
        x = nn.relu(nn.Conv(16, (3, 3), strides=2)(x))
        x = nn.relu(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dense(DIGITS)(x)


class CharacterMLP(nn.Module):
    @nn.compact
    def __call__(self, context: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, 16)(context).reshape(len(context), -1)
        return nn.Dense(CHARACTERS)(nn.tanh(nn.Dense(256)(x)))


class Transformer(nn.Module):
    """Two causal pre-norm blocks."""

    width: int = 32

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        positions = self.param(
            "positions", nn.initializers.normal(0.02), (text.shape[1], self.width)
        )
        x = nn.Embed(CHARACTERS, self.width)(text) + positions
        causal = nn.make_causal_mask(text)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=causal)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(CHARACTERS)(nn.LayerNorm()(x))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        return nn.Dense(CHARACTERS)(nn.RNN(nn.GRUCell(48))(nn.Embed(CHARACTERS, 16)(text)))


class GatedConvolution(nn.Module):
    """Two causal, dilated convolutions with gates."""

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, 32)(text)
        for dilation in (1, 2):
            earlier = jnp.pad(x, ((0, 0), (dilation, 0), (0, 0)))[:, :-dilation]
            x += nn.glu(nn.Dense(64)(jnp.concatenate([earlier, x], axis=-1)))
        return nn.Dense(CHARACTERS)(x)


class RowLSTM(nn.Module):
    """Reads an image row by row."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        return nn.Dense(DIGITS)(jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(32))(images))[:, -1])


class ResidualMLP(nn.Module):
    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        x = nn.Dense(48)(features)
        for _ in range(3):
            x += nn.Dense(48)(nn.gelu(nn.Dense(48)(nn.LayerNorm()(x))))
        return nn.Dense(1)(x)[:, 0]


class Mixer(nn.Module):
    """Mixes the sixteen 7 × 7 patches of an image, and their channels, in turn."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Dense(32)(extract_patches(images))
        for _ in range(4):
            x += nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x))))
            x = x.swapaxes(1, 2)
        return nn.Dense(DIGITS)(nn.RMSNorm()(x).mean(1))


class VariationalAutoencoder(nn.Module):
    """Returns the pixels' logits and the posterior's divergence from the prior."""

    @nn.compact
    def __call__(self, pixels: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, log_variance = jnp.split(nn.Dense(16)(nn.silu(nn.Dense(64)(pixels))), 2, axis=-1)
        code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        divergence = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance, axis=-1) / 2
        return nn.Dense(pixels.shape[-1])(nn.silu(nn.Dense(64)(code))), divergence


class GPT(nn.Module):
    """Five causal pre-norm blocks: a million parameters."""

    width: int = 128
    heads: int = 4

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        positions = nn.Embed(text.shape[1], self.width)(jnp.arange(text.shape[1]))
        x = nn.Embed(CHARACTERS, self.width)(text) + positions
        for _ in range(5):
            normed = nn.LayerNorm()(x)
            parts = (
                nn.Dense(self.width)(normed).reshape(*text.shape, self.heads, -1) for _ in "qkv"
            )
            attended = jax.nn.dot_product_attention(*parts, is_causal=True)
            x += nn.Dense(self.width)(attended.reshape(x.shape))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(CHARACTERS, name="head")(nn.LayerNorm()(x))
