"""Times the Hopper forward on inputs that test its reuse of the row maximum, beside random ones.

python -m benchmarks.guard capture gpt2.npy    # needs transformers, and downloads GPT-2
python -m benchmarks.guard time gpt2.npy       # needs a Hopper GPU
"""

import argparse
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxflash
from benchmarks.timing import measure

MODEL = "openai-community/gpt2"


def capture(path: Path) -> None:
    """Saves Q, K and V of every fourth head of every layer, as GPT-2 reads 1,024 tokens of the licence."""
    import transformers

    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True)
    model, layers = transformers.AutoModel.from_pretrained(MODEL), []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, qkv: layers.append(qkv.view(1024, 3, 12, 64)))
    with torch.no_grad():
        model(**tokens)
    np.save(path, torch.cat(layers, dim=2)[:, :, ::4].transpose(0, 1).half().numpy())


def time(path: Path) -> None:
    def random(shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (3, *shape), jnp.bfloat16)

    def climbing(qkv: jax.Array, rise: float) -> jax.Array:
        """Scores that rise by `rise` every 64 keys."""
        steps = (jnp.arange(qkv.shape[2]) // 64)[:, None].astype(qkv.dtype)
        return qkv.at[0, ..., 0].set(rise * qkv.shape[-1] ** 0.5).at[1, ..., 0].set(steps)

    captured = jnp.asarray(np.load(path), jnp.bfloat16)[:, None].repeat(16, axis=1)
    _compare({"random": random(captured.shape[1:]), "GPT-2": captured}, causal=True)
    level = random((4, 4096, 16, 128))
    _compare({"random": level, **{f"rise of {x}": climbing(level, x) for x in (12, 200)}}, causal=False)


def _compare(inputs: dict[str, jax.Array], causal: bool) -> None:
    jitted = jax.jit(partial(jaxflash.attention, causal=causal, backend="hopper"))
    timings = measure({name: partial(jitted, *qkv) for name, qkv in inputs.items()})
    print(f"{list(inputs['random'].shape[1:])}, causal={causal}")
    for name, timing in timings.items():
        print(
            f"  {name:<12} {timing.seconds * 1e6:6.0f} µs  {timing.seconds / timings['random'].seconds:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["capture", "time"])
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    {"capture": capture, "time": time}[options.action](options.path)
