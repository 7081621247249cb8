"""Counters in global memory, by which one CTA waits for what others have written."""

from typing import Any

import jax
from jax import lax

from jaxflash._base.indices import Flag, Index
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, asm, twin
from jaxflash._kernels.mosaic.ptx.warp import ELECT


@jax.named_scope(ATOMIC)
def _count_up(counter: Any) -> None:
    counter[0] += 1


@twin(_count_up)
def count_up(counter: Any) -> None:
    """A warp adds 1, once the whole GPU can see the writes that it has made or waited for."""
    text = "bar.warp.sync 0xffffffff;" + ELECT + "@leader red.release.gpu.global.add.s32 [{}], 1;"
    asm(text.format, counter)


def _await_count(counter: Any, count: Index, wanted: Flag) -> None:
    lax.while_loop(lambda short: short, jax.named_scope(ATOMIC)(lambda _: counter[0] < count), wanted)


@twin(_await_count)
def await_count(counter: Any, count: Index, wanted: Flag) -> None:
    """If `wanted`, a warp waits until the counter has reached `count`, and then sees those writes."""
    text = """.reg .b32 seen; .reg .pred more; @!{2} bra.uni done;
        again: ld.acquire.gpu.global.b32 seen, [{0}];
        setp.lt.s32 more, seen, {1}; vote.sync.any.pred more, more, 0xffffffff; @more bra.uni again; done:"""
    asm(text.format, counter, count, wanted)
