"""`attn_implementation="pallas"` for Hugging Face transformers."""

import functools
import warnings
from typing import Any, NoReturn

import torch

from torch_bridge._adapters.transformers import NAME
from torch_bridge._adapters.transformers.batching import attend_in_step, take_step
from torch_bridge._adapters.transformers.batching_setup import prepare_batching
from torch_bridge._adapters.transformers.indexer import (
    as_mask,
    attend_if_cheaper,
    masks_by_indices,
    with_head_axis,
)
from torch_bridge._adapters.transformers.keywords import dropped_keywords, eager_keywords, namespaces
from torch_bridge._adapters.transformers.latents import keys_and_values
from torch_bridge._adapters.transformers.launch import launches_directly
from torch_bridge._adapters.transformers.mask_interface import describe_mask
from torch_bridge._adapters.transformers.model_calls import watch_models_of, watch_packing
from torch_bridge._adapters.transformers.packing import can_read, running, sequence_ids
from torch_bridge._adapters.transformers.visibility import Visibility
from torch_bridge._api.attention import flash_attn, varlen_attention

type Offsets = tuple[torch.Tensor | None, torch.Tensor | None]  # `cu_seq_lens_q` and `cu_seq_lens_k`


def register_transformers() -> None:
    """Lets transformers' models take `attn_implementation="pallas"`. No model's default changes."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
    except ImportError as error:
        raise ImportError(
            "register_transformers needs transformers 5: pip install -U transformers"
        ) from error
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, describe_mask)
    for function in (eager_keywords, masks_by_indices, launches_directly):
        torch.compiler.assume_constant_result(function)  # Dynamo cannot trace it. Marking imports Dynamo.
    _prepare_models(PreTrainedModel, PreTrainedConfig)
    prepare_batching(attention)


def _prepare_models(base: Any, config_base: Any) -> None:
    """Prepares each model that takes `NAME`, for which transformers has no hook.

    A model checks its attention's name before it builds its layers and when it is switched, but not when it
    is unpickled, or when the name is assigned to its config.
    """
    check, restore = base.get_correct_attn_implementation, base.__setstate__
    if hasattr(check, "prepares_models"):
        return

    @functools.wraps(check)
    def checked(model: torch.nn.Module, *args: Any, **kwargs: Any) -> str:
        name = check(model, *args, **kwargs)
        if name == NAME:
            _explain_attention_tables(model)
            watch_packing(model, base)
        return name

    @functools.wraps(restore)
    def restored(model: torch.nn.Module, state: dict[str, Any]) -> None:
        restore(model, state)
        if getattr(state.get("config"), "_attn_implementation", None) == NAME:
            watch_packing(model, base)

    setting = config_base._attn_implementation

    def assigned(config: Any, value: Any) -> None:
        setting.fset(config, value)
        if not torch.compiler.is_compiling() and setting.fget(config) == NAME:
            watch_models_of(config, base)

    config_base._attn_implementation = setting.setter(assigned)
    vars(checked)["prepares_models"] = True
    base.get_correct_attn_implementation, base.__setstate__ = checked, restored


def _explain_attention_tables(model: torch.nn.Module) -> None:
    """Some models look their attention class up in a table of their own, where `NAME` would be a KeyError.

    The error is an entry in the table, as other parts of the same model may take `NAME`.
    """
    for namespace in namespaces(type(model)):
        for table in namespace.values():
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault(NAME, functools.partial(_refuse_table, table))


def _refuse_table(table: dict[str, Any], /, *_: Any, **__: Any) -> NoReturn:
    choices = " or ".join(f'"{name}"' for name in ("sdpa", "eager") if name in table)
    raise ValueError(
        f'{table["eager"].__name__} cannot run with attn_implementation="{NAME}": its model picks attention '
        "classes from a table of its own, and does not call transformers' AttentionInterface. "
        f"Use attn_implementation={choices}."
    )


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Visibility | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The function for `AttentionInterface`, from `[batch, heads, seq, dim]` to `[batch, seq, heads, v_dim]`.

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count only without one.
    `s_aux` and `sinks` are one option: a logit for each head, or `[batch, heads, queries, 1]` of them.
    A layer that `passes_latents` has those for `key` and `value`.
    """
    step = take_step(others)
    if dropped := dropped_keywords(type(module), others):
        raise NotImplementedError(
            f'{type(module).__name__} passes {", ".join(dropped)} to its attention, which "{NAME}" cannot '
            'apply. Use attn_implementation="eager".'
        )
    if output_attentions:
        warnings.warn(
            f'"{NAME}" never holds the weights. For output_attentions, use attn_implementation="eager".',
            stacklevel=2,
        )
    if sinks is None:
        sinks = s_aux
    elif s_aux is not None and s_aux is not sinks:
        raise ValueError("s_aux and sinks are two names for the attention sinks. Pass only one.")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    query_sinks = None if sinks is None or sinks.ndim == 1 else _by_query(sinks, q)
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": sinks if query_sinks is None else None,
        "return_lse": query_sinks is not None,
        "dropout_rate": dropout,
        "deterministic": bool(deterministic),
    }
    offsets = cu_seq_lens_q, cu_seq_lens_k
    if step is not None:
        _check_step(
            module, attention_mask, indices=indices, position_bias=position_bias, dropout=dropout or None
        )
        out = attend_in_step(module, q, k, v, step, *offsets, sliding_window, options)
    else:
        if isinstance(attention_mask, Visibility):
            seen, offsets = _packed(attention_mask, q, k, position_ids, *offsets)
            bias = None
        else:
            seen, bias = _read_mask(module, q, k, attention_mask, is_causal, sliding_window)
            if indices is not None and bias is not None and masks_by_indices(type(module)):
                seen.mask, bias = bias == 0, None
            _check_packing(module, q, k, attention_mask is not None, *offsets)
        if position_bias is not None:
            bias = position_bias if bias is None else position_bias + bias
        out = _attend(module, q, k, v, seen, bias, indices, *offsets, options)
    if query_sinks is not None:  # A sink takes 1 - sigmoid(lse - sink) of its row's weight.
        out, lse = out
        lse = lse.reshape(q.shape[:3]).clamp_min(torch.finfo(lse.dtype).min)  # No NaN from -inf - -inf.
        out = (out.reshape(*q.shape[:3], -1) * torch.sigmoid(lse[..., None] - query_sinks)).to(out.dtype)
    return out.reshape(*q.shape[:3], out.shape[-1]).contiguous(), None


