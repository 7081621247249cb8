"""All that differs between a GPU and the interpreter: how to load, store and launch.

Only this module touches the Triton lowering, and only on the way to a GPU. JAX 0.12.2 removed that
lowering, and the CPU must work without it.
"""

import dataclasses
import functools
import importlib
import importlib.util
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.seqlens import Rows
from jaxflash._core.spec import TABLES, Extras
from jaxflash._kernels.portable.pieces import WIDEST, Pieces, Tile, cut
from jaxflash._kernels.portable.tuning import SMALLEST, Tiles

type PyTree = Any

_TRITON = "jax.experimental.pallas.triton"


def missing_lowering() -> str | None:
    """Why the installed JAX cannot compile these kernels for a GPU, or None if it can."""
    if importlib.util.find_spec(_TRITON) is not None:
        return None
    return (
        f"JAX {jax.__version__} has no Triton lowering for Pallas, which the portable kernels need on "
        "a GPU; JAX 0.12.1 is the last release with one"
    )


def _triton() -> Any:
    return importlib.import_module(_TRITON)


@dataclasses.dataclass(frozen=True)
class Block:
    """`size` consecutive queries or keys of a sequence, the first being its `begin`-th.

    `whole` promises that all of them exist, which spares their loads a predicate. Rows that are not
    `present` are padding too.
    """

    rows: Rows
    begin: Index
    size: int
    whole: bool = False
    present: jax.Array | None = None

    def only(self, present: jax.Array) -> "Block":
        return dataclasses.replace(self, present=present)

    @property
    def positions(self) -> jax.Array:
        return self.begin + lax.iota(jnp.int32, self.size)

    @property
    def places(self) -> jax.Array:
        """The rows of the array."""
        return self.rows.first + self.positions

    @property
    def exists(self) -> jax.Array:
        inside = (self.positions >= self.rows.start) & (self.positions < self.rows.stop)
        return inside if self.present is None else inside & self.present

    @property
    def owned(self) -> jax.Array:
        """Which rows are this sequence's to write: those that exist, and its padding."""
        return self.positions < self.rows.count


@dataclasses.dataclass(frozen=True)
class Scattered:
    """Rows that lie anywhere in an array. Each array is `[rows]`, and means what a `Block`'s does."""

    places: jax.Array
    exists: jax.Array
    owned: Any = None  # Only a store needs it.
    whole: bool = False


type RowIndex = Block | Scattered


