"""Trains a language model with one layer of DeepSeek Sparse Attention, and decodes from a paged cache.

Run it from the root of the repository, with `python -m examples.sparse_latent`.

All heads attend over one latent for each token (MLA), in the form where the projections of keys and values
are absorbed into the queries and the output. A small indexer scores every earlier token, and a query sees
only its `CHOSEN` best. That choice has no gradient, so the indexer has a loss of its own. It chases the
attention's weights, which start out even, so that loss rises at first.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxflash
from examples.task import CONTEXT, VOCABULARY, batches

WIDTH, HEADS, DIM = 64, 4, 32
LATENT, ROTARY = 512, 64  # As in DeepSeek's models.
INDEX_HEADS, INDEX_DIM, CHOSEN = 4, 16, 32  # DeepSeek V3.2 chooses 2,048.
PAGE_SIZE, PROMPT = 16, 100
SCALE = (DIM + ROTARY) ** -0.5
# What training and decoding both pass. `top_k` repeats no index.
SELECTION = {"v_dim": LATENT, "block_size": 1, "scale": SCALE, "causal": True, "assume_unique": True}


class Cache(NamedTuple):
    """Two paged arrays that share a page table."""

    latents: jax.Array  # [pages, PAGE_SIZE, 1, LATENT + ROTARY]
    index_keys: jax.Array  # [pages, PAGE_SIZE, 1, INDEX_DIM]
    page_table: jax.Array  # [sequences, CONTEXT // PAGE_SIZE]


def rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary embedding of `[batch, tokens, heads, dim]`."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Indexer(nnx.Module):
    """The score of key `s` for query `t` is `sum_h weight[t, h] * relu(q[t, h] · key[s])`.

    It works in true float32, so that decoding makes the choices that training makes.
    """

    def __init__(self, rngs: nnx.Rngs) -> None:
        def projection(*shape: int) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(WIDTH, shape, precision="highest", rngs=rngs)

        self.query, self.key = projection(INDEX_HEADS, INDEX_DIM), projection(1, INDEX_DIM)
        self.weight = projection(INDEX_HEADS)

    def keys(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return rotated(self.key(x), positions)

    def choose(self, x: jax.Array, positions: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each query's best scores and their keys, `[batch, tokens, CHOSEN]`. Too few are filled with -1."""
        qk = jnp.einsum(
            "bthd,bsd->btsh", rotated(self.query(x), positions), keys[:, :, 0], precision="highest"
        )
        scores = (nnx.relu(qk) * self.weight(x)[:, :, None]).sum(-1) * (INDEX_HEADS * INDEX_DIM) ** -0.5
        scores = jnp.where(jnp.arange(keys.shape[1]) <= positions[:, None], scores, -jnp.inf)
        best, indices = jax.lax.top_k(scores, CHOSEN)
        return best, jnp.where(best == -jnp.inf, -1, indices)


def indexer_loss(
    best: jax.Array, indices: jax.Array, q: jax.Array, k: jax.Array, lse: jax.Array
) -> jax.Array:
    """The KL divergence over the chosen keys, from the heads' mean weights to the indexer's softmax."""
    chosen = jax.vmap(lambda rows, own: rows[own])(k[:, :, 0], indices)
    scores = jnp.einsum("bthd,btcd->bthc", q, chosen, preferred_element_type=lse.dtype) * SCALE
    target = jnp.where(indices < 0, 0, jnp.exp(scores - lse[..., None]).mean(axis=2))
    log_guess = jnp.where(indices < 0, 0, jax.nn.log_softmax(best))
    return optax.kl_divergence(log_guess, jax.lax.stop_gradient(target)).mean()


