"""The two JAX programs of `flex_attention`. They evaluate its graphs as mask and score functions."""

import dataclasses
import functools
from typing import Any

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlexSpec(Spec):
    """The spec of the same call without functions, and their graphs.

    The tensors that these close over are `Extras.mask_arrays` and `score_arrays`, in their own shapes.
    """

    mask_graph: Graph | None
    score_graph: Graph | None


def forward(spec: FlexSpec, *operands: Any) -> tuple[jax.Array, ...]:
    """Returns the output and the `Spec.row_results`. The operands are those of `_call`."""
    return forward_results(*_call(spec, *operands))


def backward(
    spec: FlexSpec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns `(dq, dk, dv)`, and the gradients of `spec.learned_arrays`."""
    arrays = dict(enumerate(extras.score_arrays or ()))

    def resume(q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> jax.Array:
        replaced = arrays | dict(zip(spec.learned_arrays, learned, strict=True))
        call = _call(spec, q, k, v, extras._replace(score_arrays=(*replaced.values(),)), sizes)
        return _resume(call.spec, arrange(*call), saved)

    nothing, transpose = jax.vjp(resume, q, k, v, *(arrays[number] for number in spec.learned_arrays))
    return transpose(nothing)


def _call(spec: FlexSpec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: jax.Array) -> Call:
    """The call of `jaxflash.attention` on padded `[batch, rows, heads, dim]` arrays of these real sizes."""
    mask = spec.mask_graph and functools.partial(evaluate, spec.mask_graph, extras.mask_arrays)
    score = spec.score_graph and functools.partial(evaluate, spec.score_graph, extras.score_arrays)
    real = buckets.confine(spec, q, Extras(), sizes)
    lengths = {"q_lengths": real.q_lengths, "kv_lengths": real.kv_lengths, "q_offset": 0}
    call = dense_call(q, k, v, mask=mask, score_mod=score, **lengths)
    options = {
        name: getattr(spec, name)
        for name in ("scale", "deterministic", "tf32", "with_max", "sm_margin", "backend")
    }
    return call._replace(spec=dataclasses.replace(call.spec, **options))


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