def _along(axis: int, vector: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


def _joined(tile: Tile) -> jax.Array:
    """For the interpreter, whose tiles have no padding."""
    return jnp.concatenate(tile.parts, axis=-1) if isinstance(tile, Pieces) else tile


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array in global memory, indexed by scalars and `RowIndex`es. An axis left over is the head dim.

    A tile has one axis for each `RowIndex`, then the head dim: `q.load(batch, block, head)` is `[rows, dim]`.
    Triton's tiles have powers of two for sides, so there the dim is padded with zeros in registers. With
    `columns`, tiles hold only that part of the dim. A dim beyond `WIDEST` comes as `Pieces`.
    """

    ref: Any
    interpret: bool
    columns: range | None = None
    narrowest: int = SMALLEST

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape

    @property
    def width(self) -> int:
        """The head dim of a tile."""
        dim = len(self.columns or range(self.shape[-1]))
        return dim if self.interpret else max(self.narrowest, pl.next_power_of_2(dim))

    def only(self, columns: range, narrowest: int = SMALLEST) -> "Tensor":
        """For a part of the head dim."""
        return dataclasses.replace(self, columns=columns, narrowest=narrowest)

    def load(self, *index: Index | RowIndex) -> Tile:
        """Reads a tile. Rows that do not exist are not touched, and come as 0."""
        if len(index) < len(self.shape) and self.columns is None and self.shape[-1] > WIDEST:
            return Pieces(tuple(self.only(columns).load(*index) for columns in cut(self.shape[-1])))
        where, mask = self._address(index, lambda block: None if block.whole else block.exists)
        zero = jnp.zeros((), self.ref.dtype)
        if not self.interpret:
            return (
                self.ref[where] if mask is None else _triton().load(self.ref.at[where], mask=mask, other=zero)
            )
        # Indexing the value gathers whole rows, where indexing the ref would gather single elements.
        tile = self.ref[...].at[where].get(mode="clip", wrap_negative_indices=False)
        if self.columns is not None:
            tile = tile[..., self.columns.start : self.columns.stop]
        return tile if mask is None else jnp.where(mask, tile, zero)

    def store(self, *index: Index | RowIndex, tile: Tile, padding: float = 0.0) -> None:
        """Writes the rows that the sequence owns, with `padding` in those that do not exist."""
        if isinstance(tile, Pieces) and not self.interpret:
            for columns, part in zip(cut(self.shape[-1]), tile.parts, strict=True):
                self.only(columns).store(*index, tile=part, padding=padding)
            return
        tile = _joined(tile)
        ((axis, block),) = [(i, part) for i, part in enumerate(index) if isinstance(part, Block | Scattered)]
        tile = jnp.where(_along(0, block.exists, tile.ndim), tile, padding).astype(self.ref.dtype)
        where, mask = self._address(index, lambda block: block.owned)
        if not self.interpret:
            _triton().store(self.ref.at[where], tile, mask=mask)
            return
        rows = jnp.where(block.owned, where[axis], self.shape[axis])
        where = (*where[:axis], rows, *where[axis + 1 :])
        self.ref[...] = self.ref[...].at[where].set(tile, mode="drop", wrap_negative_indices=False)

    def overwrite(self, plane: Index, top: Index, left: Index, *, tile: jax.Array) -> None:
        """Writes a tile into `[planes, rows, columns]`, less its rows past the end."""
        rows, columns = (
            first + lax.iota(jnp.int32, n) for first, n in zip((top, left), tile.shape, strict=True)
        )
        where, tile = (plane, rows[:, None], columns[None, :]), tile.astype(self.ref.dtype)
        if self.interpret:
            self.ref[...] = self.ref[...].at[where].set(tile, mode="drop")
        else:
            _triton().store(self.ref.at[where], tile, mask=where[1] < self.shape[1])

    def add(self, batch: Index, block: Block, head: Index, *, tile: Tile) -> None:
        """Adds to the rows that exist, not atomically: only for the interpreter's one CTA at a time."""
        rows = jnp.where(block.exists, block.places, self.shape[1])
        self.ref[...] = self.ref[...].at[batch, rows, head].add(_joined(tile), mode="drop")

    def add_at(self, row: Index, index: Any, values: jax.Array) -> None:
        """`ref[row, index] += values`, atomically.

        The values at the least index are summed first: with clipped distances, most tiles have no other.
        """
        if self.interpret:
            self.ref[...] = self.ref[...].at[row, index].add(values)
            return
        if values.ndim:
            common = index.min()
            _triton().atomic_add(self.ref, (row, index), values, mask=(index != common) & (values != 0))
            index, values = common, jnp.where(index == common, values, 0.0).sum()
        _triton().atomic_add(self.ref, (row, index), values)

    def _address(
        self, index: tuple[Index | RowIndex, ...], allowed: Callable[[RowIndex], jax.Array | None]
    ) -> tuple[tuple[Index, ...], jax.Array | None]:
        """Index arrays that broadcast to a tile, and the mask of what may be touched, if any."""
        has_dim = len(index) < len(self.shape)
        rank = sum(isinstance(part, Block | Scattered) for part in index) + has_dim
        index_rank = rank - (has_dim and self.interpret)
        where, masks = [], []
        axis = 0
        for part in index:
            if not isinstance(part, Block | Scattered):
                where.append(part)
                continue
            where.append(_along(axis, part.places, index_rank))
            if (mask := allowed(part)) is not None:
                masks.append(_along(axis, mask, rank))
            axis += 1
        if has_dim and not self.interpret:
            wanted = self.columns or range(self.shape[-1])
            columns = _along(axis, lax.iota(jnp.int32, self.width), rank)
            where.append(columns + wanted.start if wanted.start else columns)
            if self.width > len(wanted):
                masks.append(columns < len(wanted))
        return tuple(where), functools.reduce(operator.and_, masks) if masks else None


class Grid(NamedTuple):
    """The CTAs of one kernel. With `interpret`, they run one at a time as plain XLA operations."""

    name: str
    shape: tuple[int, ...]
    tiles: Tiles
    interpret: bool

    def launch(
        self,
        kernel: Callable[..., None],
        extras: Extras,
        lists: PyTree,
        inputs: tuple[PyTree, ...],
        outputs: tuple[PyTree, ...],
        cache: tuple[jax.Array | None, ...] = (),
    ) -> tuple[PyTree, ...]:
        """Runs `kernel(extras, lists, *inputs, *cache, *outputs)` in every CTA.

        Arrays reach it as `Tensor`s, as do the broadcast operands' data. Those of `lists` stay refs. An
        output is a shape, or an array to update. The `cache` is inputs too large to convert to fp32.
        """
        interpret, warps, stages = self.interpret, self.tiles.warps, self.tiles.stages

        def body(_updated: Any, extras: Extras, lists: Any, inputs: Any, *outputs: Any) -> None:
            named = {name: getattr(extras, name) for name in TABLES}
            named, *tensors = jax.tree.map(lambda ref: Tensor(ref, interpret), (named, *inputs, *outputs))
            kernel(extras._replace(**named), lists, *tensors)

        def stored(dtype: Any) -> Any:
            """A CPU computes in fp32 anyway, and converts faster once than at every tile."""
            return jnp.float32 if interpret and jnp.issubdtype(dtype, jnp.floating) else dtype

        if not interpret and extras.mask is not None and overflows(extras.mask.data):
            extras = extras._replace(mask=jax.tree.map(jnp.int16, extras.mask))
        updated = {i: x for i, x in enumerate(jax.tree.leaves(outputs)) if isinstance(x, jax.Array)}
        params = None if interpret else _triton().CompilerParams(num_warps=warps, num_stages=stages)
        call = pl.pallas_call(
            body,
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, stored(x.dtype)), outputs),
            grid=self.shape,
            name=self.name,
            interpret=interpret,
            input_output_aliases=dict(enumerate(updated)),
            compiler_params=params,
        )
        arrays, inputs = jax.tree.map(lambda x: x.astype(stored(x.dtype)), (list(updated.values()), inputs))
        results = call(arrays, extras, lists, (*inputs, *cache))
        return jax.tree.map(lambda x, output: x.astype(output.dtype), results, outputs)


