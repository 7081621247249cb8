"""A tape that also follows the backward of each `torch.autograd.Function` in a score function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torch_bridge import _private_torch as private
from torch_bridge._adapters.flex.graphs import Ref
from torch_bridge._adapters.flex.linearity import is_linear
from torch_bridge._adapters.flex.tape import Context, Symbol, Tape, Traced


class TapeWithAutograd(Tape):
    """Lets autograd record too, which is slower, and leaves each `torch.autograd.Function` on its result.

    Its backward is then traced for a gradient of 1, which gives the slopes.
    """

    def __init__(self, role: str, device: torch.device, sizes: Sequence[int]) -> None:
        super().__init__(role, device, sizes)
        self.symbols: list[Symbol] = []
        self.done: list[Any] = []  # The nodes of autograd whose backward has been traced.
        self.dispatching = 0
        self.failures: list[Exception] = []  # They wait, since autograd's own calls cannot take an error.

    def trace(
        self, function: Callable[..., Any], arguments: dict[str, torch.dtype], around: Context
    ) -> Traced:
        traced = super().trace(function, arguments, around)
        if self.failures:
            raise self.failures[0]
        return traced

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.dispatching += 1
        try:
            return super().dispatch(func, args, kwargs)
        finally:
            self.dispatching -= 1

    def _symbol(self, ref: Ref, viewed: Any = None) -> Symbol:
        self.symbols.append(x := super()._symbol(ref, viewed))
        with private.without_torch_function():
            if self.dispatching or not (x.is_floating_point() and torch.is_grad_enabled()):
                return x
            edited: Any = x.requires_grad_().clone()  # A leaf could not be edited in place.
        return edited

    def _add_backwards(self) -> None:
        if not self.owes_backward or self.dispatching or not private.forward_grad_is_enabled():
            return
        self.owes_backward = False
        for x in [*self.symbols]:
            if isinstance(node := x.grad_fn, BackwardCFunction) and node not in self.done:
                self.done.append(node)
                try:
                    x.ref = self._with_slopes(x, node)
                except Exception as error:
                    self.failures.append(error)

    def _with_slopes(self, y: Symbol, node: Any) -> Ref:
        what = f"a torch.autograd.Function ({node.name()})"
        inputs = [self._at_edge(to, number, what) for to, number in node.next_functions if to is not None]
        if len(private.result_types(node)) != 1 or any(x.numel() != 1 for x in (y, *inputs)):
            raise self._untranslated(f"{what} on vectors, or with several results")
        with torch.no_grad():
            gradient = self._symbol(self._append("ones_like", (y.ref,), (), y.shape, y.dtype, y.dtype))
            first, incoming = len(self.nodes), gradient.ref
            with private.with_torch_function():
                results = node.apply(gradient)
        results = results if isinstance(results, tuple) else (results,)
        slopes = [x for x, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        pairs = [
            (self._ref(x), self._ref(dx)) for x, dx in zip(inputs, slopes, strict=True) if dx is not None
        ]
        if not is_linear(self.nodes[first:], incoming, [slope for _, slope in pairs]):
            raise self._untranslated(f"{what} whose backward is not linear in the gradient")
        name, args = ("with_slopes", (y.ref, *zip(*pairs, strict=True))) if pairs else ("detach", (y.ref,))
        return self._append(name, args, (), y.shape, y.dtype, y.dtype)

    def _at_edge(self, node: Any, number: int, what: str) -> torch.Tensor:
        """The tensor whose gradient goes there."""
        if hasattr(node, "variable"):
            return node.variable
        for x in (*self.symbols, *self.tensors):
            if x.grad_fn is node and x.output_nr == number:
                return x
        raise self._untranslated(f"{what} that edits an input, or does not read one")
