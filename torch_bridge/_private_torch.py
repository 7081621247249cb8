"""Every private name of PyTorch that the bridge uses, with a public fallback where there is one.

Where there is none, only the feature that needs a missing name raises.
"""

import contextlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
import torch.fx.experimental.proxy_tensor
from torch.autograd import forward_ad


def _bind(path: str, fallback: Any = None) -> Any:
    """`torch.<path>` itself, so that the hot path pays for no wrapper and Dynamo knows what it calls."""

    def missing(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"This call needs torch.{path}, which torch {torch.__version__} lacks.")

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback or missing


# Every call. If the dispatch modes cannot be counted, it goes through its custom op.
functorch_is_active = _bind("_C._are_functorch_transforms_active", lambda: False)
dispatch_modes = _bind("_C._len_torch_dispatch_stack", lambda: 1)
is_jit_tracing = _bind("_C._is_tracing", torch.jit.is_tracing)
sm_carveout = _bind("_C._get_sm_carveout_experimental", lambda: None)
_forward_ad: Any = (
    forward_ad if hasattr(forward_ad, "_current_level") else types.SimpleNamespace(_current_level=0)
)


def is_differentiated(*operands: Any) -> bool:
    """Whether autograd must see a call on these operands, in either mode."""
    if _forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for x in operands:
            if isinstance(x, torch.Tensor) and x.requires_grad:
                return True
    return False


def is_transformed() -> bool:
    """Whether forward mode or a transform of `torch.func` is on."""
    return _forward_ad._current_level >= 0 or functorch_is_active()


def apply_without_functorch(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the wrapper for torch.func that takes most of its time."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Direct launch. The allocator is Inductor's, and takes a third of the time of `torch.empty`.
current_device = _bind("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _bind("_C._cuda_getCurrentRawStream", lambda n: torch.cuda.current_stream(n).cuda_stream)
empty_strided_cuda = _bind(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
saved_tensor_hooks = _bind("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)  # Or None.

# An expanded bias. By the fallbacks, each of its copies gets a gradient of its own.
backward_names_no_inputs = _bind("autograd._is_checkpoint_valid", lambda: False)
base_of = _bind("Tensor._base.__get__", lambda x: None)
hooks_of = _bind("Tensor._backward_hooks.__get__", lambda x: True)

# Dropout.
graph_task_id = _bind("_C._current_graph_task_id", lambda: -1)  # -1 outside a backward.


def constant_to_dynamo[F](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compiler_may_recompute() -> bool:
    """Whether the graph being compiled may repeat any operator in its backward, to save memory."""
    config, annotations = torch._functorch.config, torch.fx.traceback.get_current_meta().get("custom", {})
    budget = annotations.get("_region_activation_memory_budget", config.activation_memory_budget)
    return budget < 1 or config.aggressive_recomputation


# The adapters.
assert_async = _bind("_assert_async")
disable_dynamo = _bind("_disable_dynamo", torch.compiler.disable)  # Unlike that, it does not import Dynamo.
dynamo_callback = _bind("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: True)  # None if it is off.
tree_map_only = _bind("utils._pytree.tree_map_only")

# Tracing the functions of `flex_attention`.
proxy_mode = _bind("fx.experimental.proxy_tensor.get_proxy_mode", lambda: None)
without_dispatch_modes = _bind("utils._python_dispatch._disable_current_modes")
without_torch_function = _bind("_C.DisableTorchFunctionSubclass")
with_torch_function = _bind("_C._EnableTorchFunction")
forward_grad_is_enabled = _bind("_C._is_fwd_grad_enabled")
make_wrapper_subclass = _bind("Tensor._make_wrapper_subclass")
_function_mode_count = _bind("_C._len_torch_function_stack", lambda: 1)
_function_modes = _bind("overrides._get_current_function_mode_stack", lambda: [None])
is_mutable = operator.attrgetter("_schema.is_mutable")  # Of an operator.
result_types = operator.attrgetter("_input_metadata")  # Of a node of autograd.


def has_function_modes() -> bool:
    """Whether a `TorchFunctionMode` is on, other than the one that sets the default device."""
    return _function_mode_count() > 0 and any(
        [type(x).__module__ != "torch.utils._device" for x in _function_modes()]
    )


def is_operator(x: types.BuiltinFunctionType) -> bool:
    """Whether a function in C is one of those that a `TorchFunctionMode` sees."""
    homes = "torch._C._nn", "torch._C._special", "torch._C._linalg"
    return x.__qualname__.startswith("_VariableFunctionsClass.") or x.__module__ in homes


@contextlib.contextmanager
def with_vmap() -> Iterator[None]:
    """Within an operator that a dispatch mode has passed on, the keys of `torch.vmap` are turned off."""
    with contextlib.ExitStack() as stack:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(_bind("_C._SetExcludeDispatchKeyGuard")(key, False))
        yield


@constant_to_dynamo
def graph_must_not_break() -> bool:
    """For code that Dynamo traces: whether that is under `fullgraph=True`, or its like."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def comptime() -> Callable[..., None]:
    """For code that Dynamo traces: `comptime()(callback)` calls back at once, with Dynamo's state."""
    from torch._dynamo.comptime import comptime

    return comptime


def despite_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that enters a mode, which Dynamo would otherwise refuse within a checkpoint."""
    from torch._dynamo import utils

    call = getattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return function(*arguments) if call is None else call(function, *arguments)


def has_python_kernel(overload: Any, key: str) -> bool:
    return f"{overload.name().replace('::', '/')}/{key}" in getattr(torch.library, "_impls", ())


# The SDPA provider.
sdp_priority_order = _bind("_C._get_sdp_priority_order")
set_sdp_priority_order = _bind("_C._set_sdp_priority_order")
without_torch_dispatch = _bind("_C._DisableTorchDispatch")
destroy_library = _bind("library.Library._destroy")


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """For an operator, what DTensor calls in place of its sharding rule, with `(operator, args, kwargs)`."""
    if not torch.distributed.is_available():
        return {}
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._custom_op_handlers


def when_cuda_starts(call: Callable[[], None]) -> None:
    _bind("cuda._lazy_call")(call)