def _packed(
    seen: Visibility,
    q: torch.Tensor,
    k: torch.Tensor,
    position_ids: torch.Tensor | None,
    cu_q: torch.Tensor | None,
    cu_k: torch.Tensor | None,
) -> tuple[Visibility, Offsets]:
    """The mask within the documents that a layer is told of, and the offsets if it has not taken them in."""
    _check_fits(seen, q.shape[1], k.shape[1])
    if position_ids is not None and cu_q is None:
        seen = seen.packed_by(position_ids)
    elif cu_q is not None and seen.among_keys and k.shape[1] > q.shape[1]:
        packed = seen.split_at(cu_q, cu_k)
        if packed is not seen:
            return packed, (None, None)
    return seen, (cu_q, cu_k)


def _read_mask(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool | None,
    sliding_window: int | None,
) -> tuple[Visibility, torch.Tensor | None]:
    """What a layer sees that brings a tensor or no mask, and the bias that a mask of floats is."""
    seen = Visibility((q.shape[0], 1, q.shape[1], k.shape[1]), q.dtype, q.device)
    if mask is None:
        seen.causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        if sliding_window is not None:  # It counts the query itself.
            seen.window = sliding_window - 1, None if seen.causal else sliding_window - 1
    elif mask.dtype == torch.bool:
        seen.mask = mask
    elif mask.is_floating_point():
        return seen, mask
    else:
        raise TypeError(f"A 4-D attention_mask must hold booleans or floats, but has dtype {mask.dtype}.")
    return seen, None


def _attend(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: Visibility,
    bias: torch.Tensor | None,
    indices: torch.Tensor | None,
    cu_seq_lens_q: torch.Tensor | None,
    cu_seq_lens_k: torch.Tensor | None,
    options: dict[str, Any],
) -> Any:
    """Calls `varlen_attention` if offsets say what is seen, else the selection kernels or `flash_attn`."""
    options = options | {"causal": seen.causal, "window": seen.window}
    cu_q, cu_k = (seen.cu_seqlens, None) if cu_seq_lens_q is None else (cu_seq_lens_q, cu_seq_lens_k)
    if cu_q is not None and bias is None and indices is None and not seen.is_ragged:
        k, v = keys_and_values(module, k, v)
        return varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, **options)
    if cu_seq_lens_q is not None:
        seen = _within_sequences(seen, q, k, cu_seq_lens_q, cu_seq_lens_q if cu_k is None else cu_k)
    if indices is not None:
        indices = with_head_axis(indices)
        if bias is None and (out := attend_if_cheaper(module, q, k, v, seen, indices, options)) is not None:
            return out
        seen = as_mask(seen, indices, k.shape[1])
    k, v = keys_and_values(module, k, v)
    return flash_attn(
        q,
        k,
        v,
        q_offset=seen.q_offset,
        kv_starts=seen.kv_starts,
        kv_lengths=seen.kv_lengths,
        segment_ids=seen.segment_ids,
        mask=seen.mask,
        bias=bias,
        **options,
    )


