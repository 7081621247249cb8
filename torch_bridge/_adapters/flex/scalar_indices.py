"""PyTorch reads the value of an index that has no axes, which neither Dynamo nor `vmap` can give it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ALL = slice(None)


def _is_vector(at: Any) -> bool:
    return isinstance(at, list) or (isinstance(at, torch.Tensor) and at.ndim > 0)


class ScalarsAsIndices(TorchFunctionMode):
    """Leaves such an index to `aten.index`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__getitem__:
            return func(*args, **kwargs or {})
        x, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any([isinstance(at, torch.Tensor) and not at.ndim for at in index]):
            return func(*args)
        if any([_is_vector(at) for at in index]):  # Scalars count as ints, and so do not move its axis.
            x = self.__torch_function__(
                func, types, (x, tuple([_ALL if _is_vector(at) else at for at in index]))
            )
            left = [at for at in index if _is_vector(at) or not isinstance(at, (int, torch.Tensor))]
            return func(x, tuple([at if _is_vector(at) or at is ... else _ALL for at in left]))
        tensors: list[torch.Tensor | None] = []
        plain, skipped = [], x.ndim + 1 - len([at for at in index if at is not None])
        for at in index:
            plain.append(_ALL if isinstance(at, torch.Tensor) else at)
            if isinstance(at, torch.Tensor):
                tensors.append(at)
            elif at is None or at is ... or isinstance(at, slice):
                tensors += [None] * (skipped if at is ... else 1)
        is_whole = all([isinstance(at, torch.Tensor) or at is ... for at in index])
        return torch.ops.aten.index(x if is_whole else func(x, tuple(plain)), tensors)
