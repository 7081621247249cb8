"""A small language model in plain JAX, which learns the Zen of Python by heart in a few seconds."""

import codecs
import contextlib
import functools
import importlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY, CONTEXT, END = 128, 72, ord("\n")
LAYERS, HEADS, KV_HEADS, DIM, WIDTH = 2, 2, 1, 64, 48
_ANGLES = np.arange(CONTEXT)[:, None] * 1000.0 ** -np.linspace(0, 1, DIM // 2)
COS, SIN = np.cos(_ANGLES).astype("float32"), np.sin(_ANGLES).astype("float32")

type Weights = dict[str, Any]
# (layer, q, k, v) -> output. It applies the rotary embedding too.
type Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]


def aphorisms() -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()):
        zen = importlib.import_module("this")
    return codecs.decode(zen.s, "rot13").splitlines()[2:]


def predict(weights: Weights, tokens: jax.Array, attend: Attend) -> jax.Array:
    """The logits of the token that follows each of `tokens`."""
    x = weights["embedding"][tokens]
    for index, layer in enumerate(weights["layers"]):
        qkv = (_norm(x) @ layer["qkv"]).reshape(*tokens.shape, -1, DIM)
        q, k, v = jnp.split(qkv, (HEADS, HEADS + KV_HEADS), axis=-2)
        x += attend(index, q, k, v).reshape(*tokens.shape, -1) @ layer["out"]
        x += jax.nn.relu(_norm(x) @ layer["up"]) @ layer["down"]
    return _norm(x) @ weights["logits"]


def train(lines: Sequence[str], steps: int) -> Weights:
    tokens = _padded([list(line.encode()) for line in lines])
    counted = np.arange(CONTEXT - 1) < np.array([[len(line)] for line in lines])
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def loss(weights: Weights) -> jax.Array:
        logits = predict(weights, tokens, _uncached)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=counted)

    def step(_: jax.Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.jit(lambda w: jax.lax.fori_loop(0, steps, step, (w, optimizer.init(w)))[0])(_initial_weights())


def generate_uncached(weights: Weights, prompts: Sequence[str]) -> list[str]:
    """Completes each prompt, and runs the model on the whole text for every token."""
    texts = [list(prompt.encode()) for prompt in prompts]
    logits_of = jax.jit(functools.partial(predict, attend=_uncached))
    while unfinished := [i for i, text in enumerate(texts) if not is_finished(text)]:
        logits = np.asarray(logits_of(weights, _padded(texts)))
        for i in unfinished:
            texts[i].append(int(logits[i, len(texts[i]) - 1].argmax()))
    return [bytes(text).decode() for text in texts]


def is_finished(text: Sequence[int]) -> bool:
    return text[-1] == END or len(text) == CONTEXT


def _uncached(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """JAX's own attention on `[batch, CONTEXT, heads, DIM]`."""

    def rotate(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), COS[:, None], SIN[:, None]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    return jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def _padded(texts: Sequence[list[int]]) -> np.ndarray:
    return np.array([text + [END] * (CONTEXT - len(text)) for text in texts], np.int32)


def _initial_weights() -> Weights:
    generator = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return generator.standard_normal((rows, columns), np.float32) * rows**-0.5

    shapes = {"qkv": (WIDTH, (HEADS + 2 * KV_HEADS) * DIM), "out": (HEADS * DIM, WIDTH)}
    shapes |= {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    return {
        "embedding": generator.standard_normal((VOCABULARY, WIDTH), np.float32),
        "layers": [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)],
        "logits": matrix(WIDTH, VOCABULARY),
    }
