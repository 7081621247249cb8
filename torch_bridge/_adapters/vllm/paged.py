"""A step's call on a cache. One with a score function, written in PyTorch, is an `Op` of its own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from jaxflash._api.checks.functions import trace_score
from jaxflash._api.paged import paged_call
from jaxflash._core.spec import Extras, Spec
from jaxflash._transforms.jit import Call
from torch_bridge._adapters.flex import tracing
from torch_bridge._adapters.flex.evaluation import evaluate
from torch_bridge._adapters.flex.jitted import FlexSpec
from torch_bridge._adapters.flex.recall import Watch, recalled
from torch_bridge._adapters.vllm.metadata import Metadata
from torch_bridge._private_torch import without_dispatch_modes
from torch_bridge._runtime import serving, transport
from torch_bridge._runtime.checked_calls import CheckedCall, check_call
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.xla import jitted

_graphs: dict[Any, Any] = {}


def attend(
    q: Tensor, pages: Tensor, step: Metadata, options: dict[str, Any], out: Tensor | None = None
) -> Sequence[Tensor]:
    """`(out, lse)` for `[tokens, heads, dim]` queries. `options` are `paged_attention`'s, or `score_mod`.

    The kernels write straight into an `out` that is given, which spares each layer a copy.
    """
    arguments: dict[str, Any] = dict(k_pages=pages, v_pages=None, page_table=step.block_table, plan=step.plan)
    arguments.update(kv_lengths=step.seq_lens, batch_invariant=step.batch_invariant)
    if step.q_len is None:
        arguments.update(options, q=q, cu_seqlens_q=step.query_start_loc)
    else:
        arguments.update(options, q=q.unflatten(0, (-1, step.q_len)))
    into = () if out is None else (out.view(*arguments["q"].shape[:-1], out.shape[-1]), None)
    if "score_mod" in options:
        results = transport.checked_forward(*SCORED.check(arguments), into, SCORED)
    else:
        results = serving.attend(arguments, into)
    return results if step.q_len is None else [x.flatten(0, 1) for x in results]


def _check(arguments: dict[str, Any]) -> tuple[CheckedCall, list[Tensor]]:
    options = {**arguments}
    score_mod = options.pop("score_mod")
    plain, tensors = check_call(paged_call, serving.device_of_cache, options)
    spec, q, k, v, extras = plain.call(tensors)

    def traced(watch: Watch) -> tuple[Any, list[Tensor]]:
        with without_dispatch_modes():
            return tracing.trace_score(score_mod, plain.device, around=watch)

    with torch.no_grad():
        graph, closed_over = recalled(_graphs, (score_mod, plain.device), traced)
    spec = FlexSpec(**vars(spec), mask_graph=None, score_graph=graph)
    arrays = tuple(x.detach().float() if x.dtype is torch.float64 else x.detach() for x in closed_over)
    call = Call(spec, q, k, v, extras._replace(score_arrays=arrays))
    leaves, tree = jax.tree.flatten(call, is_leaf=lambda x: isinstance(x, Spec))
    return CheckedCall(plain.device, tree, leaves, {}, None), []


def _forward(
    spec: FlexSpec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    """The JAX program, which evaluates the graph as `score_mod`."""
    assert spec.score_graph is not None
    function, arrays = trace_score(functools.partial(evaluate, spec.score_graph, extras.score_arrays))
    spec = dataclasses.replace(spec, score_function=function, score_graph=None)
    return jitted.forward(spec, q, k, v, extras._replace(score_arrays=arrays), sizes)


SCORED = Op(_check, _forward, jitted.backward, direct="torch_bridge._adapters.vllm.direct")
