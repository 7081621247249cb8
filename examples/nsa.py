"""Trains a language model with one layer of Native Sparse Attention (arXiv 2502.11089) for a few steps.

Run it from the root of the repository, with `python -m examples.nsa`.

Each query attends in three ways, and learned gates mix the results. The compressed blocks here are the
selected ones. The paper's are shorter and overlap, and it adds up their weights for each selected block.
"""

import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxflash
from examples.task import CONTEXT, VOCABULARY, batches

WIDTH, HEADS, KV_HEADS, DIM = 64, 4, 1, 64
BLOCK, CHOSEN, WINDOW = 16, 4, 32  # The paper has 64, 16 and 512.


def has_ended(b: jax.Array, h: jax.Array, q: jax.Array, block: jax.Array) -> jax.Array:
    """A query sees a block's summary only if no token of the block comes after it."""
    return (block + 1) * BLOCK - 1 <= q


def choose_blocks(q: jax.Array, summaries: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices and counts for each token and KV head: the first block, its own, and the weightiest.

    A block's weight is that of its summary in the compressed attention, summed over the group of heads.
    """
    q, lse = q.reshape(*q.shape[:2], KV_HEADS, -1, DIM), lse.reshape(*q.shape[:2], KV_HEADS, -1, 1)
    scores = jnp.einsum("bthgd,bnhd->bthgn", q, summaries, preferred_element_type=lse.dtype) * DIM**-0.5
    weights = jnp.exp(scores - lse).sum(3)
    own, block = jnp.arange(q.shape[1])[:, None] // BLOCK, jnp.arange(summaries.shape[1])
    weights = jnp.where((block == 0) | (block == own[..., None]), jnp.inf, weights)
    weights = jnp.where(block > own[..., None], -jnp.inf, weights)
    return jax.lax.top_k(weights, CHOSEN)[1], jnp.minimum(own + 1, CHOSEN)


class Compression(nnx.Module):
    """Sums up each block of keys or values as one, with a small MLP that knows their order."""

    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.LinearGeneral((BLOCK, DIM), DIM, axis=(2, 4), dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(DIM, DIM, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(nnx.gelu(self.hidden(x.reshape(len(x), -1, BLOCK, KV_HEADS, DIM))))


class NativeSparseAttention(nnx.Module):
    """From `[batch, tokens, WIDTH]` to the same. The tokens fill `CHOSEN` or more whole blocks."""

    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        def projection(*shape: int) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(WIDTH, shape, dtype=dtype, rngs=rngs)

        self.queries, self.gates = projection(HEADS, DIM), projection(HEADS, 3)
        self.keys, self.values = projection(3, KV_HEADS, DIM), projection(3, KV_HEADS, DIM)  # For each way.
        self.compress_keys, self.compress_values = Compression(dtype, rngs), Compression(dtype, rngs)
        self.out = nnx.LinearGeneral((HEADS, DIM), WIDTH, axis=(2, 3), dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = self.queries(x), jnp.unstack(self.keys(x), axis=2), jnp.unstack(self.values(x), axis=2)

        # 1. All the past, coarsely.
        summaries = self.compress_keys(k[0]), self.compress_values(v[0])
        compressed, lse = jaxflash.attention(q, *summaries, mask=has_ended, q_offset=0, return_lse=True)

        # 2. The blocks that mattered most there, key by key. The choice has no gradient.
        indices, counts = choose_blocks(*jax.lax.stop_gradient((q, summaries[0], lse)))
        selected = jaxflash.selection_attention(q, k[1], v[1], indices, counts, block_size=BLOCK, causal=True)

        # 3. The latest keys.
        recent = jaxflash.attention(q, k[2], v[2], causal=True, window=(WINDOW - 1, None))

        ways = jnp.stack([compressed, selected, recent], axis=-1)
        return self.out((ways * nnx.sigmoid(self.gates(x))[..., None, :]).sum(-1))


class LanguageModel(nnx.Module):
    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = NativeSparseAttention(dtype, rngs)
        self.logits = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(CONTEXT))
        return self.logits(x + self.attention(self.norm(x)))


@nnx.jit
def step(model: LanguageModel, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_of(model: LanguageModel) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(model: LanguageModel, data: np.ndarray) -> Iterator[float]:
    """Takes a step on each batch, and yields its loss."""
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for batch in data:
        yield float(step(model, optimizer, batch))


def default_dtype() -> str:
    return "bfloat16" if jax.default_backend() == "gpu" else "float32"


def main(steps: int = 20) -> int:
    print(f"Training on {jax.devices()[0].device_kind} in {default_dtype()}.\n\nstep   loss")
    losses = []
    for loss in train(LanguageModel(default_dtype(), nnx.Rngs(0)), batches(steps)):
        losses.append(loss)
        print(f"{len(losses):>4}{loss:>7.3f}")
    return 0 if losses[-1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
