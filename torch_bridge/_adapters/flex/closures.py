"""All that a Python function can reach, as a key. Two functions with equal keys do the same.

Its bytecode names what it reads from outside, such as `self.config.window`, and each such path is followed
anew for each key. Only values whose whole state is known may lie at the end of one. For anything else, and
for code that writes outside of itself, there is no key.

A tensor counts with its layout and not its values, so the caller has to know that the function reads none.
"""

import dis
import functools
import math
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._adapters.flex.programs import Program
from torch_bridge._private_torch import is_operator

ALIGNMENT = 256  # Mosaic tells LLVM that arrays begin at multiples, and a function's reads may rely on it.
_ATOMS = frozenset((type(None), bool, int, str, range, torch.Size, torch.dtype, torch.device))
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_BUILT_IN = _ATOMS | _TENSORS | {float, tuple, list, dict}
_PURE = frozenset(
    (
        *(abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min, pow, range),
        *(reversed, round, sum, tuple, zip, torch.Tensor, torch.finfo, torch.iinfo),
        *filter(callable, (x for name, x in vars(math).items() if name[0] != "_")),
    )
)
# The attributes that code may take of a value whose origin is not known.
_HARMLESS = frozenset((*(x for x in dir(torch.Tensor) if x[0] != "_"), "get", "items", "keys", "eps", "tiny"))
_MOST_ENTRIES = 256
_MOST_NESTED = 24


class _UnknownError(Exception):
    """A function may depend on more than a key can hold."""


class _Path(NamedTuple):
    """A variable from outside, and the attributes that are taken of it in a row."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


def layout_of(x: torch.Tensor) -> Hashable:
    """All that a call depends on in a tensor. It raises a `RuntimeError` for one that is sparse or nested."""
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg(), not x.data_ptr() % ALIGNMENT


def key_of(function: Any) -> tuple[Hashable, list[torch.Tensor]] | None:
    """The key, if there is one, and the tensors that the function can reach."""
    tensors: list[torch.Tensor] = []
    try:
        return _state(function, tensors, _MOST_NESTED), tensors
    except Exception:  # Also that of a name which is unbound, or which the function would not have read.
        return None


def _state(x: Any, tensors: list[torch.Tensor], depth: int) -> Any:
    if (kind := type(x)) in _ATOMS:
        return kind, x
    if kind is float:
        return x.hex()
    if kind in _TENSORS:
        for number, other in enumerate(tensors):
            if other is x:
                return number
        tensors.append(x)
        return layout_of(x)
    if not (depth := depth - 1):
        raise _UnknownError
    if kind is types.FunctionType:
        return x if x.__globals__ is vars(torch.nn.functional) else _of_function(x, None, tensors, depth)
    if kind is types.MethodType and type(x.__func__) is types.FunctionType:
        return _of_function(x.__func__, x.__self__, tensors, depth)
    if kind in (types.BuiltinFunctionType, type, type(torch.Tensor)):
        if x in _PURE or (kind is types.BuiltinFunctionType and is_operator(x)):
            return x
    elif kind in (tuple, list, dict, Program) and len(x) <= _MOST_ENTRIES:
        return kind, *[_state(entry, tensors, depth) for entry in (x.items() if kind is dict else x)]
    elif kind is functools.partial:
        return kind, _state((x.func, x.args, x.keywords, vars(x)), tensors, depth)
    elif isinstance(x, np.number):
        return kind, x.tobytes()
    raise _UnknownError


def _of_function(function: Any, owner: Any, tensors: list[torch.Tensor], depth: int) -> Hashable:
    """`owner` is a method's first argument."""
    code = function.__code__
    if (paths := _paths(code, owner is not None)) is None:
        raise _UnknownError
    state: list[Hashable] = [code, owner is None]
    if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
        state.append(_state((function.__defaults__, function.__kwdefaults__, vars(function)), tensors, depth))
    for is_global, name, attributes in paths:
        if is_global:
            x = (function.__globals__ if name in function.__globals__ else function.__builtins__)[name]
        elif name in code.co_freevars:
            x = function.__closure__[code.co_freevars.index(name)].cell_contents
        else:
            x = owner
        state.append(_state(_followed(x, attributes) if attributes else x, tensors, depth))
    return tuple(state)


def _followed(x: Any, attributes: tuple[str, ...]) -> Any:
    """The end of a path, or the first value on it whose own state settles the rest."""
    for at, name in enumerate(attributes):
        if type(x) in _BUILT_IN and hasattr(type(x), name):
            if _HARMLESS.issuperset(attributes[at:]):
                return x
            raise _UnknownError
        getter = getattr(type(x), name, None)
        if isinstance(getter, property) or (
            isinstance(getter, functools.cached_property) and name not in vars(x)
        ):
            raise _UnknownError
        x = getattr(x, name)
    return x


@functools.lru_cache(maxsize=1024)
def _paths(code: types.CodeType, is_method: bool) -> tuple[_Path, ...] | None:
    if is_method and not code.co_argcount:
        return None
    try:
        return tuple(dict.fromkeys(_read_by(code, {*code.co_freevars, *code.co_varnames[:is_method]})))
    except _UnknownError:
        return None


def _read_by(code: types.CodeType, outer: set[str]) -> Iterator[_Path]:
    """`outer` are the local names whose values come from outside."""
    path, before = None, ""
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_ATTR" and path and not instruction.is_jump_target:
            path = path._replace(attributes=(*path.attributes, argument))
            continue
        if path:
            yield path
        path = None
        if name == "LOAD_GLOBAL":
            path = _Path(True, argument, ())
        elif instruction.opcode in dis.hasname:  # An attribute, an import, or a write.
            if name != "LOAD_ATTR" or argument not in _HARMLESS:
                raise _UnknownError
        elif instruction.opcode in (*dis.haslocal, *dis.hasfree) and name not in (
            "LOAD_CLOSURE",
            "MAKE_CELL",
        ):
            *others, last = argument if isinstance(argument, tuple) else (argument,)
            if not name.startswith("LOAD") and outer & {*others, last}:
                raise _UnknownError
            yield from (_Path(False, x, ()) for x in others if x in outer)
            path = _Path(False, last, ()) if last in outer else None
        elif name == "IS_OP" and before != "LOAD_CONST":  # A key does not tell equal values apart.
            raise _UnknownError
        before = name
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _read_by(inner, outer & {*inner.co_freevars})
