"""How a call's options travel: the static ones in a `Spec`, the arrays in an `Extras`."""

import collections
import dataclasses
import typing
from typing import Annotated, Any, Literal, NamedTuple

import jax
import numpy as np

from jaxflash._base.dynamic_size import greatest
from jaxflash._core.options import NUMBERS, OPTIONS, PER_HEAD
from jaxflash._core.paging import Paging
from jaxflash._score_ir.graph import Node

type Backend = Literal["hopper", "ampere", "portable"]
# One record holds JAX or NumPy arrays, PyTorch's tensors, or a kernel's refs, and None for what is absent.
# No checker can tell which, or follow "present if learned", so these names document and ask for no asserts.
type Array = Any
type Int32 = Array
type Float32 = Array
type PerScore = Array  # It reaches a kernel set as a `Broadcast`.
type ClosedOver = Array  # A tuple of flat arrays in any dtype, which reach a kernel set as `Broadcast`s.


def _with_numbers[T](spec: type[T]) -> type[T]:
    """Adds a field for each `Number`. The class declares only those that code reads by name."""
    for name in [name for name in NUMBERS if name not in spec.__annotations__]:
        spec.__annotations__[name] = float | None
        setattr(spec, name, NUMBERS[name].off)
    return spec


def _with_arrays(extras: Any) -> Any:
    """Likewise, appends a member for each `PerHead`."""
    names = [*dict.fromkeys([*extras._fields, *PER_HEAD])]
    wider = collections.namedtuple("Extras", names, defaults=[None] * len(names))  # type: ignore[misc]
    for name in vars(extras).keys() - vars(wider).keys() | {"__doc__", "__annotations__"}:
        setattr(wider, name, getattr(extras, name))
    return wider


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
@_with_numbers
class Spec:
    """The static options. With the operands' shapes, it is the only key of a compiled kernel."""

    out_dtype: np.dtype
    # The factor on `q·k`, or None when `Extras.scale` holds it. As a `Real` it exceeds `scores.LEAST_FACTOR`.
    scale: float | None
    causal: bool = False
    window_left: int | None = None  # How far back a query sees, or None when that is open or in `Extras`.
    window_right: int | None = None  # The same, looking ahead.
    softcap: float | None = None
    mask_function: Node | None = None  # The graph of a `mask` that is a function.
    score_function: Node | None = None  # The graph of `score_mod`.
    dropout_rate: float = 0.0
    deterministic: bool = False  # Whether the gradients must have the same bits on every run.
    tf32: bool = False  # Whether fp32 inputs may be multiplied in TF32.
    # The members of `Extras` whose gradients are wanted, and the numbers of such `score_arrays`.
    learned: frozenset[str | int] = frozenset()
    partial_keys: bool = False  # Whether the backward's output and lse may be over more keys than it gets.
    paging: Paging | None = None  # How the cache is laid out, in a paged call.
    latent: bool = False  # Whether v is the leading columns of k. A kernel may then leave v unread.
    block_size: int | None = None  # How many keys a block has, in a call with `Extras.selected`.
    block_parts: int = 1  # How many such blocks each of the caller's indices names.
    assume_unique: bool = False  # Whether the caller promises that no query names a block twice.
    with_max: bool = False  # Whether the forward's last result is each row's largest score.
    num_splits: int | None = None  # The split-KV count of every sequence, if the caller has said.
    batch_invariant: bool = False  # Whether that count may depend on nothing but the sequence itself.
    sm_margin: int = 0  # How many SMs to leave free.
    backend: Backend | None = None  # The kernel set that the caller named, if any.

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

    def row_results(self, extras: "Extras") -> int:
        """How many results follow the output: the lse, perhaps its error, and perhaps each row's maximum."""
        return 1 + self.gives_lse_error(extras) + self.with_max

    def usable(self, num_sms: int) -> int:
        """How many of a device's SMs the call may take."""
        return greatest(num_sms - self.sm_margin, 1)

    def dq_dtype(self, q: Array) -> np.dtype:
        return np.dtype(np.float32) if self.raw_dq else q.dtype

    def v_dim(self, v: Array) -> int:
        """How many columns of v are values."""
        return v.shape[-1] if self.paging is None else self.paging.v_dim


