"""`python -m jaxflash`: the versions, the device, the cache, the kernels of typical calls, a self-check."""

import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash._aot import disk_cache
from jaxflash._api.backend_for import choice_for
from jaxflash._kernels.devices import current_target, num_sms

PACKAGES = "jaxflash", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "torch"


def versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for package in PACKAGES:
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def device() -> str:
    first, target = jax.devices()[0], current_target()
    facts = [f"{first.device_kind} ({jax.device_count()} in all)"]
    if target.platform == "cuda":
        facts += [
            f"compute capability {target.capability}",
            f"{num_sms()} SMs with {target.shared_kilobytes} KB of shared memory for a CTA",
            first.client.platform_version.splitlines()[-1],
        ]
    return ", ".join(facts)


def kernel_cache() -> str:
    if (folder := disk_cache.folder()) is None:
        return "off"
    sizes = [status.st_size for status in disk_cache.entries(folder).values()]
    return f"{folder} (entries: {len(sizes)}, {sum(sizes) >> 20} of {disk_cache.MOST_BYTES >> 20} MiB)"


def typical_calls() -> dict[str, tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments and the options of each, by its description."""

    def tensors(q_rows: tuple[int, ...], kv_rows: tuple[int, ...], dim: int, dtype: Any) -> tuple[Any, ...]:
        k = jax.ShapeDtypeStruct((*kv_rows, 8, dim), dtype)
        return jax.ShapeDtypeStruct((*q_rows, 32, dim), dtype), k, k

    dense = functools.partial(tensors, (2, 4096), (2, 4096))
    integers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    packed = *tensors((8192,), (8192,), 64, jnp.float16), integers((9,))
    paged = *tensors((8, 1), (2048, 16), 128, jnp.bfloat16), integers((8, 256)), integers((8,))
    heads, latents = (jax.ShapeDtypeStruct((8, 4096, n, 576), jnp.bfloat16) for n in (128, 1))
    tokens = {"v_dim": 512, "block_indices": integers((8, 4096, 1, 2048)), "block_size": 1}
    descales = {f"{name}_descale": 1.0 for name in "qkv"}
    return {
        "attention, bfloat16, dim 128, causal": (dense(128, jnp.bfloat16), {"causal": True}),
        "attention, float8_e4m3fn, dim 128": (dense(128, jnp.float8_e4m3fn), descales),
        "attention, float32, dim 64": (dense(64, jnp.float32), {}),
        "attention, bfloat16, dim 512": (dense(512, jnp.bfloat16), {}),
        "varlen_attention, float16, dim 64": (packed, {"causal": True}),
        "paged_attention, bfloat16, dim 128": (paged, {}),
        "paged_attention, latent 576": (
            (heads, latents, None, integers((8,)), integers((8,))),
            {"v_dim": 512},
        ),
        "selection_attention, latent 576": ((heads, latents, None), tokens),
    }


def kernels_for(arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    try:
        backend, fallback = choice_for(*arguments, **options)
    except ValueError as error:
        return f"none. {error}"
    return f"{backend}: {fallback}" if fallback else backend


def decode(paged_attention: Callable[..., Any], q: Any, k: Any, v: Any) -> Any:
    """The last row of the causal call, from a cache in pages of 8 tokens."""
    pages = [x.reshape(-1, 8, *x.shape[2:]) for x in (k, v)]
    table = np.arange(len(pages[0])).reshape(len(q), -1)
    return paged_attention(q[:, -1:], *pages, table, [k.shape[1]] * len(q))


def self_check() -> bool:
    """A causal forward, its backward and a decode step in bfloat16, from JAX and, if installed, PyTorch."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((2, 200, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2, 4)]

    def results(function: Callable[..., Any], dtype: Any) -> list[np.ndarray]:
        def passes(q: Any, k: Any, v: Any, d_out: Any) -> tuple[Any, ...]:
            out, pull_back = jax.vjp(functools.partial(function, causal=True), q, k, v)
            row = out[:, -1:] if function is jaxflash.reference else decode(jaxflash.paged_attention, q, k, v)
            return out, *pull_back(d_out), row

        # Left to itself, XLA would skip some of the plain algorithm's roundings.
        program = jax.jit(passes, compiler_options={"xla_allow_excess_precision": False})
        return [np.asarray(x).astype(np.float32) for x in program(*(x.astype(dtype) for x in inputs))]

    exact, plain = (results(jaxflash.reference, dtype) for dtype in (jnp.float32, jnp.bfloat16))
    print(f"\nSelf-check, causal in bfloat16 on the {jaxflash.backend_for(*inputs[:3], causal=True)} kernels")
    passed = report(results(jaxflash.attention, jnp.bfloat16), exact, plain)
    try:
        importlib.import_module("torch_bridge")
    except ImportError as error:
        print(f"\ntorch_bridge is not checked, since it cannot be imported: {error}")
        return passed
    return report(through_the_bridge(inputs), exact, plain) and passed


def through_the_bridge(inputs: list[np.ndarray]) -> list[np.ndarray]:
    import torch

    from torch_bridge import flash_attn, paged_attention
    from torch_bridge._runtime import transport

    on_gpu = torch.cuda.is_available() and current_target().platform == "cuda"
    device = torch.device("cuda:0" if on_gpu else "cpu")
    route = "direct launch" if transport.direct_gpu(device) else "DLPack"
    print(f"\nThe same from PyTorch on {device}, by {route}")
    *qkv, d_out = (torch.tensor(x.astype(np.float32)).to(device, torch.bfloat16) for x in inputs)
    row = decode(paged_attention, *qkv)
    out = flash_attn(*(x.requires_grad_() for x in qkv), causal=True)
    return [x.float().numpy(force=True) for x in (out, *torch.autograd.grad(out, qkv, d_out), row)]


def report(ours: list[np.ndarray], exact: list[np.ndarray], plain: list[np.ndarray]) -> bool:
    """Applies FlashAttention's rule: twice the error of the plain algorithm in bfloat16, plus a rounding."""
    passed = True
    for name, x, wide, narrow in zip(("out", "dq", "dk", "dv", "decode"), ours, exact, plain, strict=True):
        error = np.abs(x - wide).max()
        allowed = 2 * np.abs(narrow - wide).max() + float(jnp.finfo(jnp.bfloat16).eps) * np.abs(wide).max()
        passed &= (within := bool(error <= allowed))
        print(f"  {name:6}  error {error:.1e}, allowed {allowed:.1e}  {'ok' if within else 'WRONG'}")
    return passed


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU may be in use.
    print(f"Versions: {', '.join(versions())}")
    print(f"System: {platform.platform()}\nDevice: {device()}")
    print(f"Kernel cache of torch_bridge: {kernel_cache()}\n\nKernels")
    for name, call in typical_calls().items():
        print(f"  {name:38}{kernels_for(*call)}", flush=True)
    passed = self_check()
    print("The self-check passed." if passed else "The self-check FAILED.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
