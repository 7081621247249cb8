"""Two primitives that carry derivatives as functions, which are traced only if they are needed.

No function may close over an array. `jax.custom_jvp` would not do: the gradient of a `scan` inlines it, and a
second derivative then finds no rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxflash._transforms.primitive import type_of_rows

type Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)  # JAX 0.12.2 refers to it weakly, which a tuple does not allow.
class Linear:
    """The linear map from the tangents of a step's inputs to those of `[out, lse]`.

    Forward mode evaluates it, and reverse mode transposes it. Both functions take `(fixed, vectors)`, where
    `fixed` is any pytree. In the `transpose`, a cotangent of 0 is None.
    """

    apply: Callable[[Any, Arrays], Arrays]
    transpose: Callable[[Any, list[Any]], Arrays]

    def __call__(self, out: jax.Array, fixed: Any, tangents: Arrays) -> Arrays:
        """`out` only tells the types of the results."""
        leaves, tree = jax.tree.flatten((out, fixed, tangents))
        return linear_p.bind(*leaves, linear=self, tree=tree)


def with_derivatives_of(function: Callable[[Any], Arrays], arguments: Any, results: Arrays) -> Arrays:
    """`results`, which stand for `function(arguments)` and have its derivatives."""
    leaves, tree = jax.tree.flatten((results, arguments))
    return stand_in_p.bind(*leaves, function=function, tree=tree)


def in_some(function: Callable[[Any], Any], tree: Any, moving: Sequence[int]) -> tuple[Any, Arrays]:
    """A function of a pytree as one of its leaves with these numbers, and those leaves."""
    leaves, structure = jax.tree.flatten(tree)

    def of_moving(values: Arrays) -> Any:
        moved = dict(enumerate(leaves)) | dict(zip(moving, values, strict=True))
        return function(jax.tree.unflatten(structure, moved.values()))

    return of_moving, [leaves[i] for i in moving]


def _push_forward(function: Callable[[Any], Any], arguments: Any, tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, with a tangent for each leaf, which may be a `Zero`."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    of_moving, values = in_some(function, arguments, [*moving])
    return jax.jvp(of_moving, (values,), ([*moving.values()],))


def _vmap(axis: Any, function: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
    return jax.vmap(
        function, in_axes, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )


def _to_front(axis: Any, arrays: Arrays, dims: Sequence[int | None]) -> Arrays:
    move = functools.partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    return [*map(move, arrays, dims)]


def _apply(*leaves: Any, linear: Linear, tree: Any) -> Arrays:
    return linear.apply(*tree.unflatten(leaves)[1:])


def _transpose(cotangents: Sequence[Any], *leaves: Any, linear: Linear, tree: Any) -> list[Any]:
    _, fixed, tangents = tree.unflatten(leaves)
    given = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    if all(x is None for x in given):
        return [None] * len(leaves)
    gradients = zip(linear.transpose(fixed, given), tangents, strict=True)
    wanted = [gradient if ad.is_undefined_primal(x) else None for gradient, x in gradients]
    return [None] * (len(leaves) - len(wanted)) + wanted


def _linear_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return _push_forward(lambda leaves: _apply(*leaves, **params), primals, tangents)


def _linear_vmap(axis: Any, leaves: Sequence[Any], dims: Sequence[Any], linear: Linear, tree: Any) -> Any:
    if all(dim is None for dim in dims):
        return linear_p.bind(*leaves, linear=linear, tree=tree), [None, None]
    (out, fixed, tangents), (out_dim, fixed_dims, tangent_dims) = map(tree.unflatten, (leaves, dims))
    out, *tangents = _to_front(axis, [out, *tangents], [out_dim, *tangent_dims])
    mapped = (_vmap(axis, x, (fixed_dims, 0)) for x in (linear.apply, linear.transpose))
    return Linear(*mapped)(out, fixed, tangents), [0, 0]


linear_p = Primitive("jaxflash_linear")
linear_p.multiple_results = True
linear_p.def_impl(_apply)
linear_p.def_abstract_eval(lambda out, *_, **__: [out, type_of_rows(out)])
mlir.register_lowering(linear_p, mlir.lower_fun(_apply))
ad.primitive_transposes[linear_p] = _transpose
ad.primitive_jvps[linear_p] = _linear_jvp
batching.fancy_primitive_batchers[linear_p] = _linear_vmap


def _results(*leaves: Any, function: Any, tree: Any) -> list[Any]:
    return tree.unflatten(leaves)[0]


def _stand_in_jvp(primals: Sequence[Any], tangents: Sequence[Any], function: Any, tree: Any) -> Any:
    results, arguments = tree.unflatten(primals)
    changes = _push_forward(function, arguments, tangents[len(results) :])[1]
    return with_derivatives_of(function, arguments, results), changes


def _stand_in_vmap(axis: Any, leaves: Sequence[Any], dims: Sequence[Any], function: Any, tree: Any) -> Any:
    (results, arguments), (result_dims, argument_dims) = map(tree.unflatten, (leaves, dims))
    if all(dim is None for dim in dims):
        return with_derivatives_of(function, arguments, results), result_dims
    mapped, results = _vmap(axis, function, (argument_dims,)), _to_front(axis, results, result_dims)
    return with_derivatives_of(mapped, arguments, results), [0] * len(results)


stand_in_p = Primitive("jaxflash_stand_in")
stand_in_p.multiple_results = True
stand_in_p.def_impl(_results)
stand_in_p.def_abstract_eval(_results)
mlir.register_lowering(stand_in_p, lambda _, *values, **params: _results(*values, **params))
ad.primitive_jvps[stand_in_p] = _stand_in_jvp
batching.fancy_primitive_batchers[stand_in_p] = _stand_in_vmap
