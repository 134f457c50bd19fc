"""Packs and pads sequences with ordinary operators. torch's versions read the lengths' values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _torch_private as private

# The number of sequences behind each batch_sizes tensor, which would otherwise depend on data.
_COUNTS = WeakTensorKeyDictionary()


def sequence_count(batch_sizes: torch.Tensor) -> Any:
    if batch_sizes not in _COUNTS:
        _COUNTS[batch_sizes] = batch_sizes[0].item()
    return _COUNTS[batch_sizes]


def pack(x: torch.Tensor, lengths: torch.Tensor, is_batch_first: bool) -> Any:
    if x.dim() < 2 or lengths.dim() != 1 or not lengths.is_cpu:
        return None  # Let torch raise its own error.
    x = x.transpose(0, 1) if is_batch_first else x
    steps, count = x.shape[:2]
    private.assume(lengths.shape[0] == count)
    limits = torch.where(torch.arange(count, device="cpu") == 0, steps, lengths.roll(1))
    message = "the lengths must be positive, fit the input, and not increase"
    private.ASSERT_LATER(((lengths > 0) & (lengths <= limits)).all(), message)
    is_live = torch.arange(steps, device="cpu").unsqueeze(1) < lengths
    batch_sizes = is_live.sum(1)[: lengths[0].item()]
    _COUNTS[batch_sizes] = count
    return x[is_live], batch_sizes


def pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, is_batch_first: bool, fill: float, steps: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = torch.nn.functional.pad(batch_sizes, (0, steps - batch_sizes.shape[0]))
    places = torch.arange(sequence_count(batch_sizes), device="cpu")
    is_live = places < sizes.unsqueeze(1)
    rows = data[((sizes.cumsum(0) - sizes).unsqueeze(1) + places) * is_live]
    padded = rows.where(
        is_live[(..., *[None] * (data.dim() - 1))].to(data.device), data.new_full((), fill)
    )
    return padded.transpose(0, 1) if is_batch_first else padded, is_live.sum(0)


def through_padding(
    layer: Callable[..., list[torch.Tensor]], data: torch.Tensor, batch_sizes: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Runs `layer` on packed data by padding it first, and packs the first result again.

    `layer` takes padded sequences and their lengths. It returns padded sequences and final states.
    """
    padded, lengths = pad(data, batch_sizes, False, 0.0, batch_sizes.shape[0])
    result, *rest = layer(padded, lengths)
    packed = result[torch.arange(padded.shape[0], device="cpu").unsqueeze(1) < lengths]
    private.assume(packed.shape[0] == data.shape[0])
    return packed, *rest