@_with_arrays
class Extras(NamedTuple):
    """The optional arrays of a call, or inside a kernel their refs. None means absent.

    Each has the batch's axes and then those beside it, or in its record in `options.py`. An axis of size 1
    is broadcast. A packed call has `cu_seqlens_q` and `cu_seqlens_k`, and each entry of its batch holds
    `sequences` sequences. In a dense call `sequences` is 1. The values of integers are not trusted.
    """

    cu_seqlens_q: Annotated[Int32, "offsets"] = None
    cu_seqlens_k: Annotated[Int32, "offsets"] = None
    q_lengths: Annotated[Int32, "sequences"] = None
    kv_lengths: Annotated[Int32, "sequences"] = None
    kv_starts: Annotated[Int32, "sequences"] = None
    q_offset: Int32 = None
    first_key: Int32 = None  # In a ring, where key 0 stands in the whole sequence. It moves the queries too.
    window_left: Int32 = None
    window_right: Int32 = None
    scale: Float32 = None
    alibi_slopes: Float32 = None
    sinks: Float32 = None
    dropout_key: Annotated[Int32, "words"] = None
    batch_ids: Annotated[Int32, "sequences"] = None  # What dropout knows a sequence by,
    head_ids: Annotated[Int32, "heads"] = None  # and a head.
    bias: PerScore = None  # bf16, fp16 or fp32
    mask: Annotated[PerScore, "heads", "q", "kv"] = None  # bool
    q_segment_ids: Annotated[PerScore, "heads", "q", "kv"] = None  # Padding is `Q_PADDING` here,
    kv_segment_ids: Annotated[PerScore, "heads", "q", "kv"] = None  # and `KV_PADDING` here.
    page_table: Annotated[Int32, "sequences", "pages"] = None
    splits: Annotated[Int32, "sequences"] = None  # A plan's split-KV counts.
    q_descale: Annotated[Float32, "sequences", "kv_heads"] = None
    k_descale: Annotated[Float32, "sequences", "kv_heads"] = None
    v_descale: Annotated[Float32, "sequences", "kv_heads"] = None
    mask_arrays: Annotated[ClosedOver, "entries"] = None  # What a mask function reads, if there is one.
    score_arrays: Annotated[ClosedOver, "entries"] = None  # The same for a score function.
    batch_numbers: Annotated[Int32, "sequences"] = None  # What those functions know a sequence by,
    head_numbers: Annotated[Int32, "heads"] = None  # and a head.
    block_kinds: Annotated[Array, "heads", "q", "kv"] = None  # int8, from a `BlockMask`.
    selected: Annotated[Int32, "q", "kv_heads", "choices"] = None  # See `selection_lists.py`.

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
REAL = tuple(name for name in Extras._fields if name in OPTIONS)
# These are the factors on arrays in fp8.
DESCALES = ("q_descale", "k_descale", "v_descale")
# These are the `PerScore` members. Packed calls have none.
TABLES = ("bias", "mask", "q_segment_ids", "kv_segment_ids")
CLOSED_OVER = ("mask_arrays", "score_arrays")


def axes_of(record: Any) -> dict[str, tuple[str, ...]]:
    """The axes that stand beside each member of `Extras`, or of a record below."""
    return {name: typing.get_args(kind)[1:] for name, kind in record.__annotations__.items()}


AXES = axes_of(Extras) | {name: OPTIONS[name].axes or () for name in REAL}


class Saved(NamedTuple):
    """What a backward step takes after the inputs: the forward's results, and their gradients."""

    out: Annotated[Array, "q", "heads", "dim"]
    lse: Annotated[Float32, "q", "heads"]
    d_out: Annotated[Array, "q", "heads", "dim"]
    d_lse: Annotated[Float32, "q", "heads"]  # None counts as 0.
    lse_error: Annotated[Float32, "q", "heads"] = None  # See `Spec.gives_lse_error`.


class Tangents(NamedTuple):
    """What a tangent step takes after the inputs: their tangents, and what follows from the lse."""

    q_dot: Annotated[Array, "q", "heads", "dim"]
    k_dot: Annotated[Array, "kv", "kv_heads", "dim"]
    v_dot: Annotated[Array, "kv", "kv_heads", "dim"]
    shift: Annotated[Float32, "q", "heads"]  # See `softmax.backward_shift`.
    origin: Annotated[Float32, "q", "heads"]


class Gradients(NamedTuple):
    """What a backward step gives. The last four are None unless `Spec.learned` asks for them."""

    dq: Annotated[Array, "q", "heads", "dim"]
    dk: Annotated[Array, "kv", "kv_heads", "dim"]
    dv: Annotated[Array, "kv", "kv_heads", "dim"]
    delta: Annotated[Float32, "q", "heads"] = None  # `dO·O - d_lse`, undefined where the lse is -inf.
    d_slopes: Annotated[Float32, "q", "heads"] = None  # Each row's part of one per-head option's gradient.
    d_bias: Annotated[PerScore, "heads", "q", "kv"] = None  # In the shape and dtype of the bias.
    d_arrays: Annotated[ClosedOver, "entries"] = None  # Likewise, for each of `Spec.learned_arrays`.
