"""How a call's options travel: the static ones in a `Spec`, the arrays in an `Extras`."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxflash._base.dynamic_size import greatest
from jaxflash._core.paging import Paging
from jaxflash._score_ir.graph import Node

type Backend = Literal["hopper", "portable"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The static options. With the operands' shapes, it is the only key of a compiled kernel.

    Attributes:
        out_dtype: the dtype of the output.
        scale: the factor on `q·k`, or None when `Extras.scale` holds it.
        causal: whether keys after a query's position are hidden.
        window_left: how far back a query sees, or None when that is open or in `Extras`.
        window_right: the same, looking ahead.
        softcap: the bound that a tanh puts on the scaled scores, if any.
        mask_function: the graph of a `mask` that is a function.
        score_function: that of `score_mod`.
        dropout_rate: the share of the weights that are dropped.
        deterministic: whether the gradients must have the same bits on every run.
        tf32: whether fp32 inputs may be multiplied in TF32.
        learned: the members of `Extras` whose gradients the backward is to serve, and the numbers of
            such `score_arrays`.
        partial_keys: whether the backward's output and lse may be over more keys than it is given.
        paging: how the cache is laid out, in a paged call.
        block_size: how many keys a block has, in a call with `Extras.selected`.
        with_max: whether such a call's forward also gives each row's largest score.
        num_splits: into how many parts each sequence's keys are cut, if the caller has said.
        batch_invariant: whether that number may depend on nothing but the sequence itself.
        sm_margin: how many multiprocessors to leave free.
        backend: the kernel set that the caller named, if any.
    """

    out_dtype: np.dtype
    scale: float | None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    mask_function: Node | None = None
    score_function: Node | None = None
    dropout_rate: float = 0.0
    deterministic: bool = False
    tf32: bool = False
    learned: frozenset[str | int] = frozenset()
    partial_keys: bool = False
    paging: Paging | None = None
    block_size: int | None = None
    with_max: bool = False
    num_splits: int | None = None
    batch_invariant: bool = False
    sm_margin: int = 0
    backend: Backend | None = None

    @property
    def raw_dq(self) -> bool:
        """Whether dQ comes in fp32 and without the factor `scale`, whose own gradient follows from that."""
        return "scale" in self.learned

    @property
    def learned_arrays(self) -> tuple[int, ...]:
        return tuple(sorted(x for x in self.learned if isinstance(x, int)))

    @property
    def functions(self) -> list[Node]:
        return [x for x in (self.mask_function, self.score_function) if x is not None]

    def gives_lse_error(self, extras: "Extras") -> bool:
        """Whether the forward also returns what rounding took from the lse. At -1e9, that is `log(keys)`."""
        return extras.shifts_scores and self.paging is None

    def usable(self, num_sms: int) -> int:
        """How many of a device's multiprocessors the call may take."""
        return greatest(num_sms - self.sm_margin, 1)

    def dq_dtype(self, q: Any) -> np.dtype:
        return np.dtype(np.float32) if self.raw_dq else q.dtype

    def v_dim(self, v: Any) -> int:
        """How many columns of v are values."""
        return v.shape[-1] if self.paging is None else self.paging.v_dim


