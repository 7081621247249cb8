"""A paged call with a score function by direct launch: its entry points, and its step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jaxflash._base.dynamic_size import Ramp
from jaxflash._core.spec import Extras
from torch_bridge._adapters.flex.direct import FIRST_OWN, arrays_of, flattened, functions_of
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
            score_arrays=arrays_of(self.given[FIRST_OWN:]),
            batch_numbers=Ramp((1, extras.sequences), 0, 1),
            head_numbers=Ramp((1, q.shape[2]), 0, 1),
        )
        return host_code.forward(spec, q, k, v, extras)


def forward(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: None, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """`(out, lse)`. The cache is fused or latent."""
    q = operands.readable(q)
    q = q if Scored.takes(keys_of((q, k, v)))[0] else q.contiguous()
    own = map(flattened, extras.score_arrays)
    given = q, k, v, *operands.members(extras._replace(score_arrays=None)), *own
    return run(gpu, Scored, functions_of(spec, extras).spec, given, operands.writable(into, q.ndim))
