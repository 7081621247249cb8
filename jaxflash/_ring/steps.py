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
from jaxflash._core.softmax import finite, merge
from jaxflash._core.spec import Gradients, Spec
from jaxflash._ring import order
from jaxflash._ring.route import Kind, Slot
from jaxflash._transforms.around_kernels import lse_without_keys, without_sinks_in_padding
from jaxflash._transforms.primitive import Operands, Step, result_types
from jaxflash._transforms.vmap import run_step

type Pair = tuple[jax.Array, jax.Array]
type Results = tuple[jax.Array, ...]  # The fp32 output, and the `Spec.row_results`.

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
    first_key: Index


def turns(slots: Sequence[Slot], step: Index, device: Index) -> list[Turn]:
    def entry(table: np.ndarray) -> Index:
        return int(table[0, 0]) if (table == table[0, 0]).all() else jnp.asarray(table)[step, device]

    return [Turn(kind, *map(entry, tables)) for kind, *tables in slots]


def no_results(spec: Spec, operands: Operands) -> Results:
    """Those of queries that have seen no key yet, but for the sinks."""
    out, lse, *more = _zeros("forward", dataclasses.replace(spec, out_dtype=FLOAT32), operands)
    q, _, _, extras = operands
    lse += without_sinks_in_padding(jnp, lse_without_keys(jnp, q, extras), extras)
    return (out, lse, *more[:-1], more[-1] - jnp.inf) if spec.with_max else (out, lse, *more)


def no_gradient(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, FLOAT32)


def nothing_at_home(spec: Spec, operands: Operands) -> Gradients:
    """Zeros for the sums that stay on a device: dQ, and the gradients of the options."""
    return jax.tree.map(
        no_gradient, _zeros("backward", _for_patches(spec), operands)._replace(dk=None, dv=None)
    )


def attend(spec: Spec, operands: Operands, work: Sequence[Turn], keys: Keys, results: Results) -> Results:
    """Merges attention to these keys into the results."""
    spec, axis = dataclasses.replace(spec, out_dtype=FLOAT32), results[0].ndim - 3
    for turn in work:
        part = _call("forward", spec, operands, turn, keys)
        before = tuple(_rows(x, turn.q_start, turn.kind.queries, axis) for x in results)
        if spec.with_max:
            after = *_merged(before[:-1], part[:-1]), jnp.maximum(before[-1], part[-1])
        else:
            after = _merged(before, part)
        results = tuple(
            lax.dynamic_update_slice_in_dim(x, rows, turn.q_start, axis)
            for x, rows in zip(results, after, strict=True)
        )
    return results


def _merged(*parts: Any) -> Results:
    """With their errors, the lses count from the larger one, so that a row at -1e9 keeps its weights."""
    if len(parts[0]) == 2:
        return merge([*parts], FLOAT32)
    origin = finite(jnp.maximum(*(lse for _, lse, _ in parts)))
    out, rest = merge([(out, (lse - origin) + error) for out, lse, error in parts], FLOAT32)
    lse = origin + rest
    return out, lse, jnp.where(lse == -jnp.inf, 0.0, (origin - lse) + rest)


def differentiate(
    spec: Spec, operands: Operands, work: Sequence[Turn], keys: Keys, home: Gradients, sums: Pair
) -> tuple[Gradients, Pair]:
    """Adds to the fp32 sums at `home`, whose dQ lacks the factor `scale`, and to these keys' dK and dV.

    The operands hold the output and the lse over the whole sequence, which makes each patch's weights the
    final ones. No kernel reads the `sums`, so they may still be on their way.
    """
    (dk, dv), axis = sums, home.dq.ndim - 3
    for turn in work:
        parts = _call("backward", _for_patches(spec), operands, turn, keys)
        home = home._replace(
            dq=_add(home.dq, parts.dq, turn.q_start, axis),
            d_slopes=_add(home.d_slopes, parts.d_slopes, turn.q_start, axis),
            d_arrays=jax.tree.map(jnp.add, home.d_arrays, parts.d_arrays),
        )
        dk, dv = _add(dk, parts.dk, turn.kv_start, axis), _add(dv, parts.dv, turn.kv_start, axis)
    return home, (dk, dv)


def _for_patches(spec: Spec) -> Spec:
    """A learned scale asks for `raw_dq`. No patch has the sinks."""
    return dataclasses.replace(spec, partial_keys=True, learned=spec.learned - {"sinks"} | {"scale"})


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
        first_key=jnp.full((1,) * batch, turn.first_key, jnp.int32) if kind.placed else None,
        sinks=None,
        q_segment_ids=_rows(extras.q_segment_ids, turn.q_start, kind.queries, batch + 1),
        kv_segment_ids=_rows(keys.segment_ids, turn.kv_start, kind.keys, batch + 2),
    )
    return q, k, v, extras, *saved


def _zeros(step: Step, spec: Spec, operands: Operands) -> Any:
    """Zeros with the types of a step's results: their shapes, sharding and varying mesh axes."""
    return jax.tree.map(ad.zeros_like_aval, result_types(step, spec, operands))


def _rows(x: Any, start: Index, count: int, axis: int) -> Any:
    return x if x is None or count == x.shape[axis] else lax.dynamic_slice_in_dim(x, start, count, axis)


def _add(total: Any, part: Any, start: Index, axis: int) -> Any:
    if total is None:
        return None
    rows = _rows(total, start, part.shape[axis], axis) + part.astype(FLOAT32)
    return lax.dynamic_update_slice_in_dim(total, rows, start, axis)
