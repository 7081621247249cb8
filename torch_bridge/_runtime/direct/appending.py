"""A decode step's cache write and its paged forward as one step, in which the write has no launch of its own.

    apart:     lengths + new  ->  write  ->  number the tiles  ->  forward  ->  combine
    together:  lengths + new  ||  write  ||  number the tiles  ->  forward  ->  combine

The write and the numbering each add the new tokens themselves, so none of the three waits for another. The
forward and the combine are the kernels of any paged call.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxflash._aot.recording import Buffer, row_major
from jaxflash._base.dynamic_size import Shifted, Size
from jaxflash._core.spec import Extras
from jaxflash._kernels.mosaic.append_kv_kernel import append, new_lengths
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.split_kv.scheduler import NUMBERING
from torch_bridge._runtime.direct import host_code
from torch_bridge._runtime.direct.steps import Step

_READING = 3 + len(Extras._fields)


class AppendingPaged(Step):
    """Its operands are those of `Paged`, then those of `Append`. The lengths of both lack the new tokens."""

    @property
    def _paged(self) -> host_code.Paged:
        return host_code.Paged(self.static[0], self.given[:_READING])

    def launch(self, *sizes: int) -> Sequence[Any]:
        rotary, caches, tokens = host_code.Append(self.static[1], self.given[_READING:]).operands()
        new = Size(tokens.k.shape[1])
        places = tokens.places._replace(kv_lengths=Shifted(tokens.places.kv_lengths, new))
        _, rotated = append(rotary, caches, tokens._replace(places=places))
        q, *others = self._paged.given
        if rotated is not None:
            q = q._replace(memory=rotated.memory, strides=row_major(q.shape))
        *call, extras = host_code.Paged(self.static[0], (q, *others)).operands(sizes)
        lengths = new_lengths(Shifted(extras.kv_lengths, new))
        lengths = dataclasses.replace(lengths, strides=(0, Size(1)))  # As `Paged` shows a caller's.
        return host_code.forward(*call, extras._replace(kv_lengths=lengths))

    def merged(self, launches: list[Launch]) -> list[Launch]:
        write, lengths, numbering, *others = launches
        assert numbering.name == NUMBERING

        def before_the_sum(x: Any) -> Any:
            return lengths.operands if isinstance(x, Buffer) and x.memory == lengths.writes.memory else x

        return [write.beside(lengths).beside(jax.tree.map(before_the_sum, numbering)), *others]

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        return self._paged.other_sizes()

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._paged.shown(shape)
