"""Recursion along a chain of operations, which may be far longer than Python's stack is deep."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

_MOST_NESTED = 32


class _TooDeepError(Exception):
    """Carries the call that has to be made first."""


class Recursion:
    """Remembers the results of functions that call each other, without a cycle.

    A call that is nested too deep unwinds the stack, and is made from the top. The interrupted one then
    starts again, and finds that result. So a function must bear being repeated up to its last such call, and
    must not make new remembered functions of the same `Recursion`.
    """

    def __init__(self) -> None:
        self._depth = 0

    def remembered[T](self, function: Callable[..., T]) -> Callable[..., T]:
        results: dict[Hashable, T] = {}

        def run(*arguments: Hashable) -> None:
            self._depth += 1
            try:
                results[arguments] = function(*arguments)
            finally:
                self._depth -= 1

        def call(*arguments: Hashable) -> T:
            if arguments not in results:
                if self._depth >= _MOST_NESTED:
                    raise _TooDeepError(functools.partial(run, *arguments))
                if self._depth:
                    run(*arguments)
                else:
                    _finish([functools.partial(run, *arguments)])
            return results[arguments]

        return call


def _finish(waiting: list[Callable[[], Any]]) -> None:
    while waiting:
        try:
            waiting[-1]()
            waiting.pop()
        except _TooDeepError as deeper:
            waiting += deeper.args
