"""Runs a problem in forward mode on a backend, and judges its tangents by the rule of `accuracy.py`."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash._kernels.mosaic import ptx
from jaxflash._transforms import autodiff, jit
from tests.support import accuracy, problems


def draw(problem):
    """Standard normal tangents of q, k and v."""
    random = np.random.default_rng(1)
    return [random.standard_normal(x.shape, np.float32).astype(x.dtype) for x in problem.arrays[:3]]


def check(problem, backend, dots=None):
    """With NaN in all padding, of the inputs and of their tangents."""
    dots = dots or draw(problem)
    moved = problems.poisoned(dataclasses.replace(problem, **dict(zip("qkv", dots, strict=True))))
    results = run(problems.poisoned(problem), backend, [*moved.arrays[:3]])
    reference = jaxflash.varlen_reference if "cu_seqlens_q" in problem.options else jaxflash.reference
    is_float32 = problem.q.dtype == np.float32
    with jax.enable_x64(is_float32), accuracy.on_cpu():
        wide = jax.tree.map(lambda x: x.astype(np.float64 if is_float32 else np.float32), problem.arrays[:3])
        exact, plain = (
            jax.device_get(jax.jit(_pushing(reference, options), compiler_options=accuracy.AS_WRITTEN)(*x))
            for options, x in (
                (problem.options | {"out_dtype": None}, (wide, [x.astype(wide[0].dtype) for x in dots])),
                (problem.options, (problem.arrays[:3], dots)),
            )
        )
    (out, lse), (out_dot, lse_dot) = exact
    assert (results[0].dtype, results[1].dtype) == (problems.out_dtype(problem), np.float32)
    sizes = {
        "out": accuracy.largest(out_dot),
        "sums": accuracy.largest(lse_dot),
        "lse": accuracy.largest(lse),
    }
    floors = accuracy.floors(sizes, problem.q.dtype, None, max(problem.q.shape[-1], out.shape[-1]), 0)
    for i, name in enumerate(("out", "sums")):
        assert not results[i][lse == -np.inf].any(), "a row without keys has a tangent"
        accuracy.assert_within_rule(results[i], exact[1][i], plain[1][i], floor=floors[name], name=name)
    return results


def run(problem, backend, dots):
    """The tangents of the output and of the lse."""
    attend, options = problems.function_for(problem.options), problem.options | {"backend": backend}
    if ptx.is_interpreted():
        return jax.device_get(
            jax.jit(functools.partial(_interpreted, attend, options))(problem.arrays[:3], dots)
        )
    return jax.device_get(jax.jit(_pushing(attend, options))(problem.arrays[:3], dots)[1])


def _call(attend, options, *qkv):
    options = {name: x for name, x in options.items() if name != "learn"}
    if "functions" in options:
        options |= options.pop("functions")(options.pop("table", None))
    return attend(*qkv, **options, return_lse=True)


def _pushing(attend, options):
    return lambda qkv, dots: jax.jvp(functools.partial(_call, attend, options), (*qkv,), (*dots,))


def _interpreted(attend, options, qkv, dots):
    """JAX cannot hold the Mosaic interpreter in a `custom_jvp`, so this takes the rule's steps itself."""

    def both_steps(spec, q, k, v, extras, _):
        inputs = jit.arrange(spec, q, k, v, jax.tree.map(jnp.asarray, extras))
        out, lse, *error = autodiff.attend(spec, inputs)
        residuals = autodiff.Residuals(inputs, out, lse, error[0] if error else None, frozenset())
        out_dot, lse_dot = autodiff.push_forward(spec, residuals, [*map(jit.pad_dim, dots)])
        return out_dot[..., : v.shape[-1]], lse_dot

    with mock.patch("jaxflash._api.attention.flash_attention", both_steps):
        return _call(attend, options, *qkv)
