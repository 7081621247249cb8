"""Shows tensors to jaxflash's host code, with a `Size` for each length, count and stride.

It does with strides what `jaxflash/_transforms/jit.py` does with reshapes and constants.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from jaxflash._aot import trial
from jaxflash._base.dynamic_size import Ramp, Real, Size
from jaxflash._core.dropout import Rate
from jaxflash._core.kv_append import Places, Tokens
from jaxflash._core.scores import LEAST_FACTOR
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import AXES, TABLES, Extras, Gradients, Saved, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels import backends
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.mosaic.append_kv_kernel import append
from jaxflash._kernels.mosaic.launch import launcher, usable_sms
from jaxflash._kernels.mosaic.split_kv.scheduler import SplitScheduler
from torch_bridge._runtime.direct.layouts import Layout, layouts_of, spread
from torch_bridge._runtime.direct.operands import likely_saved
from torch_bridge._runtime.direct.steps import Step
from torch_bridge._runtime.driver import Gpu
from torch_bridge._runtime.formulas import cached

_TUNED: list[Any] = [*tuning.FORWARD, *tuning.FP8_FORWARD, *tuning.FUSED_BACKWARD, *tuning.DQ]
_TUNED += tuning.FUSED_BACKWARD_IN_TURN
_THRESHOLDS = {row.keys * n for row in _TUNED for n in (1, 2)}
# The lengths at which tiles change, with and without `causal`, and others close enough to meet every split.
_LENGTHS = sorted({*_THRESHOLDS, *(round(128 * 1.3**n) for n in range(22))} - {0})
_LONG_LIST = 4096
_WINDOW = "window_left", "window_right"
_ALONG = {"q_segment_ids": 2, "kv_segment_ids": 3}


def forward(*call: Any) -> Sequence[Any]:
    """From `(spec, q, k, v, extras)`, by the kernel set that the GPU has for them."""
    return _kernel_set(call).forward(*call)


def backward(call: Sequence[Any], saved: Saved, lists: Any = None) -> Gradients:
    return _kernel_set(call).launch_backward(*call, saved, lists)


def _kernel_set(call: Sequence[Any]) -> ModuleType:
    return backends.kernel_set(backends.announced(backends.choose(launcher.get().target, *call), call[1]))


def _records(given: Sequence[Any]) -> tuple[Any, Any, Any, Extras, list[Any]]:
    """Reads a step's flat operands: q, k, v, the members of `Extras`, and in a backward those of `Saved`."""
    (q, k, v, *rest), count = given, len(Extras._fields)
    return q, k, v, Extras._make(rest[:count]), rest[count:]


def _extras(given: Extras, batch: int, sequences: int, heads: int, kv_heads: int) -> Extras:
    """Broadcasts each extra to `[batch, *AXES]`, and leaves out the page table, the lists and the `TABLES`.

    In a dense call `sequences` is the constant 1, and in a packed or paged one `batch` is.
    """
    sizes = {
        "offsets": sequences + 1,
        "sequences": sequences,
        "heads": heads,
        "kv_heads": kv_heads,
        "words": 2,
    }
    members = {}
    for name, x in given._replace(page_table=None, selected=None, **dict.fromkeys(TABLES))._asdict().items():
        if x is not None:
            absent = 1 if "sequences" in AXES[name] and not isinstance(sequences, Size) else None
            members[name] = spread(x, (batch, *(sizes[axis] for axis in AXES[name])), absent)
            if AXES[name] == ("offsets",):  # Their stride is nearly always 1, so it is compiled in.
                members[name] = dataclasses.replace(members[name], strides=(0, *x.strides))
    if given.dropout_key is not None:
        members.setdefault("batch_ids", Ramp((batch, sequences), 0, 1))
        members.setdefault("head_ids", Ramp((1, heads), 0, 1))
    return Extras(**members)


def _width(table: Layout | None) -> int:
    """The columns of a page table: the constant 1 if each sequence lies in a page of its own."""
    return Size(table.shape[1]) if table and len(table.shape) == 2 else 1


def _table(table: Layout | None, shape: tuple[int, ...]) -> Any:
    if table is None:
        return Ramp(shape, 0, 1)
    return spread(table, shape, len(shape) - 1 if len(table.shape) == 1 else None)


def _selected(lists: Layout | None, batch: int, rows: int) -> Any:
    """`Extras.selected`, from a row-major tensor."""
    return lists and lists.as_row_major(batch, rows, lists.shape[-2], Size(lists.shape[-1]))


def _halves(k: Layout, v: Layout | None) -> tuple[Any, Any]:
    return k.halves() if len(k.shape) == 5 else (k, v)


def _with_sizes(spec: Spec, **paging: Any) -> Spec:
    """Makes arguments of the numbers that a program is apt to change, so that new ones compile nothing."""
    changes: dict[str, Any] = {"sm_margin": Size(spec.sm_margin)}
    for name in _WINDOW:
        if (bound := getattr(spec, name)) is not None:
            changes[name] = Size(min(bound, FAR))
    if spec.scale is not None and spec.scale > LEAST_FACTOR:
        changes["scale"] = Real(spec.scale)
    if spec.dropout_rate:
        threshold, gain = Rate.of(spec.dropout_rate)
        changes["dropout_rate"] = Rate(Size(threshold), Real(gain))
    return dataclasses.replace(spec, paging=spec.paging and spec.paging._replace(**paging), **changes)


