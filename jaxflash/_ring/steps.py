"""What one device computes in one step of a ring: kernel calls, and fp32 sums. Nothing here communicates."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxflash._base.indices import Index
from jaxflash._core.softmax import merge
from jaxflash._core.spec import Spec
from jaxflash._ring import order
from jaxflash._ring.route import Kind, Slot
from jaxflash._transforms.primitive import Operands, Step, result_types
from jaxflash._transforms.vmap import run_step

type Pair = tuple[jax.Array, jax.Array]

FLOAT32 = np.dtype(np.float32)
_run_step = jax.jit(run_step, static_argnums=(0, 1))  # So that equal calls are traced and lowered once.


class Keys(NamedTuple):
    """What travels round the ring."""

    k: jax.Array
    v: jax.Array
    segment_ids: jax.Array | None

    @staticmethod
    def of(operands: Operands) -> "Keys":
        """This device's own keys, values and segment ids."""
        _, k, v, extras, *_ = operands
        return Keys(k, v, extras.kv_segment_ids)


class Turn(NamedTuple):
    """A slot, as one device sees it in one step. A number that is the same for all of them is an int."""

    kind: Kind
    needed: Index
    q_start: Index
    kv_start: Index
    offset: Index


def turns(slots: Sequence[Slot], step: Index, device: Index) -> list[Turn]:
    def entry(table: np.ndarray) -> Index:
        return int(table[0, 0]) if (table == table[0, 0]).all() else jnp.asarray(table)[step, device]

    return [Turn(kind, *map(entry, tables)) for kind, *tables in slots]


def no_results(spec: Spec, operands: Operands) -> Pair:
    """The fp32 output and the lse of queries that have seen no key yet."""
    out, lse = _zeros("forward", dataclasses.replace(spec, out_dtype=FLOAT32), operands)
    return out, lse - jnp.inf


def no_gradient(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, FLOAT32)


def attend(spec: Spec, operands: Operands, work: Sequence[Turn], keys: Keys, results: Pair) -> Pair:
    """Merges attention to these keys into the fp32 output and the lse."""
    out, lse = results
    spec, axis = dataclasses.replace(spec, out_dtype=FLOAT32), out.ndim - 3
    for turn in work:
        part = _call("forward", spec, operands, turn, keys)
        before = tuple(_rows(x, turn.q_start, turn.kind.queries, axis) for x in (out, lse))
        out, lse = (
            lax.dynamic_update_slice_in_dim(x, rows, turn.q_start, axis)
            for x, rows in zip((out, lse), merge([before, part], FLOAT32), strict=True)
        )
    return out, lse


def differentiate(
    spec: Spec, operands: Operands, work: Sequence[Turn], keys: Keys, dq: jax.Array, sums: Pair
) -> tuple[jax.Array, Pair]:
    """Adds to the fp32 sums of dQ, which lacks the factor `scale`, and of these keys' dK and dV.

    The operands hold the output and the lse over the whole sequence, which makes each patch's weights the
    final ones. No kernel reads the `sums`, so they may still be on their way.
    """
    spec = dataclasses.replace(spec, partial_keys=True, learned=frozenset({"scale"}))  # For `raw_dq`.
    dk, dv = sums
    for turn in work:
        parts = _call("backward", spec, operands, turn, keys)
        dq = _add(dq, parts.dq, turn.q_start)
        dk, dv = _add(dk, parts.dk, turn.kv_start), _add(dv, parts.dv, turn.kv_start)
    return dq, (dk, dv)


def _call(step: Step, spec: Spec, operands: Operands, turn: Turn, keys: Keys) -> Any:
    """Runs the kernels on a patch. On a device that has none, it gives what no key at all would."""
    kind = turn.kind
    spec = dataclasses.replace(
        spec, causal=kind.right == 0, window_left=kind.left, window_right=kind.right or None
    )

    def run() -> Any:
        return _run_step(step, spec, _cut(operands, turn, keys))

    def skip() -> Any:
        patch = _cut(operands, turn, keys)
        return no_results(spec, patch) if step == "forward" else _zeros(step, spec, patch)

    return order.when(turn.needed, run, skip)


def _cut(operands: Operands, turn: Turn, keys: Keys) -> Operands:
    """Slices a patch's rows out of the queries, the saved results and the visiting keys."""
    q, _, _, extras, *saved = operands
    kind, batch = turn.kind, q.ndim - 3
    q, *saved = (_rows(x, turn.q_start, kind.queries, batch) for x in (q, *saved))
    k, v = (_rows(x, turn.kv_start, kind.keys, batch) for x in (keys.k, keys.v))
    extras = extras._replace(
        q_offset=jnp.full((1,) * batch, turn.offset, jnp.int32) if kind.shifted else None,
        q_segment_ids=_rows(extras.q_segment_ids, turn.q_start, kind.queries, batch + 1),
        kv_segment_ids=_rows(keys.segment_ids, turn.kv_start, kind.keys, batch + 2),
    )
    return q, k, v, extras, *saved


def _zeros(step: Step, spec: Spec, operands: Operands) -> Any:
    """Zeros with the types of a step's results: their shapes, sharding and varying mesh axes."""
    return jax.tree.map(ad.zeros_like_aval, result_types(step, spec, operands))


def _rows(x: Any, start: Index, count: int, axis: int) -> Any:
    return x if x is None or count == x.shape[axis] else lax.dynamic_slice_in_dim(x, start, count, axis)


def _add(total: jax.Array, part: jax.Array, start: Index) -> jax.Array:
    axis = total.ndim - 3
    rows = _rows(total, start, part.shape[axis], axis) + part.astype(FLOAT32)
    return lax.dynamic_update_slice_in_dim(total, rows, start, axis)
