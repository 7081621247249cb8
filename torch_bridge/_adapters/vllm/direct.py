"""A paged call with a score function by direct launch: its entry points, and its step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jaxflash._base.dynamic_size import Ramp, Size
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import Extras
from jaxflash._kernels import hopper
from torch_bridge._adapters.flex.direct import _FIRST, _arrays, _flat, _functions
from torch_bridge._adapters.flex.direct import serves as serves
from torch_bridge._adapters.flex.jitted import FlexSpec
from torch_bridge._runtime.arguments import Buffers
from torch_bridge._runtime.direct import host_code, operands
from torch_bridge._runtime.direct.launch_plan import run
from torch_bridge._runtime.direct.layouts import keys_of
from torch_bridge._runtime.driver import Gpu


class Scored(host_code.Paged):
    """After the operands of a paged forward come the function's tensors, which are contiguous."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        spec, q, k, v, extras = self.operands(sizes)
        extras = extras._replace(
            score_arrays=_arrays(self.given[_FIRST:]),
            batch_numbers=Ramp((1, extras.sequences), 0, 1),
            head_numbers=Ramp((1, q.shape[2]), 0, 1),
        )
        return hopper.forward(spec, q, k, v, extras)

    def operands(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        """`(spec, q, k, v, extras)`, as `Paged.launch` has them for a call with a table and no selection."""
        (q, k, v, given, _), paging = host_code._records(self.given), self.static.paging
        q, (k, v) = q.tokens(), host_code._halves(k, v or k)
        sequences, tokens, room = map(Size, sizes or (given.page_table.shape[0], q.shape[0], 1))
        (k, strides), (v, _), width = k.pages(), v.pages(), host_code._width(given.page_table)
        page_size, width = (
            (paging.page_size, width * room) if isinstance(width, Size) else (paging.page_size * room, 1)
        )
        q_len = None if given.packed else tokens // sequences
        layout = {"page_size": page_size, "pages": Size(paging.pages), "strides": tuple(map(Size, strides))}
        spec = host_code._with_sizes(self.static, fused=False, q_len=q_len, **layout)
        extras = host_code._extras(given, 1, sequences, q.shape[-2], k.shape[-2])
        extras = extras._replace(page_table=host_code._table(given.page_table, (1, sequences, width)))
        tensors = q.rows(1, tokens), k.rows(1, Size(FAR)), v.rows(1, Size(FAR))
        return spec, *tensors, host_code._with_offsets(extras, sequences, q_len)


def forward(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: None, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """`(out, lse)`. The cache is fused or latent."""
    q = operands.readable(q)
    q = q if Scored.takes(keys_of((q, k, v)))[0] else q.contiguous()
    given = q, k, v, *operands.members(extras._replace(score_arrays=None)), *map(_flat, extras.score_arrays)
    return run(gpu, Scored, _functions(spec, extras).spec, given)
