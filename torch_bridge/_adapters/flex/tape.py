"""Runs a function on tensors that hold nothing, and records the aten operators that they meet.

An operator that meets none of them is PyTorch's own business: it runs, with autograd.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge import _private_torch as private
from torch_bridge._adapters.flex import graphs
from torch_bridge._adapters.flex.aten_to_jax import COMPARISONS, LOOKUPS, OPERATIONS, REDUCING
from torch_bridge._adapters.flex.graphs import CLOSED_OVER, Graph, Node, Number, Ref

MASK_ARGUMENTS = dict.fromkeys(("batch", "head", "q", "kv"), torch.int64)
SCORE_ARGUMENTS = {"score": torch.float32, **MASK_ARGUMENTS}
_PLACEMENT = frozenset(("device", "layout", "pin_memory", "memory_format", "non_blocking"))
_READS = frozenset(("_local_scalar_dense", "item", "is_nonzero", "equal"))
_NEED_MEMORY = frozenset(("data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__"))

type Type = tuple[torch.Size, torch.dtype]
type Context = contextlib.AbstractContextManager[Any]


class Traced(NamedTuple):
    """A function's graph, and the tensors that it closes over."""

    graph: Graph
    tensors: list[torch.Tensor]


class Symbol(torch.Tensor):
    """A value in a graph. An edit in place renews its `ref`, and outdates those that share its `edits`."""

    tape: "Tape"
    ref: Ref
    edits: list[Ref]
    edits_seen: int

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Symbol({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_torch_function():
            kwargs = kwargs or {}
            return tape_of((*args, *kwargs.values())).call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        return tape_of((*args, *kwargs.values())).dispatch(func, args, kwargs)


def tape_of(operands: Sequence[Any]) -> Any:
    for x in operands:
        if isinstance(x, Symbol):
            return x.tape
        if isinstance(x, tuple | list) and (tape := tape_of(x)):
            return tape
    return None


class Tape:
    """One function's graph, as it grows.

    Attributes:
        owes_backward: whether it has met what may have a backward of its own, which the graph lacks.
    """

    def __init__(self, role: str, device: torch.device, sizes: Sequence[int]) -> None:
        self.role, self.device, self.sizes = role, device, sizes
        self.ranges: dict[Ref, tuple[str, int]] = {}  # Each index among the arguments, and its size.
        self.owes_backward = False
        self.differentiated = role == "score_mod" and torch.is_grad_enabled()
        self.types: list[Type] = []
        self.nodes: list[Node] = []
        self.tensors: list[torch.Tensor] = []
        self.refs: dict[int, Ref] = {}  # By the id of one of the `tensors`.

    def trace(
        self, function: Callable[..., Any], arguments: dict[str, torch.dtype], around: Context
    ) -> Traced:
        if not callable(function):
            raise TypeError(f"{self.role} must be a function, but got {type(function).__name__}.")
        self.types += [(torch.Size(), dtype) for dtype in arguments.values()]
        indices = enumerate(
            zip(MASK_ARGUMENTS, self.sizes, strict=False), len(arguments) - len(MASK_ARGUMENTS)
        )
        self.ranges = {Ref(number): named for number, named in indices}
        symbols = [self._symbol(Ref(number)) for number in range(len(arguments))]
        try:
            with around:
                result = function(*symbols)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # It came from within the function.
                raise
            raise TypeError(f"{self.role} must take ({', '.join(arguments)}), but {error}.") from None
        with private.without_torch_function():
            self._check_result(result)
            self._add_backwards()
            result = self._freeze(result, {})
        return Traced(Graph(tuple(self.nodes), result), self.tensors)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes a function of PyTorch's Python interface, most of which lead on to `dispatch`."""
        name = getattr(func, "__name__", "")
        self._add_backwards()
        if name in _NEED_MEMORY:
            raise self._untranslated(name)
        if name == "__getitem__":  # PyTorch would read an index that has no axes.
            return self._index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if name == "__setitem__":
            raise self._untranslated("assignment to an index")
        if func is torch.where and len(args) == 3:  # PyTorch would put its constants into tensors.
            return self._symbol(self._record("where", func, args, kwargs))
        if name == "log_sigmoid":  # Its operator has a second result.
            return self._symbol(self._record(name, func, args, kwargs))
        if name.endswith("_") and not name.endswith("__") and not isinstance(args[0], Symbol):
            raise NotImplementedError(
                f"{self.role} edits a tensor in place with {name}, by a value that depends on its arguments. "
                "Make a new tensor instead, as in x = x + y."
            )
        return func(*self._wrap(args), **{name: self._wrap(x) for name, x in kwargs.items()})

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in _READS:
            raise RuntimeError(
                f"{self.role} reads a value that depends on its arguments, as `if`, `and`, `or`, `not`, "
                "min(), max(), int(), .item() and indexing a list do. Use torch.where, &, |, ~, "
                "torch.minimum and torch.maximum, and index tensors."
            )
        if name == "unbind":
            x, axis = args[0], args[1] if len(args) > 1 else 0
            return [x.select(axis, at) for at in range(x.shape[axis])]
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # Only in inference mode does a composite operator get this far.
        if func.namespace != "aten":
            return self._custom(func, args, kwargs)
        if in_place := private.is_mutable(func):
            name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
        if name not in OPERATIONS or "out" in kwargs:
            raise self._untranslated(str(func))
        if not in_place:
            return self._symbol(self._record(name, func, args, kwargs), args[0] if func.is_view else None)
        edited, ref = args[0], self._record(name, getattr(torch.ops.aten, name), args, kwargs)
        if (shape := self.types[ref.number][0]) != edited.shape:
            raise self._untranslated(f"{func} from shape {list(edited.shape)} to {list(shape)}")
        edited.ref = self._append("_to_copy", (ref,), (), shape, edited.dtype, edited.dtype)
        edited.edits.append(ref)
        edited.edits_seen += 1
        return edited

    def most_terms(self) -> int:
        """The size of the largest vector that it reduces."""
        operands = (x for node in self.nodes if node.name in REDUCING for x in node.args[:2])
        return max((self.types[x.number][0].numel() for x in operands if isinstance(x, Ref)), default=0)

    def _custom(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Traces a custom operator's Python implementation. One in C++ would reach for memory."""
        in_python = functools.partial(private.has_python_kernel, func)
        hides_backward = func.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd) and not in_python(
            "Autograd"
        )
        if private.is_mutable(func) or hides_backward or not in_python("CompositeExplicitAutograd"):
            raise self._untranslated(str(func))
        kernel = torch.library.get_kernel(func, "Undefined")  # The one for any device.
        with private.with_torch_function():
            result = kernel.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        self.owes_backward |= self.differentiated
        return result

    def _add_backwards(self) -> None:
        """This tape cannot."""

    def _index(self, x: torch.Tensor, index: tuple[Any, ...]) -> Symbol:
        tensors = [at for at in index if isinstance(at, torch.Tensor)]
        if any(at.dtype not in (torch.int32, torch.int64) for at in tensors):
            raise self._untranslated("an index that is neither int32 nor int64")
        has_vectors = any(isinstance(at, list) or getattr(at, "ndim", 0) for at in index)
        if has_vectors and any(at is None or at is ... or isinstance(at, slice) for at in index):
            raise self._untranslated("an index that mixes vectors and slices")
        self._check_ranges(x, index)
        ref = self._record("index", operator.getitem, (x, index), {})
        return self._symbol(ref, None if tensors else x)

    def _check_ranges(self, x: torch.Tensor, index: tuple[Any, ...]) -> None:
        """Only of an argument itself is the range known. A kernel would repeat the last entry."""
        for at, size in zip(index, x.shape, strict=False):
            if at is None or at is ...:
                return
            if isinstance(at, Symbol) and (named := self.ranges.get(at.ref)) and named[1] > size:
                raise IndexError(
                    f"{self.role} indexes a tensor of shape {list(x.shape)} by {named[0]}, which goes up to "
                    f"{named[1] - 1}, on an axis of size {size}. Lengthen the tensor, or clamp the index."
                )

    def _record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Ref:
        types: dict[int, Type] = {}
        args = self._freeze(args, types)
        options = tuple([(key, self._freeze(x, types)) for key, x in kwargs.items() if key not in _PLACEMENT])
        shape, *dtypes = _infer(name, func, args, options, tuple(types.items()), torch.get_default_dtype())
        ref = self._append(name, args, options, shape, *dtypes)
        if self.differentiated and not torch.is_grad_enabled():
            self.owes_backward |= not private.forward_grad_is_enabled()  # It is off within a Function.
            ref = self._append("detach", (ref,), (), shape, *dtypes)
        return ref

    def _append(self, name: str, args: Any, kwargs: Any, shape: torch.Size, *dtypes: torch.dtype) -> Ref:
        self.nodes.append(Node(name, args, kwargs, *dtypes))
        self.types.append((shape, dtypes[0]))
        return Ref(len(self.types) - 1)

    def _symbol(self, ref: Ref, viewed: Any = None) -> Symbol:
        shape, dtype = self.types[ref.number]
        x: Any = private.make_wrapper_subclass(Symbol, shape, dtype=dtype, device=self.device)
        x.tape, x.ref, x.edits = self, ref, getattr(viewed, "edits", [])
        x.edits_seen = len(x.edits)
        return x

    def _wrap(self, x: Any) -> Any:
        """With a `Symbol` for each tensor, so that autograd has nothing to record."""
        if type(x) in (tuple, list):
            return type(x)([self._wrap(entry) for entry in x])
        return self._symbol(self._ref(x)) if isinstance(x, torch.Tensor) and type(x) is not Symbol else x

    def _ref(self, x: torch.Tensor) -> Ref:
        if isinstance(x, Symbol):
            if x.tape is not self:
                raise RuntimeError(f"{self.role} uses a value that was kept from another call of a function.")
            if x.edits_seen != len(x.edits):
                raise self._untranslated("a tensor that was edited in place through another view")
            return x.ref
        if id(x) not in self.refs:
            if x.layout != torch.strided or x.is_nested or x.is_complex():
                raise self._untranslated("a sparse, nested or complex tensor")
            number = (Number.of(len(self.tensors)),)
            self.refs[id(x)] = self._append(CLOSED_OVER, number, (), x.shape, x.dtype, x.dtype)
            self.tensors.append(x)
        return self.refs[id(x)]

    def _freeze(self, x: Any, types: dict[int, Type]) -> Any:
        """An argument as a node holds it. `types` collects those of its tensors."""
        if isinstance(x, torch.Tensor):
            ref = self._ref(x)
            types[ref.number] = self.types[ref.number]
            return ref
        if isinstance(x, tuple | list):
            return tuple([self._freeze(entry, types) for entry in x])
        if isinstance(x, slice):
            return slice(*[None if at is None else operator.index(at) for at in (x.start, x.stop, x.step)])
        x = x.tolist() if hasattr(x, "tolist") else x  # From NumPy.
        if isinstance(x, list):
            return self._freeze(x, types)
        return Number.of(x) if isinstance(x, int | float) else x

    def _check_result(self, x: Any) -> None:
        if not isinstance(x, torch.Tensor | int | float):
            raise TypeError(f"{self.role} must return a tensor, but returned {type(x).__name__}.")
        if isinstance(x, torch.Tensor) and x.numel() != 1:
            raise ValueError(f"{self.role} must return one value, but returned shape {list(x.shape)}.")
        if self.role == "mask_mod" and (kind := getattr(x, "dtype", type(x))) not in (torch.bool, bool):
            raise TypeError(f"mask_mod must return a boolean, True where a key is seen, but returned {kind}.")

    def _untranslated(self, what: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.role} uses {what}, for which torch_bridge has no translation. What does not depend on "
            "the function's arguments may use any operation."
        )


@functools.lru_cache(maxsize=4096)
def _infer(
    name: str, func: Any, args: Any, kwargs: Any, types: tuple[tuple[int, Type], ...], _default: torch.dtype
) -> tuple[torch.Size, torch.dtype, torch.dtype]:
    """A result's shape and dtype, and the operands' promoted dtype, from a trial on the CPU."""
    with private.without_dispatch_modes(), torch.device("cpu"):
        fill = torch.zeros if name in LOOKUPS else torch.ones
        values = {number: fill((), dtype=dtype).expand(shape) for number, (shape, dtype) in types}
        if name not in LOOKUPS:
            values = {number: x.contiguous() for number, x in values.items()}
        result = graphs.apply(func, args, kwargs, values)
        if not isinstance(result, torch.Tensor):
            raise NotImplementedError(
                f"torch_bridge has no translation for {func}, which has several results."
            )
        promoted = torch.result_type(*graphs.thaw(args[:2], values)) if name in COMPARISONS else result.dtype
    return result.shape, result.dtype, promoted
