"""Primitives on scalars that the kernels lack, in terms of those that they have."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Of erfc(x) / exp(-x²) as a polynomial in t = 1 / (1 + p x): Abramowitz and Stegun, 7.1.26.
_ERF_P, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _integer_pow(x: jax.Array, *, y: int) -> Any:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _sign(x: jax.Array) -> jax.Array:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _round(x: jax.Array, *, rounding_method: Any) -> jax.Array:
    below = lax.floor(x)
    tie_rises = (
        x > 0 if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else lax.floor(x / 2) * 2 != below
    )
    return jnp.where((x > below + 0.5) | ((x == below + 0.5) & (x != below) & tie_rises), below + 1, below)


def _polynomial(x: jax.Array, *terms: jax.Array, **_: Any) -> jax.Array:
    """The constant term comes first."""
    return functools.reduce(lambda total, term: total * x + term, reversed(terms))


def _erf(x: jax.Array) -> jax.Array:
    """Within 5e-7."""
    t, tail = 1 / (1 + _ERF_P * abs(x)), lax.exp(-x * x)
    polynomial = sum(term * _integer_pow(t, y=len(_ERF_TERMS) - i) for i, term in enumerate(_ERF_TERMS))
    return jnp.where(x < 0, polynomial * tail - 1, 1 - polynomial * tail)


REWRITES: dict[str, Callable[..., Any]] = {
    "add_any": lambda x, y: x + y,
    "ceil": lambda x: -lax.floor(-x),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erf": lambda x, **_: _erf(x),
    "erfc": lambda x, **_: 1 - _erf(x),
    "fmuladd": lambda x, y, z, **_: x * y + z,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "round": _round,
    "sign": _sign,
    "square": lambda x: x * x,
}
