"""A small language model in Flax NNX. Flash attention is a change of one class."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxflash.flax
from examples.task import CONTEXT, HEADS, LAYERS, VOCABULARY, WIDTH


class Block(nnx.Module):
    def __init__(self, flash: bool, dtype: str, rngs: nnx.Rngs) -> None:
        attention = jaxflash.flax.MultiHeadAttention if flash else nnx.MultiHeadAttention
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = attention(HEADS, WIDTH, decode=False, dtype=dtype, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 2 * WIDTH, dtype=dtype, rngs=rngs),
            nnx.relu,
            nnx.Linear(2 * WIDTH, WIDTH, dtype=dtype, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x), is_causal=True)
        return x + self.mlp(x)


class LanguageModel(nnx.Module):
    def __init__(self, flash: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.layers = nnx.Sequential(
            *(Block(flash, dtype, rngs) for _ in range(LAYERS)),
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, VOCABULARY, rngs=rngs),
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.layers(self.tokens(tokens) + self.positions(jnp.arange(CONTEXT)))


@nnx.jit
def step(model: LanguageModel, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_of(model: LanguageModel) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(batches: np.ndarray, *, flash: bool, dtype: str) -> Iterator[float]:
    """Takes a step on each batch, on JAX's default device, and yields its loss."""
    model = LanguageModel(flash, dtype, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for batch in batches:
        yield float(step(model, optimizer, batch))
