"""Recalls a function of sizes for sizes that it has not seen, which keeps the host time of a new length low.

The function is run once on `Symbol`s, which write down their arithmetic and each comparison that steers it.
That gives a straight line of Python, which holds for all sizes that compare as these did:

    def formula(n0, n1):
        v0 = n1 + 127
        v1 = v0 // 128
        if not n1 >= 768: return None
        return (n0, v1, constant0)

A symbol is no int. So code that cannot be followed has to ask for its value, and the formula then holds for
that value alone.
"""

import contextvars
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jaxflash._base.dynamic_size import Size

_MOST_CACHED = 128  # Few, so that new lengths do not keep the heap growing.
_MOST_FAMILIES = 4096
_MOST_FORMULAS = 16  # In a family.
_MOST_UNUSED = 4  # So many more formulas are written than have served.
_is_writing = contextvars.ContextVar("is_writing", default=False)


def cached[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A cache that a formula sees through. To look a symbol up would tie the formula to its value."""
    recall: Any = functools.lru_cache(maxsize=_MOST_CACHED)(function)

    @functools.wraps(function)
    def either(*arguments: P.args, **keywords: P.kwargs) -> T:
        return (function if _is_writing.get() else recall)(*arguments, **keywords)

    return either


@dataclasses.dataclass
class _Family:
    formulas: list[Callable[..., Any]]  # The latest that served comes first.
    credit: int = _MOST_UNUSED


class Formulas:
    """The formulas of many functions, each under its key. Threads may share it: a race only costs time."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}

    def recall(self, key: Hashable, numbers: Sequence[int]) -> Any:
        """The function's result, or None if no formula holds."""
        if not _is_writing.get() and (family := self._families.get(key)) is not None:
            for formula in (formulas := family.formulas):
                if (result := formula(*numbers)) is not None:
                    if formula is not formulas[0]:
                        family.formulas = [formula, *(x for x in formulas if x is not formula)]
                    family.credit = min(family.credit + 1, _MOST_FORMULAS)
                    return result
        return None

    def learn[T](
        self, key: Hashable, function: Callable[[Any], T], numbers: Sequence[int], result: T
    ) -> None:
        """Takes note that `function(numbers)` gave `result`, which may vary only within tuples and lists.

        The first time costs nothing, since many programs never change their sizes.
        """
        if _is_writing.get():
            return
        if (family := self._families.get(key)) is None:
            if len(self._families) >= _MOST_FAMILIES:
                self._families.clear()
            self._families[key] = _Family([])
        elif family.credit > 0:
            family.credit -= 1
            formula = _Script().formula(function, numbers, result)
            family.formulas = [formula, *family.formulas[: _MOST_FORMULAS - 1]]


class _Script:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._constants: dict[str, Any] = {"inf": math.inf}

    def formula(
        self, function: Callable[..., Any], numbers: Sequence[int], result: Any
    ) -> Callable[..., Any]:
        symbols = [Symbol(self, f"n{i}", n) for i, n in enumerate(numbers)]
        (context := contextvars.copy_context()).run(_is_writing.set, True)
        returned = self._text(context.run(function, symbols), result)
        head = f"def formula({', '.join(x.name for x in symbols)}):"
        exec("\n    ".join([head, *self._lines, f"return {returned}"]), self._constants)
        return self._constants["formula"]

    def name(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self._lines[f"{name} = {expression}"] = None
        return name

    def require(self, condition: str, holds: bool = True) -> bool:
        self._lines[f"if {'not ' * holds}{condition}: return None"] = None
        return holds

    def _text(self, traced: Any, plain: Any) -> str:
        if type(traced) is Symbol:
            return traced.name
        if type(traced) in (tuple, list):
            entries = "".join(f"{self._text(x, y)}, " for x, y in zip(traced, plain, strict=True))
            return f"({entries})" if type(traced) is tuple else f"[{entries}]"
        if traced is not plain and not np.all(traced == plain):  # This compares any symbols that it hides.
            self.require("False")
        self._constants[name := f"constant{len(self._constants)}"] = plain
        return name


def _arithmetic(operation: Callable[..., Any], sign: str, keeps_size: bool = True) -> tuple[Any, Any]:
    """A method and its reflection."""

    def method(script: _Script, x: Any, y: Any) -> Any:
        if not (isinstance(x, int | float) and isinstance(y, int | float)):
            return operation(_fixed(x), _fixed(y))
        (x_name, x_value), (y_name, y_value) = _parts(x), _parts(y)
        value, is_size = operation(x_value, y_value), isinstance(x, Size) or isinstance(y, Size)
        return Symbol(script, script.name(f"{x_name} {sign} {y_name}"), value, is_size and keeps_size)

    return lambda x, y: method(x.script, x, y), lambda y, x: method(y.script, x, y)


def _comparison(operation: Callable[..., bool], sign: str) -> Any:
    def method(x: "Symbol", y: Any) -> Any:
        if not isinstance(y, int | float):
            return operation(x.fixed(), y)
        name, value = _parts(y)
        return x.script.require(f"{x.name} {sign} {name}", operation(x.value, value))

    return method


def _parts(x: Any) -> tuple[str, Any]:
    if type(x) is Symbol:
        return x.name, x.value
    value = float(x) if isinstance(x, float) else int(x)
    return f"({value})", value


class Symbol:
    """Poses as the int, float or `Size` that the same code would have computed from plain numbers."""

    def __init__(self, script: _Script, name: str, value: Any, is_size: bool = False) -> None:
        self.script, self.name, self.value, self._is_size = script, name, value, is_size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Size if self._is_size and isinstance(self.value, int) else type(self.value)

    def as_size(self) -> "Symbol":
        return Symbol(self.script, self.name, self.value, is_size=True)

    def fixed(self) -> Any:
        """Its value, to which the formula is then tied."""
        self.script.require(f"{self.name} == {self.value}")
        return Size(self.value) if isinstance(self, Size) else self.value

    dimension_as_value = fixed  # By this, `pl.cdiv` takes it for a size without asking for its value.
    __add__, __radd__ = _arithmetic(operator.add, "+")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __mul__, __rmul__ = _arithmetic(operator.mul, "*")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%", keeps_size=False)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/", keeps_size=False)
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")

    def __neg__(self) -> "Symbol":
        return Symbol(self.script, self.script.name(f"-{self.name}"), -self.value)

    def __abs__(self) -> "Symbol":
        return Symbol(self.script, self.script.name(f"abs({self.name})"), abs(self.value))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return int(self.fixed())

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        return np.array(self.fixed(), *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`. Merely to ask for one that numbers lack fixes nothing."""
        getattr(self.value, name)
        return getattr(self.fixed(), name)


def _on_values(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: operation(*map(_fixed, operands[::-1] if reflected else operands))


def _fixed(x: Any) -> Any:
    return x.fixed() if type(x) is Symbol else x


# Whatever else can be done to a number is done to the value.
_UNARY: Any = hash, float, round, format, math.floor, math.ceil, math.trunc, operator.pos, operator.invert
_BINARY: Any = pow, divmod, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor
for _operation in _UNARY + _BINARY:
    setattr(Symbol, f"__{_operation.__name__.strip('_')}__", _on_values(_operation))
for _operation in _BINARY:
    setattr(Symbol, f"__r{_operation.__name__.strip('_')}__", _on_values(_operation, reflected=True))
