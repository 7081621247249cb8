"""aten's operators in JAX, with PyTorch's values and gradients. `evaluation.py` sees to the dtypes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

type Table = dict[str, Callable[..., Any]]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _abs(x: Any) -> Any:
    """PyTorch's has slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.abs(x)) if _is_float(x) else jnp.abs(x)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """On a bound its slope is 1. From torch 2.14 on it is 0 on a number, and shared with a tensor."""
    if not _is_float(x):
        return jnp.clip(x, low, high)
    for bound, cuts, nearer in ((low, operator.gt, jnp.maximum), (high, operator.lt, jnp.minimum)):
        if bound is None:
            continue
        if torch.__version__ < "2.14":
            x = jnp.where(cuts(bound, x), bound, x)
        elif isinstance(bound, jax.Array):
            x = nearer(x, bound)
        else:
            x = jnp.where(cuts(bound, x) | (x == bound), bound, x)
    return x


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(x / y) if _is_float(x) else lax.div(*jnp.broadcast_arrays(x, y))


def _power(x: Any, y: Any) -> Any:
    if not isinstance(y, jax.Array) and abs(y) <= 64 and y == int(y):
        return lax.integer_pow(x, int(y))
    if _is_float(x):
        return jnp.power(x, y)
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, jnp.power(x, jnp.abs(y)))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, **options: function(x, **options) if _is_float(x) else x


def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    linear = x * beta > threshold
    return jnp.where(linear, x, jnp.log1p(jnp.exp(jnp.where(linear, 0, x * beta))) / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return x * (1 + lax.erf(x * math.sqrt(0.5))) / 2


def _elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    return jnp.nan_to_num(x, nan=nan or 0, posinf=posinf, neginf=neginf)


def _search(boundaries: Any, x: Any, right: bool = False, side: str | None = None, **options: Any) -> Any:
    if boundaries.ndim != 1 or options.get("sorter") is not None:
        raise NotImplementedError("torch_bridge translates searchsorted for one axis, and without a sorter.")
    return _bucketize(x, boundaries, right=right or side == "right")


def _bucketize(x: Any, boundaries: Any, out_int32: bool = False, right: bool = False) -> Any:
    x = jnp.asarray(x)[..., None]
    return (x >= boundaries if right else x > boundaries).sum(-1)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(x, axis=None if dim == () or not x.ndim else dim, keepdims=keepdim)

    return reduce


def _norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if math.isinf(order):
        return _reduction(jnp.max if order > 0 else jnp.min)(_abs(x), dim, keepdim)
    if order == 0:
        return _reduction(jnp.sum)(x != 0, dim, keepdim)
    total = _reduction(jnp.sum)(_power(_abs(x), order), dim, keepdim)
    return jnp.where(total == 0, 0, _power(jnp.where(total == 0, 1, total), 1 / order))


def _squeeze(x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None or not x.ndim else dim if isinstance(dim, tuple) else (dim,)
    return jnp.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


def _expand(x: Any, shape: tuple[int, ...], implicit: bool = False) -> Any:
    return jnp.broadcast_to(x, [x.shape[at - len(shape)] if n < 0 else n for at, n in enumerate(shape)])


def _along(x: Any, dim: int, index: Any) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (index,)]


def _embedding(table: Any, index: Any, padding: int = -1, *_: Any) -> Any:
    """The row `padding` gets no gradient."""
    rows = table[index]
    return rows if padding < 0 else jnp.where((index == padding)[..., None], lax.stop_gradient(rows), rows)


@jax.custom_jvp
def _with_slopes(y: Any, inputs: tuple[Any, ...], slopes: tuple[Any, ...]) -> Any:
    """`y`, with these derivatives in inputs of one element."""
    return y


@_with_slopes.defjvp
def _(primals: Any, tangents: Any) -> Any:
    y, _, slopes = primals
    pairs = zip(slopes, tangents[1], strict=True)
    terms = (slope.astype(jnp.float32) * dx.astype(jnp.float32) for slope, dx in pairs)
    return y, functools.reduce(operator.add, (x.reshape(y.shape) for x in terms)).astype(y.dtype)


def _same_names(names: str, module: Any = jnp) -> Table:
    return {name: getattr(module, name) for name in names.split()}


# These promote their two operands to one dtype, which is not the result's.
COMPARISONS: Table = _same_names("eq ne lt le gt ge", operator)

# The positional arguments of these take the result's dtype first.
PROMOTING: Table = {
    **_same_names("exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan atan2 sinh cosh tanh"),
    **_same_names("asinh acosh atanh sign maximum minimum remainder fmod floor_divide logaddexp"),
    **_same_names("bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift"),
    **_same_names("logical_and logical_or logical_xor logical_not"),
    **_same_names("rsqrt erf", lax),
    **{name: _rounding(function) for name, function in _same_names("floor ceil trunc round").items()},
    "add": lambda x, y, alpha=1: jnp.add(x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: x - _times(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _times(x, alpha),
    "mul": jnp.multiply,
    "div": _divide,
    "neg": jnp.negative,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "abs": _abs,
    "sgn": jnp.sign,
    "frac": lambda x: x - jnp.trunc(x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "sigmoid": lax.logistic,
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
    "silu": lambda x: x * lax.logistic(x),
    "gelu": _gelu,
    "elu": _elu,
    "log_sigmoid": lambda x: -_softplus(-x),
    "addcmul": lambda x, y, z, value=1: x + _times(y * z, value),
    "softplus": _softplus,
    "dot": lambda x, y: (x * y).sum(),
}

# These reduce their first argument, which takes the result's dtype first.
REDUCTIONS: Table = {
    **{name: _reduction(f) for name, f in _same_names("sum prod mean any all amax amin max min").items()},
    "linalg_vector_norm": _norm,
}

# These come down to a reduction over one of their first two arguments.
REDUCING = frozenset((*REDUCTIONS, "dot", "isin", "bucketize", "searchsorted"))

# These take the value to use where the first or second argument holds, in the result's dtype.
CHOICES: Table = {"where": jnp.where, "masked_fill": lambda x, mask, value: jnp.where(mask, value, x)}

# These read a tensor of any size, at indices.
LOOKUPS: Table = {"index": operator.getitem, "select": _along, "embedding": _embedding}

OPERATIONS: Table = {
    **COMPARISONS,
    **PROMOTING,
    **REDUCTIONS,
    **CHOICES,
    **LOOKUPS,
    **dict.fromkeys(("_to_copy", "clone", "alias"), lambda x, **_: x),
    "view": jnp.reshape,
    "detach": lax.stop_gradient,
    "with_slopes": _with_slopes,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isin": lambda x, among, invert=False, **_: (
        (jnp.asarray(x)[..., None] == jnp.ravel(among)).any(-1) ^ invert
    ),
    "nan_to_num": _nan_to_num,
    "bucketize": _bucketize,
    "searchsorted": _search,
    "new_zeros": lambda _, shape, **__: jnp.zeros(shape),
    "new_ones": lambda _, shape, **__: jnp.ones(shape),
    "new_full": lambda _, shape, value, **__: jnp.full(shape, value),
    "zeros_like": lambda x, **_: jnp.zeros(x.shape),
    "ones_like": lambda x, **_: jnp.ones(x.shape),
    "full_like": lambda x, value, **_: jnp.full(x.shape, value),
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)),
    "unsqueeze": jnp.expand_dims,
    "squeeze": _squeeze,
    "expand": _expand,
    "stack": lambda xs, dim=0: jnp.stack(xs, dim),
    "cat": lambda xs, dim=0: jnp.concatenate(xs, dim),
}