class Extras(NamedTuple):
    """The optional arrays of a call, or inside a kernel their refs. None means absent.

    Each has the batch's axes and then its `AXES`, and one of size 1 serves the whole axis. A packed
    call has `cu_seqlens_q` and `cu_seqlens_k`, and each entry of its batch holds `sequences` sequences.
    In a dense call `sequences` is 1. Integers are int32, and their values are not trusted.
    """

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    kv_starts: Any = None
    q_offset: Any = None
    window_left: Any = None
    window_right: Any = None
    scale: Any = None  # fp32
    alibi_slopes: Any = None  # fp32
    sinks: Any = None  # fp32
    dropout_key: Any = None
    batch_ids: Any = None  # With `head_ids`, what dropout knows a sequence and a head by.
    head_ids: Any = None
    bias: Any = None  # bf16, fp16 or fp32
    mask: Any = None  # bool
    q_segment_ids: Any = None  # Padding is `Q_PADDING` here,
    kv_segment_ids: Any = None  # and `KV_PADDING` here.
    page_table: Any = None
    splits: Any = None  # From a plan.
    q_descale: Any = None  # fp32
    k_descale: Any = None  # fp32
    v_descale: Any = None  # fp32
    mask_arrays: Any = None  # A tuple of the arrays that a mask function reads, if there is such a function.
    score_arrays: Any = None  # The same for a score function.
    batch_numbers: Any = None  # With `head_numbers`, what those functions know a sequence and a head by.
    head_numbers: Any = None
    block_kinds: Any = None  # int8, from a `BlockMask`.
    selected: Any = None  # Each query's blocks, as `selection.py` arranges them.

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        """How many sequences each entry of the batch holds."""
        return self.cu_seqlens_q.shape[-1] - 1 if self.packed else 1

    @property
    def sparse(self) -> bool:
        """Whether data or a function hides keys, so that the blocks to visit must be listed."""
        return self.hides_by_tables or self.mask_arrays is not None

    @property
    def shifts_scores(self) -> bool:
        """Whether a bias or a score function may move a whole row far from 0, as a mask of -1e9 does."""
        return self.bias is not None or self.score_arrays is not None

    @property
    def hides_by_tables(self) -> bool:
        return self.mask is not None or self.q_segment_ids is not None


# The segment ids of padding, which differ so that it equals nothing.
Q_PADDING, KV_PADDING = -1, -2
# These are floats, and differentiable.
REAL = ("scale", "alibi_slopes", "sinks", "bias")
# These are the factors on arrays in fp8.
DESCALES = ("q_descale", "k_descale", "v_descale")
# These have a value for each score, and reach a kernel set as a `Broadcast`. Packed calls have none.
TABLES = ("bias", "mask", "q_segment_ids", "kv_segment_ids")
# These are tuples of flat arrays in any dtype, which reach a kernel set as `Broadcast`s too.
CLOSED_OVER = ("mask_arrays", "score_arrays")
AXES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ("offsets",)),
    **dict.fromkeys(("q_lengths", "kv_lengths", "kv_starts", "splits"), ("sequences",)),
    **dict.fromkeys(("batch_ids", "batch_numbers"), ("sequences",)),
    **dict.fromkeys(("q_offset", "window_left", "window_right", "scale"), ()),
    **dict.fromkeys(("sinks", "head_ids", "head_numbers"), ("heads",)),
    "alibi_slopes": ("sequences", "heads"),
    "dropout_key": ("words",),
    "page_table": ("sequences", "pages"),
    **dict.fromkeys(DESCALES, ("sequences", "kv_heads")),
    **dict.fromkeys(TABLES, ("heads", "q", "kv")),
    **dict.fromkeys(CLOSED_OVER, ("entries",)),
    "block_kinds": ("heads", "q", "kv"),
    "selected": ("q", "kv_heads", "choices"),
}


class Saved(NamedTuple):
    """What a backward step takes after the inputs: the forward's results, and their gradients."""

    out: Any
    lse: Any
    d_out: Any
    d_lse: Any
    lse_error: Any = None  # See `Spec.gives_lse_error`.


class Gradients(NamedTuple):
    """What a backward step gives. The last four are None unless `Spec.learned` asks for them.

    Attributes:
        delta: for "sinks". Each row's `dO·O - d_lse`, shaped like the lse and undefined where that is -inf.
        d_slopes: for "alibi_slopes". Each row's part of its slope's gradient, shaped likewise.
        d_bias: for "bias", in its shape and dtype.
        d_arrays: a tuple, with the same for each of `Spec.learned_arrays`.
    """

    dq: Any
    dk: Any
    dv: Any
    delta: Any = None
    d_slopes: Any = None
    d_bias: Any = None
    d_arrays: Any = None
