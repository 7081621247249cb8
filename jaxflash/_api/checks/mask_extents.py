"""Checks that the arrays of ready-made masks cover a call. A kernel would repeat their last entry."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxflash._api.checks.lengths import when_known
from jaxflash._core.spec import Extras
from jaxflash._score_ir.from_jaxpr import Extent
from jaxflash._score_ir.graph import BATCH, KV, Node, Q


def check_extents(functions: Sequence[Node], sequences: int, extras: Extras, *rows: int) -> None:
    """`rows` are the numbers of queries and keys, in a dense call alone."""
    for node in (x for function in functions for x in function.nodes() if isinstance(x.detail, Extent)):
        (argument,), (name, size) = node.inputs, node.detail
        if argument is BATCH and size != sequences:
            raise ValueError(
                f"{name} has rows for {size} sequences, but the call has {sequences}. Give it a row for "
                "each, or one for all."
            )
        if argument is Q and rows:
            _check_queries(node.detail, extras, *rows)
        elif argument in (Q, KV):  # A packed or paged sequence's last query stands at its last key.
            _check_keys(node.detail, extras, *rows[1:])


def _check_queries(extent: Extent, extras: Extras, queries: int, keys: int) -> None:
    def check(known: dict[str, Any]) -> None:
        if len(known) == 2:
            lengths, offset = (known[name].astype(np.int64) for name in ("lengths", "offset"))
            _check_end(extent, np.where(lengths > 0, offset + lengths, 0))

    lengths = np.asarray(queries) if extras.q_lengths is None else extras.q_lengths
    offset = np.asarray(keys - queries) if extras.q_offset is None else extras.q_offset
    when_known(check, {"lengths": lengths, "offset": offset})


def _check_keys(extent: Extent, extras: Extras, keys: int = 0) -> None:
    if extras.kv_lengths is None and extras.packed:
        when_known(lambda x: _check_end(extent, np.diff(x["offsets"])), {"offsets": extras.cu_seqlens_k})
    else:
        lengths = np.asarray(keys) if extras.kv_lengths is None else extras.kv_lengths
        when_known(lambda x: _check_end(extent, x["lengths"]), {"lengths": lengths})


def _check_end(extent: Extent, ends: np.ndarray) -> None:
    if (end := ends.max(initial=0)) > extent.size:
        raise ValueError(
            f"{extent.name} covers {extent.size} positions, but a sequence of the call has {end} tokens. "
            "Give it an entry for each."
        )
