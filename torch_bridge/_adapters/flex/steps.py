"""The two JAX programs of a call with functions, as `torch_bridge._runtime.xla.jitted` has them for the others."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxflash._api.attention import dense_call
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._transforms.autodiff import Residuals, pull_back
from jaxflash._transforms.jit import Call, arrange, forward_results, pad_dim
from torch_bridge._adapters.flex.evaluation import evaluate
from torch_bridge._adapters.flex.graphs import Graph
from torch_bridge._runtime.xla import buckets


class Program(NamedTuple):
    """With the operands' shapes, it is the only key of a compiled step.

    Attributes:
        spec: that of the same call without the functions.
        learned: the numbers of the score function's tensors whose gradients are wanted.
    """

    spec: Spec
    mask: Graph | None
    score: Graph | None
    learned: tuple[int, ...] = ()


class Operands(NamedTuple):
    """Tensors, or arrays within a step. q, k and v are `[batch, rows, heads, dim]`."""

    q: Any
    k: Any
    v: Any
    of_mask: tuple[Any, ...]
    of_score: tuple[Any, ...]


def forward(program: Program, operands: Operands, sizes: jax.Array) -> tuple[jax.Array, ...]:
    """Returns `(out, lse)`, and with a score function the lse's error."""
    return forward_results(*_call(program, operands, sizes))


def backward(program: Program, operands: Operands, saved: Saved, sizes: jax.Array) -> tuple[jax.Array, ...]:
    """Returns `(dq, dk, dv)`, and the gradients of `program.learned`."""

    def resume(q: Any, k: Any, v: Any, *learned: Any) -> jax.Array:
        replaced = dict(enumerate(operands.of_score)) | dict(zip(program.learned, learned, strict=True))
        spec, *inputs = _call(program, Operands(q, k, v, operands.of_mask, (*replaced.values(),)), sizes)
        return _resume(spec, arrange(spec, *inputs), saved)

    learned = (operands.of_score[number] for number in program.learned)
    nothing, transpose = jax.vjp(resume, *operands[:3], *learned)
    return transpose(nothing)


def _call(program: Program, operands: Operands, sizes: jax.Array) -> Call:
    q, k, v, of_mask, of_score = operands
    mask = program.mask and functools.partial(evaluate, program.mask, of_mask)
    score = program.score and functools.partial(evaluate, program.score, of_score)
    lengths = buckets.confine(program.spec, q, Extras(q_offset=0), sizes)
    call = dense_call(
        q,
        k,
        v,
        q_lengths=lengths.q_lengths,
        kv_lengths=lengths.kv_lengths,
        q_offset=0,
        mask=mask,
        score_mod=score,
    )
    options = "scale", "deterministic", "tf32", "sm_margin", "backend"
    return call._replace(
        spec=dataclasses.replace(call.spec, **{x: getattr(program.spec, x) for x in options})
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _resume(spec: Spec, inputs: Any, saved: Saved) -> Any:
    """Stands for a forward that has run. Its derivative is the backward, whatever cotangent it is given."""
    return jnp.zeros(())


def _save(spec: Spec, inputs: Any, saved: Saved) -> Any:
    learned = frozenset(number for number, x in enumerate(inputs[3].score_arrays or ()) if x.perturbed)
    inputs, (out, lse, d_out, d_lse, lse_error) = custom_vjp_primal_tree_values((inputs, saved))
    out, d_out = jax.tree.map(pad_dim, (out, d_out))
    return jnp.zeros(()), (Residuals(inputs, out, lse, lse_error, learned), (d_out, d_lse))


_resume.defvjp(_save, lambda spec, saved, _: (pull_back(spec, *saved), None), symbolic_zeros=True)