class SparseLatentAttention(nnx.Module):
    """From `[batch, tokens, WIDTH]` to the same. The attention itself runs in `dtype`."""

    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        self.dtype, self.indexer = dtype, Indexer(rngs)
        self.queries = nnx.LinearGeneral(WIDTH, (HEADS, DIM + ROTARY), rngs=rngs)
        self.latents = nnx.LinearGeneral(WIDTH, (1, LATENT + ROTARY), rngs=rngs)
        self.norm = nnx.RMSNorm(LATENT, rngs=rngs)
        self.to_keys, self.to_values = (
            nnx.Param(rngs.normal((HEADS, LATENT, DIM)) * LATENT**-0.5) for _ in range(2)
        )
        self.out = nnx.LinearGeneral((HEADS, DIM), WIDTH, axis=(2, 3), rngs=rngs)

    def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The queries, and the latents that are both keys and values. Each has `LATENT + ROTARY` columns."""
        q, k = self.queries(x), self.latents(x)
        absorbed = jnp.einsum("bthd,hld->bthl", q[..., :DIM], self.to_keys[...])
        q = jnp.concatenate([absorbed, rotated(q[..., DIM:], positions)], axis=-1)
        k = jnp.concatenate([self.norm(k[..., :LATENT]), rotated(k[..., LATENT:], positions)], axis=-1)
        return q.astype(self.dtype), k.astype(self.dtype)

    def expand(self, attended: jax.Array) -> jax.Array:
        return self.out(jnp.einsum("bthl,hld->bthd", attended, self.to_values[...]))

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also returns the indexer's loss, which trains nothing else."""
        positions, detached = jnp.arange(x.shape[1]), jax.lax.stop_gradient(x)
        q, k = self.project(x, positions)
        best, indices = self.indexer.choose(detached, positions, self.indexer.keys(detached, positions))
        out, lse = jaxflash.selection_attention(
            q, k, None, indices[:, :, None], None, return_lse=True, **SELECTION
        )
        return self.expand(out), indexer_loss(best, indices, q, k, lse)

    def decode(self, x: jax.Array, cache: Cache, cached: jax.Array) -> tuple[jax.Array, Cache]:
        """For the tokens that follow the `cached` ones of each sequence."""
        positions, lengths, table = cached + jnp.arange(x.shape[1]), cached + x.shape[1], cache.page_table
        q, k = self.project(x, positions)
        latents, _ = jaxflash.append_kv(k, None, cache.latents, None, table, lengths)
        new_keys = self.indexer.keys(x, positions)
        index_keys, _ = jaxflash.append_kv(new_keys, None, cache.index_keys, None, table, lengths)
        _, indices = self.indexer.choose(x, positions, index_keys[table].reshape(len(x), -1, 1, INDEX_DIM))
        out = jaxflash.paged_attention(
            q, latents, None, table, lengths, block_indices=indices[:, :, None], **SELECTION
        )
        return self.expand(out), Cache(latents, index_keys, table)


class LanguageModel(nnx.Module):
    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = SparseLatentAttention(dtype, rngs)
        self.logits = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.tokens(tokens)
        attended, loss = self.attention(self.norm(x))
        return self.logits(x + attended), loss

    def decode(self, tokens: jax.Array, cache: Cache, cached: jax.Array) -> tuple[jax.Array, Cache]:
        x = self.tokens(tokens)
        attended, cache = self.attention.decode(self.norm(x), cache, cached)
        return self.logits(x + attended), cache


@nnx.jit
def step(model: LanguageModel, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_of(model: LanguageModel) -> tuple[jax.Array, jax.Array]:
        logits, of_indexer = model(batch[:, :-1])
        of_text = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
        return of_text + of_indexer, jnp.stack([of_text, of_indexer])

    gradients, losses = nnx.grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    return losses


def train(model: LanguageModel, data: np.ndarray) -> Iterator[list[float]]:
    """Takes a step on each batch, and yields the language model's loss and the indexer's."""
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for batch in data:
        yield step(model, optimizer, batch).tolist()


def decode(model: LanguageModel, tokens: np.ndarray) -> jax.Array:
    """The logits of `[sequences, CONTEXT]` tokens: the first `PROMPT` at once, and then one at a time."""
    pages = len(tokens) * CONTEXT // PAGE_SIZE
    cache = Cache(
        jnp.zeros((pages, PAGE_SIZE, 1, LATENT + ROTARY), model.attention.dtype),
        jnp.zeros((pages, PAGE_SIZE, 1, INDEX_DIM)),
        jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(len(tokens), -1)),
    )
    advance, results = jax.jit(LanguageModel.decode, donate_argnames="cache"), []
    for begin, end in zip([0, *range(PROMPT, CONTEXT)], range(PROMPT, CONTEXT + 1), strict=True):
        logits, cache = advance(model, tokens[:, begin:end], cache, begin)
        results.append(logits)
    return jnp.concatenate(results, axis=1)


def main(steps: int = 20) -> int:
    device = jax.devices()[0]
    dtype = "bfloat16" if device.platform == "gpu" else "float32"
    print(f"Training on {device.device_kind}, with attention in {dtype}.\n\nstep   loss  indexer")
    model, data, losses = LanguageModel(dtype, nnx.Rngs(0)), batches(steps + 1), []
    for of_text, of_indexer in train(model, data[:-1]):
        losses.append(of_text)
        print(f"{len(losses):>4}{of_text:>7.3f}{of_indexer:>9.3f}")

    tokens = data[-1, :2, :-1]
    expected, _ = jax.jit(LanguageModel.__call__)(model, tokens)
    error = float(abs(decode(model, tokens) - expected).max() / abs(expected).max())
    matches = error < (2e-2 if dtype == "bfloat16" else 1e-4)
    verdict = "matches" if matches else "departs from"
    print(f"\nDecoding {verdict} the training forward: the logits differ by {error:.0e} of the largest.")
    return 0 if matches and losses[-1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
