"""`jaxflash.quantize_fp8` in plain PyTorch, which `torch.compile` fuses."""

import operator
from typing import Any

import numpy as np
import torch

from jaxflash._api.checks.arguments import flag
from jaxflash._api.quantize import LARGEST, LEAST_DESCALE, Side, hadamard_matrix, quantize_call
from jaxflash._core.spec import DESCALES
from torch_bridge._runtime.arguments import FP8, Integers, StandIns, common_device
from torch_bridge._runtime.distributed import is_dtensor
from torch_bridge._runtime.shards import KEYS, PER_KV_HEAD, Shards


def quantize_fp8(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: Integers | None = None,
    cu_seqlens_k: Integers | None = None,
    *,
    q_lengths: Integers | None = None,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    hadamard: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """`jaxflash.quantize_fp8` on tensors, which describes the arguments.

    Returns:
        q, k and v in float8_e4m3fn, and a dict of `q_descale`, `k_descale` and `v_descale` to pass on
        with `**`. Each is `[*batch, kv_heads]` or `[sequences, kv_heads]`, in float32.
    """
    device = common_device(q=q, k=k, v=v)
    arguments: dict[str, Any] = dict(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    arguments.update(q_lengths=q_lengths, kv_lengths=kv_lengths, kv_starts=kv_starts, segment_ids=segment_ids)
    if is_dtensor(q):
        return _on_shards(arguments, hadamard)
    if not torch.compiler.is_compiling():
        flag("hadamard", hadamard)
        quantize_call(**StandIns().replace(**arguments))
    paired = isinstance(segment_ids, tuple) and not any(isinstance(x, int) for x in segment_ids)
    ids: Any = segment_ids if paired else (segment_ids, segment_ids)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    queries = Side(*[_on(device, x) for x in (cu_seqlens_q, None, q_lengths, ids[0])])
    keys = Side(*[_on(device, x) for x in (cu_seqlens_k, kv_starts, kv_lengths, ids[1])])
    if hadamard:
        q, k = _rotated(q, k)
    results = [_quantize(x, side, k.shape[-2]) for x, side in ((q, queries), (k, keys), (v, keys))]
    (q, k, v), descales = zip(*results, strict=True)
    return q, k, v, dict(zip(DESCALES, descales, strict=True))


def _on_shards(arguments: dict[str, Any], hadamard: bool) -> Any:
    shards = Shards(arguments["q"], arguments["k"])
    heads, kv_heads, ranks = shards.sizes["heads"], shards.sizes["kv_heads"], shards.ranks("heads")
    if kv_heads != heads and kv_heads % ranks:
        raise ValueError(
            f"The heads of a KV head share a descale, but {ranks} ranks split those of the {kv_heads} "
            "kv_heads. Repeat k and v until each rank has a head of its own."
        )
    q, k, v, descales = quantize_fp8(**shards.local(arguments), hadamard=hadamard)
    axes = PER_KV_HEAD if arguments["cu_seqlens_q"] is None else ("sequences", "kv_heads")
    descales = {name: shards.whole(x, axes) for name, x in descales.items()}
    return shards.whole(q), shards.whole(k, KEYS), shards.whole(v, KEYS), descales


def _on(device: torch.device, x: Any) -> torch.Tensor | None:
    if isinstance(x, int):  # A copy from the host cannot be captured in a CUDA graph.
        return torch.full((), x, device=device)
    if isinstance(x, np.ndarray):  # PyTorch refuses a reversed one, and warns of one that is read-only.
        x = x.copy()
    return None if x is None else torch.as_tensor(x, dtype=torch.int64, device=device)


def _rotated(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dim = operator.index(q.shape[-1])  # A compiler then takes it for a constant.
    matrix = hadamard_matrix(dim, torch, device=q.device)
    with torch.autocast(q.device.type, enabled=False):
        return q.float() @ matrix, k.float() @ matrix


def _quantize(x: torch.Tensor, side: Side, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` in fp8, and its descale."""
    shape, (sequence, live) = x.shape, _locate(side, x.shape[-3], x.device)
    x = torch.where(live[..., None, None], x, 0)
    x = x.reshape(*shape[:-2], kv_heads, shape[-2] // max(kv_heads, 1) * shape[-1])
    finite = x.isfinite()
    row_amax = _largest(torch.where(finite, x.detach().abs(), 0), -1).float()
    if sequence is None:
        amax = _largest(row_amax, -2)
    else:
        amax = row_amax.new_zeros(side.offsets.shape[0], kv_heads)
        amax = amax.scatter_reduce(0, sequence[:, None].expand(row_amax.shape), row_amax, "amax")
    descale = torch.where(amax > 0, (amax / LARGEST).clamp(min=LEAST_DESCALE), 1)
    by_row = descale[..., None, :] if sequence is None else descale[sequence]
    scaled = (x / by_row[..., None]).clamp(-LARGEST, LARGEST)
    rounded = torch.where(finite, scaled, torch.nan).to(FP8, memory_format=torch.contiguous_format)
    return rounded.view(shape), descale if sequence is None else descale[:-1]


def _largest(x: torch.Tensor, axis: int) -> torch.Tensor:
    """0 along an empty axis, which `amax` refuses."""
    return x.amax(axis) if x.shape[axis] else x.sum(axis)


def _locate(side: Side, rows: int, device: torch.device) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Each packed row's sequence, where one past the last stands for none, and which rows are no padding."""
    index, sequence = torch.arange(rows, device=device), None
    bounds: Any = [
        _on(device, end) if x is None else x for x, end in ((side.starts, 0), (side.lengths, rows))
    ]
    if side.offsets is None:
        start, stop = (x[..., None] for x in bounds)
    else:
        offsets, count = side.offsets.clamp(0, rows), side.offsets.shape[0] - 1
        sequence = (torch.searchsorted(offsets, index, right=True) - 1) % (count + 1)
        index = index - offsets[sequence]
        start, stop = (torch.nn.functional.pad(x.expand(count), (0, 1))[sequence] for x in bounds)
    live = (start <= index) & (index < stop)
    return sequence, live if side.segment_ids is None else live & (side.segment_ids >= 0)