def _as_if_padded(extras: Extras, limits: Layout, q_offset: int) -> Extras:
    """Gives a dense call the lengths that it lacks, with values that change nothing."""
    zero, far = (limits._replace(shape=(), strides=(), offset=offset) for offset in (0, 4))
    neutral = {"kv_starts": zero, "kv_lengths": far, "q_lengths": far, "q_offset": q_offset}
    return extras._replace(**{name: x for name, x in neutral.items() if getattr(extras, name) is None})


def _with_offsets(extras: Extras, sequences: int, q_len: int | None) -> Extras:
    return extras if q_len is None else extras._replace(cu_seqlens_q=Ramp((1, sequences + 1), 0, q_len))


def _query_counts(q: Layout, k: Layout, heights: Sequence[int]) -> list[int]:
    """1, and the fewest queries whose packed GQA groups exceed each height."""
    return [1, *(rows // (q.shape[-2] // k.shape[-2]) + 1 for rows in heights)]


class Forward(Step):
    """A dense or packed forward. Its operands are q, k and v, with at most one batch axis, and the extras."""

    has_general_kernels = True

    def launch(self, *sizes: int) -> Sequence[Any]:
        return forward(*self.operands(sizes))

    def operands(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        """`(spec, q, k, v, extras)` for the kernel set. `sizes` replace `(sequences, q rows, kv rows)`."""
        q, k, v, extras, _ = _records(self.given)
        count = extras.cu_seqlens_q.shape[0] - 1 if extras.packed else (1, *q.shape)[-4]
        count, q_rows, kv_rows = map(Size, sizes or (count, q.shape[-3], k.shape[-3]))
        batch, sequences = (1, count) if extras.packed else (count, 1)
        tensors = q.rows(batch, q_rows), k.rows(batch, kv_rows), v.rows(batch, kv_rows)
        if self.limits is not None and not extras.packed:
            extras = _as_if_padded(extras, self.limits, kv_rows - q_rows)
        tables = {
            name: x.table(batch, q_rows, kv_rows, _ALONG.get(name))
            for name in TABLES
            if (x := getattr(extras, name))
        }
        selected = _selected(extras.selected, batch, q_rows)
        extras = _extras(extras, batch, sequences, q.shape[-2], k.shape[-2])._replace(
            **tables, selected=selected
        )
        # A window caps the keys that count for the choice of tiles, and a later call may have a wider one.
        wide: Any = {name: FAR for name in _WINDOW if sizes and getattr(self.static, name) is not None}
        return _with_sizes(dataclasses.replace(self.static, **wide)), *tensors, extras

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        counts = _query_counts(self.given[0], self.given[1], (16, 64))
        return ((1, queries, keys) for keys in _LENGTHS for queries in (*counts, 65, keys, _LENGTHS[-1]))

    @staticmethod
    def likely_backward(
        gpu: Gpu, static: Any, given: Sequence[Any]
    ) -> tuple[type[Step], Any, Sequence[Any]] | None:
        q, _, v, extras, _ = _records(given)
        if torch.are_deterministic_algorithms_enabled():
            static = dataclasses.replace(static, deterministic=True)
        static = dataclasses.replace(static, with_max=False)
        return Backward, static, (*given, *likely_saved(static, q, v, static.gives_lse_error(extras)))

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:] if len(self.given[0].shape) == 3 else shape


class Backward(Forward):
    """A backward. It takes the forward's operands and then `Saved`, and gives what `launch_backward` does."""

    is_backward = True

    def launch(self, *sizes: int) -> Sequence[Any]:
        spec, q, k, v, extras = self.operands(sizes)
        out, lse, d_out, d_lse, lse_error = _records(self.given)[-1]
        saved = Saved(
            out.rows(*q.shape[:2]),
            spread(lse, q.shape[:3]),
            d_out.rows(*q.shape[:2]),
            spread(d_lse, q.shape[:3]),
            spread(lse_error, q.shape[:3]),
        )
        return backward((spec, q, k, v, extras), saved)[:-1]  # No call with a function comes this way.

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        packed = _records(self.given)[3].packed
        for count, length in itertools.product((1, 8, 64), _LENGTHS):
            yield count, length * count**packed, length * count**packed
        if not packed:  # Many queries on few keys are split.
            yield from ((1, _LENGTHS[-1], length) for length in _LENGTHS)

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return super().shown(shape) if len(shape) == 4 else shape


class Paged(Step):
    """A paged forward. Its operands are q, the cache and the extras, with strides that `Paged.takes`."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        return forward(*self.operands(sizes))

    def operands(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        (q, k, v, given, _), paging = _records(self.given), self.static.paging
        q, (k, v) = q.tokens(), _halves(k, v or k)
        sequences = given.cu_seqlens_q.shape[0] - 1 if given.packed else q.shape[0] // paging.q_len
        # Other sizes multiply the room for each sequence's keys.
        sequences, tokens, room = map(Size, sizes or (sequences, q.shape[0], 1))
        (k, strides), (v, _), width = k.pages(), v.pages(), _width(given.page_table)
        q_len = None if given.packed else tokens // sequences
        # A page that holds a whole sequence is as long as one, and any other has a size worth compiling in.
        page_size = paging.page_size if isinstance(width, Size) else paging.page_size * room
        width = width * room if isinstance(width, Size) else 1
        spec = _with_sizes(
            self.static,
            page_size=page_size,
            pages=Size(paging.pages),
            fused=False,
            q_len=q_len,
            strides=tuple(map(Size, strides)),
        )
        extras = _extras(given, 1, sequences, q.shape[-2], k.shape[-2])
        table = _table(given.page_table, (1, sequences, width))
        lists = given.selected
        if lists and sizes:  # Long enough to be split.
            lists = lists._replace(shape=(*lists.shape[:-1], _LONG_LIST))
        extras = extras._replace(page_table=table, selected=_selected(lists, 1, tokens))
        tensors: tuple[Any, Any, Any] = q.rows(1, tokens), k.rows(1, Size(FAR)), v.rows(1, Size(FAR))
        return spec, *tensors, _with_offsets(extras, sequences, q_len)

    @staticmethod
    @cached
    def takes(keys: tuple[Any, ...]) -> tuple[bool, bool]:
        """Whether q's tokens lie evenly, and whether keys and values share rows that an int32 counts."""
        q, k, v = layouts_of(keys)
        k, v = _halves(k, v)
        (page, key), (pages, page_size) = k.pages()[1], k.shape[:2]
        shared = v is None or v.pages()[1] == (page, key)
        return q.tokens() is not None, shared and pages * page + page_size * key < 2**31

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        q, k = self.given[:2]
        # Rows for each height of a tile, and for wide heads more than a team of CTAs takes.
        heights = (16, 32, 64, 1024) if tuning.is_wide(k.shape[-1], self.static.paging.v_dim) else (16, 64)
        return ((1, q_len, FAR) for q_len in _query_counts(q, k, heights))

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        q_len = self.static.paging.q_len
        return shape[1:] if q_len is None else (shape[1] // q_len, q_len, *shape[2:])


class Plan(Step):
    """`plan_paged`. From the extras of a `plan_call` to the split-KV scheduler's table of work tiles."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        (spec, heads, kv_heads), given = self.static, Extras(*self.given)
        sequences = Size(given.kv_lengths.shape[0])
        q_len = None if given.packed else Size(spec.paging.q_len)
        spec = _with_sizes(spec, q_len=q_len)
        extras = _with_offsets(_extras(given, 1, sequences, heads, kv_heads), sequences, q_len)
        ctas = launcher.get().target.ctas_per_sm * usable_sms(spec)
        splitting = Splitting(spec, extras, 1, FAR, heads, FAR, kv_heads, ctas).with_room()
        return dataclasses.replace(SplitScheduler.of(splitting, 64, 64, 16), tall=True).tabulate()[:1]


class Append(Step):
    """`append_kv`. Its operands are the cache, the arrays of `Tokens`, and their `Places`."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        return append(*self.operands())[1:]

    def operands(self) -> tuple[Any, ...]:
        k_pages, v_pages, k, v, q, cos, sin, k_descale, v_descale, *places = self.given
        table, lengths, offsets, starts, slots, positions = places
        k_pages, v_pages = _halves(k_pages, v_pages)
        token = (1, *map(Size, k.shape[:-2]))[-2:]
        sequences = Size(offsets.shape[0] - 1) if offsets else token[0]

        def with_heads(x: Any, *outer: int) -> Any:
            return x and spread(x, (*outer, *x.shape[-2:]))

        caches: Any = [with_heads(x, *map(Size, k_pages.shape[:2])) for x in (k_pages, v_pages)]
        places = Places(
            page_table=_table(table, (sequences, _width(table))) if slots is None else None,
            kv_lengths=spread(lengths, (sequences,)),
            cu_seqlens_q=spread(offsets, (sequences + 1,)),
            kv_starts=spread(starts, (sequences,)),
            slots=spread(slots, token),
            positions=spread(positions, token),
        )
        arrays = (
            *(with_heads(x, *token) for x in (k, v, q)),
            *(x and spread(x, (Size(x.shape[0]), x.shape[1])) for x in (cos, sin)),
            *(spread(x, (sequences, k.shape[-2])) for x in (k_descale, v_descale)),
        )
        return self.static, caches, Tokens._make((*arrays, places))

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[-len(self.given[2].shape) :]


class Trial(Step):
    """The first kernel on a GPU. Its operand is `[rows, 1, trial.WIDTH]`."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        return [trial.run(self.given[0].rows(1, Size(self.given[0].shape[0])))]
