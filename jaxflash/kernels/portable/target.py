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
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.block_lists import BlockLists
from jaxflash.indices import Index
from jaxflash.kernels.portable.tiles import SMALLEST, Tiles
from jaxflash.sequences import Rows
from jaxflash.spec import TABLES, Extras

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

    `whole` promises that all of them exist, which spares their loads a predicate.
    """

    rows: Rows
    begin: Index
    size: int
    whole: bool = False

    @property
    def positions(self) -> jax.Array:
        return self.begin + lax.iota(jnp.int32, self.size)

    @property
    def exists(self) -> jax.Array:
        return (self.positions >= self.rows.start) & (self.positions < self.rows.stop)

    @property
    def owned(self) -> jax.Array:
        """Which rows are this sequence's to write: those that exist, and its padding."""
        return self.positions < self.rows.count


def _along(axis: int, vector: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array in memory, indexed by scalars and `Block`s. An axis left over is the head dim.

    A tile has one axis for each block, then the head dim. For Triton, whose tiles have powers of two
    for sides, that dim is filled up with zeros in registers.
    """

    ref: Any
    interpret: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape

    @property
    def width(self) -> int:
        """The head dim of a tile."""
        dim = self.shape[-1]
        return dim if self.interpret else max(SMALLEST, pl.next_power_of_2(dim))

    def load(self, *index: Index | Block) -> jax.Array:
        """Reads a tile. Rows that do not exist are not touched, and come as 0."""
        where, mask = self._address(index, lambda block: None if block.whole else block.exists)
        zero = jnp.zeros((), self.ref.dtype)
        if not self.interpret:
            return (
                self.ref[where] if mask is None else _triton().load(self.ref.at[where], mask=mask, other=zero)
            )
        # Indexing the value gathers whole rows, where indexing the ref would gather single elements.
        tile = self.ref[...].at[where].get(mode="clip", wrap_negative_indices=False)
        return tile if mask is None else jnp.where(mask, tile, zero)

    def store(self, *index: Index | Block, tile: jax.Array, padding: float = 0.0) -> None:
        """Writes the rows that the sequence owns, with `padding` in those that do not exist."""
        ((axis, block),) = [(i, part) for i, part in enumerate(index) if isinstance(part, Block)]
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

    def add(self, batch: Index, block: Block, head: Index, *, tile: jax.Array) -> None:
        """Adds to the rows that exist. Only the interpreter, which runs one program at a time, can."""
        rows = jnp.where(block.exists, block.rows.first + block.positions, self.shape[1])
        self.ref[...] = self.ref[...].at[batch, rows, head].add(tile, mode="drop")

    def _address(
        self, index: tuple[Index | Block, ...], allowed: Callable[[Block], jax.Array | None]
    ) -> tuple[tuple[Index, ...], jax.Array | None]:
        """Index arrays that broadcast to a tile, and the mask of what may be touched, if any."""
        has_dim = len(index) < len(self.shape)
        rank = sum(isinstance(part, Block) for part in index) + has_dim
        index_rank = rank - (has_dim and self.interpret)
        where, masks = [], []
        axis = 0
        for part in index:
            if not isinstance(part, Block):
                where.append(part)
                continue
            where.append(_along(axis, part.rows.first + part.positions, index_rank))
            if (mask := allowed(part)) is not None:
                masks.append(_along(axis, mask, rank))
            axis += 1
        if has_dim and not self.interpret:
            columns = _along(axis, lax.iota(jnp.int32, self.width), rank)
            where.append(columns)
            if self.width > self.shape[-1]:
                masks.append(columns < self.shape[-1])
        return tuple(where), functools.reduce(operator.and_, masks) if masks else None


def launch(
    kernel: Callable[..., None],
    extras: Extras,
    lists: BlockLists | None,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    *,
    name: str,
    grid: tuple[int, ...],
    tiles: Tiles,
    interpret: bool,
    sums: int = 0,
) -> tuple[Any, ...]:
    """Runs `kernel(extras, lists, *inputs, *outputs)` on every point of the grid.

    Inputs and outputs are pytrees, whose leaves reach the kernel as `Tensor`s, as do the tables' data.
    In the interpreter the first `sums` of the outputs' leaves start as zeros.
    """

    def body(_zeros: Any, extras: Extras, lists: Any, inputs: Any, *outputs: Any) -> None:
        tables = {name: getattr(extras, name) for name in TABLES}
        tables, *tensors = jax.tree.map(lambda ref: Tensor(ref, interpret), (tables, *inputs, *outputs))
        kernel(extras._replace(**tables), lists, *tensors)

    if interpret:
        # A CPU computes in fp32 anyway, and converts faster once than at every tile.
        inputs = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
        wide = jax.tree.map(lambda x: x.update(dtype=jnp.float32), outputs)
        zeros = [jnp.zeros_like(x) for x in jax.tree.leaves(wide)[:sums]]
        aliases = {i: i for i in range(sums)}
        call = pl.pallas_call(body, wide, grid=grid, name=name, interpret=True, input_output_aliases=aliases)
        results = call(zeros, extras, lists, inputs)
        return jax.tree.map(lambda x, output: x.astype(output.dtype), results, outputs)

    if extras.mask is not None and 2**31 < extras.mask.data.size <= 2**32:
        # The lowering keeps signed 32-bit offsets up to 2^32 bytes, which one-byte elements overflow.
        extras = extras._replace(mask=jax.tree.map(jnp.int16, extras.mask))
    params = _triton().CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages)
    return pl.pallas_call(body, outputs, grid=grid, name=name, compiler_params=params)(
        [], extras, lists, inputs
    )
