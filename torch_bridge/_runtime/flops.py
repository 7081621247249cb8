"""What the operators tell `FlopCounterMode`.

As for SDPA, the matmuls count in full, with no discount for what is masked. For each score, the forward has
`Q K^T` and `P V`. The backward has `Q K^T` again, dP, dV, dQ and dK.
"""

import importlib.abc
import importlib.machinery
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.library import custom_op

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[str, Callable[..., int]] = {}


def forward(arguments: dict[str, Any]) -> int:
    """Of a dense, packed, flex or selection call."""
    return 2 * _scores(arguments) * (arguments["q"].shape[-1] + arguments["v"].shape[-1])


def backward(arguments: dict[str, Any]) -> int:
    return 2 * _scores(arguments) * (3 * arguments["q"].shape[-1] + 2 * arguments["v"].shape[-1])


def paged(arguments: dict[str, Any], v_dim: int) -> int:
    """Where the lengths hold no values, each sequence is taken to fill its row of the page table."""
    q, offsets, table = arguments["q"], arguments.get("cu_seqlens_q"), arguments["page_table"]
    queries = [q.shape[1]] * q.shape[0] if offsets is None else _lengths(offsets)
    if queries is None or (keys := _values(arguments["kv_lengths"])) is None:
        pages = 1 if table is None else math.prod(np.shape(table)[1:])
        sequences = [(math.prod(q.shape[:-2]), pages * arguments["k_pages"].shape[-3])]
    else:
        sequences = list(zip(queries, np.broadcast_to(keys, len(queries)).tolist(), strict=True))
    return 2 * _within(sequences, arguments) * (q.shape[-1] + v_dim)


def _scores(arguments: dict[str, Any]) -> int:
    """Where the offsets hold no values, all tokens are taken for one sequence."""
    sequences = [(math.prod(arguments["q"].shape[:-2]), arguments["k"].shape[-3])]
    if (q_offsets := arguments.get("cu_seqlens_q", arguments.get("cu_seqlens"))) is not None:
        k_offsets = arguments.get("cu_seqlens_k")
        queries, keys = _lengths(q_offsets), _lengths(q_offsets if k_offsets is None else k_offsets)
        if queries is not None and keys is not None:
            sequences = list(zip(queries, keys, strict=True))
    return _within(sequences, arguments)


def _within(sequences: Sequence[tuple[int, int]], arguments: dict[str, Any]) -> int:
    """The scores of all heads, given each sequence's queries and keys. Of blocks, the chosen ones count."""
    if (indices := arguments.get("block_indices")) is not None:
        chosen = np.shape(indices)[-1] * int(arguments["block_size"])
        sequences = [(queries, torch.sym_min(keys, chosen)) for queries, keys in sequences]
    return arguments["q"].shape[-2] * sum(queries * keys for queries, keys in sequences)


def _values(x: Any) -> Any:
    """Integers on the host, or None for a meta tensor or a compiler's fake one."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.tolist() if type(x) is torch.Tensor and not x.is_meta else None


def _lengths(offsets: Any) -> list[int] | None:
    return None if (values := _values(offsets)) is None else np.diff(values).tolist()


def register(name: str, formula: Callable[..., int]) -> None:
    """`formula` takes the inputs of `torch.ops.torch_bridge.<name>`."""
    _formulas[name] = formula
    if counter := sys.modules.get(_COUNTER):
        _tell(counter, name)


def _tell(counter: ModuleType, name: str) -> None:
    operator = getattr(torch.ops.torch_bridge, name)
    counter.register_flop_formula(operator, get_raw=True)(lambda *inputs, out_val: _formulas[name](*inputs))


def report(arguments: dict[str, Any], out: torch.Tensor) -> None:
    """Has a call counted that went round the dispatcher, and later its backward."""
    _count(forward(arguments))
    if out.grad_fn is not None:
        later = backward(arguments)
        out.grad_fn.register_hook(lambda *_: _count(later))


@custom_op("torch_bridge::count_flops", mutates_args=())
def _count(flops: int) -> None:
    """Does nothing but be counted."""


_count.register_fake(lambda flops: None)
register("count_flops", lambda flops: flops)


class _WithTheCounter(importlib.abc.MetaPathFinder):
    """Registers the formulas when the program imports the counter, which loads Triton and so is slow.

    The first call would be too late, since a `FlopCounterMode` copies the formulas when it is made.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_tell(counter: ModuleType) -> None:
                load(counter)
                for operator in _formulas:
                    _tell(counter, operator)

            spec.loader.exec_module = load_and_tell
        return spec


sys.meta_path.insert(0, _WithTheCounter())