def overflows(x: jax.Array) -> bool:
    """The lowering keeps signed 32-bit offsets up to 2^32 bytes, which one-byte elements overflow."""
    return x.dtype.itemsize == 1 and 2**31 < x.size <= 2**32


def fp8_as_bfloat16(x: jax.Array) -> jax.Array:
    """Decodes e4m3 from its bits, or XLA might skip the rounding that made it. Other dtypes pass."""
    if x.dtype != jnp.float8_e4m3fn:
        return x
    return _decode_fp8(lax.bitcast_convert_type(x, jnp.uint8)).astype(jnp.bfloat16)


def fp8_as_integers(x: jax.Array, interpret: bool) -> jax.Array:
    """e4m3 as uint8, since no GPU before sm_89 converts it, or in pairs as uint16 if it `overflows`."""
    if x.dtype != jnp.float8_e4m3fn:
        return x
    if interpret or not overflows(x):
        return lax.bitcast_convert_type(x, jnp.uint8)
    if x.shape[-1] % 2:
        return x.astype(jnp.float16)
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 2), jnp.uint16)


def load_floats(x: Tensor, columns: range, *index: Index | RowIndex) -> Tile:
    """These columns of a tile, as floats, from an array that went through `fp8_as_integers`."""
    if len(columns) > WIDEST:
        return Pieces(tuple(load_floats(x, part, *index) for part in cut(len(columns))))
    if x.ref.dtype != jnp.uint16:
        tile = x.only(columns).load(*index)
        return _decode_fp8(tile) if tile.dtype == jnp.uint8 else tile
    width, pairs = x.only(columns).width, range(columns.start // 2, (columns.stop + 1) // 2)
    tile = x.only(pairs, narrowest=width // 2).load(*index)
    return _decode_fp8(jnp.stack([tile & 0xFF, tile >> 8], axis=-1).reshape(-1, width))


def _decode_fp8(codes: jax.Array) -> jax.Array:
    """An e4m3's bits, moved into a float16, whose exponent's bias is 8 more, are its value over 2^8."""
    codes = codes.astype(jnp.uint16)
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    return jnp.where((codes & 0x7F) == 0x7F, jnp.nan, lax.bitcast_convert_type(bits, jnp.float16) * 256)
