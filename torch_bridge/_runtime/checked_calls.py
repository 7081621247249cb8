"""Remembers what jaxflash's checks made of a call, which is most of the way to a low host time."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash._api.attention import dense_call, packed_call
from jaxflash._api.checks.lengths import debugging
from jaxflash._api.paged import PagedPlan
from jaxflash._core.kv_append import AppendSpec
from jaxflash._core.spec import Spec
from jaxflash._transforms.jit import Call
from torch_bridge._runtime import expanded
from torch_bridge._runtime.arguments import StandIns, common_device
from torch_bridge._runtime.distributed import is_wrapper, refuse_wrapper, unwrapped
from torch_bridge._runtime.formulas import Formulas
from torch_bridge._runtime.xla import jitted

_SCALARS = frozenset((bool, int, float, str, torch.dtype, jax.lax.Precision, type(None)))
# Each holds over a hundred objects with its plans. A heap that grows brings on full garbage collections.
_MOST_REMEMBERED = 128


@dataclasses.dataclass(eq=False)
class CheckedCall:
    """What one of jaxflash's checks returned, such as a `Call`, flattened and without its tensors.

    It holds for all tensors that have the shapes, strides and alignment of the first ones.

    Attributes:
        numbers: for each leaf that was a tensor, from its place among the leaves to its place in the list of
            the arguments' tensors.
        shortcuts: the launch plans that the transport has found for it. None if it is not remembered.
        was_recalled: whether that has happened since it was last due to be forgotten.
    """

    device: torch.device
    tree: jax.tree_util.PyTreeDef
    leaves: list[Any]
    numbers: dict[int, int]
    shortcuts: dict[Any, Any] | None
    was_recalled: bool = False

    @staticmethod
    def of(call: Call) -> "tuple[CheckedCall, list[torch.Tensor]]":
        """For a call that an adapter has checked itself, all of whose arrays are tensors on q's device."""
        (spec, *tensors), tree = jax.tree.flatten(call, is_leaf=lambda x: isinstance(x, Spec))
        numbers = dict(enumerate(range(len(tensors)), 1))
        return CheckedCall(call.q.device, tree, [spec, *[None] * len(tensors)], numbers, None), tensors

    @property
    def spec(self) -> Spec:
        return self.leaves[0]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The check's result, with a tensor on the device for each array, or an int for a single integer."""
        leaves = [_to_torch(x, self.device) if type(x) is np.ndarray else x for x in self.leaves]
        for place, number in self.numbers.items():
            leaves[place] = expanded.to_device(tensors[number], self.device)
        return self.tree.unflatten(leaves)

    def needs_nothing_sent(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether `call` would put nothing on the device."""
        return np.ndarray not in map(type, self.leaves) and all([x.device == self.device for x in tensors])

    @functools.cached_property
    def numbered(self) -> Any:
        """The check's result, with each given tensor's number in its place."""
        return self.tree.unflatten(map(self.numbers.get, range(len(self.leaves))))

    @functools.cached_property
    def learnable(self) -> dict[str | int, int]:
        """The numbers of the tensors besides q, k and v that can have a gradient, by key of `learned`."""
        return jitted.learnable(self.numbered.extras)


remembered: dict[tuple[Any, ...], CheckedCall] = {}
_formulas = Formulas()  # For shapes that are new.
_lock = threading.RLock()


def check_call(
    check: Callable[..., Any], locate: Callable[[dict[str, Any]], torch.device], arguments: dict[str, Any]
) -> tuple[CheckedCall, list[torch.Tensor]]:
    """Runs or recalls `check(**arguments)`. Returns the checked call, and the arguments' tensors.

    `locate` finds the device from the arguments.
    """
    if (window := arguments.get("window")) is not None and getattr(window, "shape", None) == (2,):
        arguments = arguments | {"window": tuple(window)}
    tensors: list[torch.Tensor] = []
    try:
        key = check, *arguments, *[x if x is None else signature(x, tensors) for x in arguments.values()]
    except (_HasValues, RuntimeError):  # Sparse and nested tensors raise the latter.
        key = ()
    if debugging.value:
        key = ()
    elif checked := remembered.get(key):
        checked.was_recalled = True
        return checked, tensors

    form = check, *arguments, *map(_form, key[len(arguments) + 1 :])
    sizes = [n for x in tensors for n in x.shape]
    if key and (members := _formulas.recall(form, sizes)):
        device, lasts = locate(arguments), True
    else:
        arguments, stand_ins = {name: _readable(name, x) for name, x in arguments.items()}, StandIns()
        device, members = locate(arguments), _members(check, arguments, stand_ins)
        # Of any other tensor, the checks have read the values.
        lasts, tensors = bool(key and tensors) and len(tensors) == len(stand_ins.tensors), stand_ins.tensors
        if lasts:
            _formulas.learn(form, lambda sizes: _members(check, arguments, StandIns(sizes)), sizes, members)
    tree, leaves, numbers = members
    checked = CheckedCall(device, tree, leaves, numbers, {} if lasts else None)
    if lasts:
        _remember(key, checked)
    return checked, tensors


def _remember(key: tuple[Any, ...], checked: CheckedCall) -> None:
    """Makes room by forgetting the oldest call that has not been recalled of late."""
    with _lock:
        while len(remembered) >= _MOST_REMEMBERED:
            oldest = remembered.pop(oldest_key := next(iter(remembered)))
            if oldest.was_recalled:
                oldest.was_recalled = False
                remembered[oldest_key] = oldest
        remembered[key] = checked


def _members(
    check: Callable[..., Any], arguments: dict[str, Any], stand_ins: StandIns
) -> tuple[Any, Any, Any]:
    """The `tree`, `leaves` and `numbers` of a `CheckedCall`."""
    result = check(**stand_ins.replace(**arguments))
    leaves, tree = jax.tree.flatten(result, is_leaf=lambda x: isinstance(x, Spec | AppendSpec))
    numbers = {place: n for place, x in enumerate(leaves) if (n := stand_ins.number_of(x)) is not None}
    return tree, [None if place in numbers else _kept(x) for place, x in enumerate(leaves)], numbers


def check_attention(arguments: dict[str, Any]) -> tuple[CheckedCall, list[torch.Tensor]]:
    """Checks the arguments of `varlen_attention` if they name `cu_seqlens_q`, and else of `flash_attn`."""
    return check_call(packed_call if "cu_seqlens_q" in arguments else dense_call, device_of_qkv, arguments)


def device_of_qkv(arguments: dict[str, Any]) -> torch.device:
    return common_device(q=arguments["q"], k=arguments["k"], v=arguments["v"])


class _HasValues(Exception):
    """The checks may read the values of an argument."""


def layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg()


def signature(x: Any, tensors: list[torch.Tensor]) -> Any:
    """All that a check depends on in an argument. It collects the tensors, in the order of `StandIns`."""
    if (kind := type(x)) in _SCALARS:
        return kind, x
    if isinstance(x, torch.Tensor):
        if (x.is_cpu and not x.is_floating_point()) or (kind is not torch.Tensor and is_wrapper(x)):
            raise _HasValues
        tensors.append(x)
        return layout(x)
    if kind is tuple and len(x) == 2:
        return signature(x[0], tensors), signature(x[1], tensors)
    if kind is PagedPlan:
        return kind, *[signature(y, tensors) for y in (x.splits, x.num_splits, x.sm_margin)]
    raise _HasValues


def _form(x: Any) -> Any:
    """A `signature` in which a tensor has only its rank, its dtype and its device."""
    if type(x) is not tuple:
        return x
    return (len(x[0]), *x[2:4]) if type(x[0]) is torch.Size else tuple(map(_form, x))


def _readable(name: str, x: Any) -> Any:
    if name in ("k_pages", "v_pages"):  # A copy would not do.
        refuse_wrapper(name, x)
    elif type(x) is PagedPlan:
        refuse_wrapper(f"{name}.splits", x.splits)
    elif type(x) in (tuple, list) and len(x) == 2:
        return type(x)([unwrapped(f"{name}[{side}]", entry) for side, entry in enumerate(x)])
    return unwrapped(name, x)


def _kept(x: Any) -> Any:
    """A copy of an array on the host, which the caller may edit before the backward."""
    if not isinstance(x, np.ndarray | np.generic):
        return x
    if jnp.issubdtype(x.dtype, jnp.floating):
        return np.array(x, np.float32)
    return int(x) if x.dtype == np.int32 and not x.ndim else np.array(x)


def _to_torch(x: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(x)
    if not x.ndim:  # A copy from the host cannot be captured in a CUDA graph.
        return torch.full((), x.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device, non_blocking=True)
