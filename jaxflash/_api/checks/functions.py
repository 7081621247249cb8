"""Checks and traces mask and score functions."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxflash._score_ir.from_jaxpr import trace
from jaxflash._score_ir.graph import BOOL, FLOAT, INDICES, SCORE, Node, convert


def trace_mask(mask: Any) -> tuple[Node, tuple[Any, ...]]:
    function, arrays = _traced("mask", mask, INDICES)
    if function.dtype != BOOL:
        raise TypeError(
            "mask must return a boolean, True where a key is seen. To add to a score, use score_mod."
        )
    return function, tuple(lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in arrays)


def trace_score(score_mod: Any) -> tuple[Node, tuple[Any, ...]]:
    function, arrays = _traced("score_mod", score_mod, (SCORE, *INDICES))
    if function.dtype == BOOL:
        raise TypeError("score_mod must return a number, but returned a boolean. To hide keys, use mask.")
    return convert(function, FLOAT), arrays


def _traced(name: str, function: Any, arguments: Sequence[Node]) -> tuple[Node, tuple[Any, ...]]:
    wanted = f"{name} must be a function of ({', '.join(x.detail for x in arguments)})"
    if not callable(function):
        raise TypeError(f"{wanted}, but is of type {type(function).__name__}.")
    try:
        (signature := inspect.signature(function)).bind(*arguments)
    except ValueError:  # Some built-in functions have none.
        pass
    except TypeError:
        takes = ", ".join(signature.parameters)
        raise TypeError(
            f"{wanted}, but takes ({takes}). If it makes such a function, call it first."
        ) from None
    try:
        return trace(name, function, arguments)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(f"{name} is traced, so use jnp.where, & and | in place of if, and, or.") from error
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} is traced, so NumPy cannot take its arguments. Use jax.numpy, and pass a list or a "
            "NumPy array through jnp.asarray before indexing it."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{name} is traced, so int, float and math cannot take its arguments. Use astype and jax.numpy."
        ) from error