def _by_query(sinks: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """From sinks that broadcast to `[batch, heads, queries, 1]` to the layout of the output."""
    batch, queries, heads, _ = q.shape
    shape = batch, heads, queries, 1
    if sinks.ndim != 4 or any(size not in (1, full) for size, full in zip(sinks.shape, shape, strict=True)):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}, but must be [heads] or broadcast to "
            f"[batch, heads, queries, 1], which is {shape}."
        )
    return sinks.transpose(1, 2)


def _within_sequences(
    seen: Visibility, q: torch.Tensor, k: torch.Tensor, cu_q: torch.Tensor, cu_k: torch.Tensor
) -> Visibility:
    q_ids, kv_ids = (sequence_ids(cu, x.shape[0], x.shape[1], x.device) for cu, x in ((cu_q, q), (cu_k, k)))
    if seen.segment_ids is not None:  # Both ids rise along a row, so their sum changes where either does.
        q_ids, kv_ids = q_ids + seen.segment_ids[0], kv_ids + seen.segment_ids[1]
    return seen.with_segments(q_ids, kv_ids)


def _check_fits(seen: Visibility, queries: int, keys: int) -> None:
    _, _, mask_queries, mask_keys = seen.shape
    if (seen.has_positions and mask_queries != queries) or (
        (seen.has_positions or seen.is_ragged) and mask_keys != keys
    ):
        raise ValueError(
            f"The attention mask was made for {mask_queries} queries and {mask_keys} keys, "
            f"but the layer has {queries} and {keys}."
        )


def _check_step(module: torch.nn.Module, mask: Visibility | torch.Tensor | None, **options: Any) -> None:
    """A step's offsets say all that a causal mask would, but not what a layer's own tensors do."""
    options["attention_mask"] = mask if isinstance(mask, torch.Tensor) else None
    if given := [name for name, x in options.items() if x is not None]:
        raise NotImplementedError(
            f'{type(module).__name__} passes {", ".join(given)} to its attention, which "{NAME}" cannot '
            "apply in continuous batching. Use generate."
        )


def _check_packing(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    has_mask: bool,
    cu_q: torch.Tensor | None,
    cu_k: torch.Tensor | None,
) -> None:
    """For a layer that gets no `Visibility`."""
    if cu_q is None:
        _check_unpacked(module, q.shape[1])
    elif has_mask and k.shape[1] > q.shape[1]:
        _check_keys_are_packed(module, cu_q, cu_k)


def _check_keys_are_packed(module: torch.nn.Module, cu_q: torch.Tensor, cu_k: torch.Tensor | None) -> None:
    """For a layer with more keys than queries. Keys that it adds, as by compression, have no offsets."""
    if cu_k is None or cu_k is cu_q or (can_read(cu_k) and cu_k[-1] == cu_q[-1]):
        raise NotImplementedError(
            f"{type(module).__name__} attends to more keys than cu_seq_lens_k counts, so "
            f'"{NAME}" cannot tell which sequence they are of. Pad the batch instead of packing it.'
        )


def _check_unpacked(module: torch.nn.Module, queries: int) -> None:
    """For a layer that gets neither a `Visibility` nor offsets, and so would let packed documents mix."""
    packing = running.packing
    if packing is None or packing.heeded or not packing.is_about(getattr(module, "config", packing.config)):
        return
    if packing.position_ids is not None and packing.position_ids.shape[-1:] == (queries,):
        packing.refuse_restarts(
            f"position_ids restart, but the model of {type(module).__name__} makes its masks without "
            f'transformers\' mask functions, so "{NAME}" cannot keep packed documents apart.'
        )
        if can_read(packing.position_ids):  # Later layers need not wait.
            packing.heeded = True
