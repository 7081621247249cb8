"""From a padded batch to packed tokens and back, as in `flash_attn.bert_padding`. All is differentiable."""

import torch

from torch_bridge._adapters.flash_attn.arguments import check_axes


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """Packs the tokens that either mask selects. Their number sets a shape, so this waits for the device.

    Args:
        hidden_states: `[batch, seq, ...]`.
        attention_mask: `[batch, seq]`, nonzero for a token.
        unused_mask: `[batch, seq]`, nonzero for a place that is packed but holds no token yet.

    Returns:
        The packed `[tokens, ...]`; their `indices` in the flattened batch; `cu_seqlens`; the longest packed
        length, as an int; and `seqused`, how many tokens `attention_mask` gives each sequence.
    """
    masks = {"attention_mask": attention_mask} | ({} if unused_mask is None else {"unused_mask": unused_mask})
    check_axes(("batch", "seq"), **masks)
    if not isinstance(hidden_states, torch.Tensor):
        raise TypeError(f"hidden_states must be a torch.Tensor, but got {type(hidden_states).__name__}.")
    for name, mask in masks.items():
        if mask.shape != hidden_states.shape[:2]:
            raise ValueError(
                f"{name} has shape {tuple(mask.shape)}, but must have the first two axes of hidden_states, "
                f"which is {tuple(hidden_states.shape)}."
            )
    used = attention_mask.bool()
    packed = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = packed.flatten().nonzero().flatten(), packed.sum(1, dtype=torch.int32)
    with_zero = torch.nn.functional.pad(lengths, (1, 0))
    tokens = hidden_states.flatten(0, 1).index_select(0, indices)
    seqused = lengths if unused_mask is None else used.sum(1, dtype=torch.int32)
    return tokens, indices, with_zero.cumsum(0, dtype=torch.int32), int(with_zero.max()), seqused


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Puts packed `[tokens, ...]` back at the `indices` of `unpad_input`, in `[batch, seqlen, ...]` zeros."""
    check_axes(("tokens",), indices=indices)
    if not isinstance(hidden_states, torch.Tensor):
        raise TypeError(f"hidden_states must be a torch.Tensor, but got {type(hidden_states).__name__}.")
    if hidden_states.shape[:1] != indices.shape:
        raise ValueError(
            f"indices places {indices.shape[0]} tokens, but hidden_states is {tuple(hidden_states.shape)}."
        )
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """The first four results of `unpad_input`, for rows that each begin with several sequences.

    Args:
        attention_mask_in_length: `[batch, seq]`. The lengths of a row's sequences, followed by zeros.
    """
    lengths = attention_mask_in_length
    check_axes(("batch", "seq"), attention_mask_in_length=lengths)
    used = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    tokens, indices, *_ = unpad_input(hidden_states, used)
    with_zero = torch.nn.functional.pad(lengths[lengths != 0], (1, 0))
    return tokens, indices, with_zero.cumsum(0, dtype=torch.int32), int(with_zero.max())


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)
