"""How a call's options travel: the static ones in a `Spec`, the arrays in an `Extras`."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

type Backend = Literal["hopper", "portable"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The static options. With the operands' shapes, it is the only key of a compiled kernel.

    Attributes:
        out_dtype: the dtype of the output.
        scale: the factor on `q·k`, or None when `Extras.scale` holds it.
        causal: whether keys after a query's position are hidden.
        window_left: how far back a query sees, or None when that is open or in `Extras`.
        window_right: the same, looking ahead.
        raw_dq: the backward returns dQ in fp32 and without the factor `scale`, from which the
            gradient of a traced scale follows.
        backend: the kernel set that the caller named, if any.
    """

    out_dtype: np.dtype
    scale: float | None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    raw_dq: bool = False
    backend: Backend | None = None


class Extras(NamedTuple):
    """The optional arrays of a call, or inside a kernel their refs. None means absent.

    The first axis of each is the batch, or has size 1 and serves the whole batch. A packed call has
    `cu_seqlens_q` and `cu_seqlens_k`, and each entry of its batch holds `sequences` sequences. In a
    dense call `sequences` is 1. Integers are int32, and their values are not trusted.
    """

    cu_seqlens_q: Any = None  # [batch, sequences + 1]
    cu_seqlens_k: Any = None  # [batch, sequences + 1]
    q_lengths: Any = None  # [batch, sequences]
    kv_lengths: Any = None  # [batch, sequences]
    kv_starts: Any = None  # [batch, sequences]
    q_offset: Any = None  # [batch]
    window_left: Any = None  # [batch]
    window_right: Any = None  # [batch]
    scale: Any = None  # [batch], fp32
    mask: Any = None  # [batch, heads, q, kv], bool; any axis may have size 1

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        """How many sequences each entry of the batch holds."""
        return self.cu_seqlens_q.shape[1] - 1 if self.packed else 1
