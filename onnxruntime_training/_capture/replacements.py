"""Replacements for torch functions that trace slowly, specialise on a size or read data."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from .._element_types import HALVES
from . import packed
from .markers import MARKERS
from .tape import SYMBOLS


def _batch_norm(x: torch.Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    if None in map(private.size_hint, x.shape):  # torch's own checks would branch on that size.
        names = ("weight", "bias", "training", "momentum", "eps")
        weight, bias, *rest = (options[name] for name in names)
        return MARKERS.batch_norm(x, weight, bias, running_mean, running_var, *rest)
    # The real kernels return row-major or channels-last, but a fake result has the input's order.
    batch, *rest = (private.size_hint(stride) or 0 for stride in x.stride())
    last = [batch, *rest[1:], *rest[:1]]
    if x.dim() > 3 and last == sorted(last, reverse=True):
        return None
    return F.batch_norm(x.contiguous(), running_mean, running_var, **options)


def _row_major(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes the fake result row-major like the real kernel's, instead of in the input's order."""
    return lambda *args, **kwargs: function(*args, **kwargs).contiguous()


def _recurrent(cell: str, x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...] | None:
    """Traces a GRU or an LSTM as one marker. Returns None for an LSTM with projections."""
    is_packed = not isinstance(args[2], bool)
    state, weights, *options = args[is_packed:]
    initial = [state] if cell == "gru" else list(state)
    if initial[0].shape[-1] != initial[-1].shape[-1]:
        return None
    options += [False] * is_packed  # batch_first, which the packed overload lacks.

    def layer(padded: torch.Tensor, lengths: torch.Tensor | None) -> Any:
        return MARKERS.recurrent(cell, padded, lengths, initial, list(weights), *options)

    return packed.through_padding(layer, x, args[0]) if is_packed else tuple(layer(x, None))


def _ctc_loss(
    scores: torch.Tensor,
    targets: torch.Tensor,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor | None:
    if scores.dtype in HALVES and torch.is_autocast_enabled(scores.device.type):
        scores = scores.float()
    frames, lengths = (_as_tensor(x).to(scores.device).flatten() for x in (frames, lengths))
    are_whole = not any(x.is_floating_point() for x in (targets, frames, lengths))
    is_usual = scores.dim() in (2, 3) and targets.dim() in (1, 2) and scores.dtype not in HALVES
    if not (are_whole and is_usual and reduction in ("none", "sum", "mean")):
        return None
    batch = scores if scores.dim() == 3 else scores.unsqueeze(1)
    losses: torch.Tensor = MARKERS.ctc_loss(batch, targets, frames, lengths, blank, zero_infinity)
    if reduction == "none":
        return losses if scores.dim() == 3 else losses.squeeze(0)
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()


def _grouped_product(x: torch.Tensor, weights: torch.Tensor, offs: Any = None, **rest: Any) -> Any:
    """Traces grouped_mm as a marker. torch traces only bfloat16, but the CPU runs other types."""
    is_plain = offs is not None and all(option is None for option in rest.values())
    is_ragged = (x.dim(), weights.dim()) == (2, 3) and x.dtype == weights.dtype
    return MARKERS.grouped_mm(x, weights, offs) if is_plain and is_ragged and x.is_cpu else None


def _affine_grid(theta: torch.Tensor, size: Any, align_corners: bool | None = None) -> Any:
    """Avoids torch's check of min(size), which would add guards on the order of the sizes."""
    is_valid = theta.is_floating_point() and all(extent > 0 for extent in size)
    return torch.affine_grid_generator(theta, size, bool(align_corners)) if is_valid else None


def _assume_equal_shapes(x: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    """Assumes equal sizes where both depend on data, since these losses first compare shapes."""
    for ours, theirs in zip(x.shape, target.shape, strict=False):
        if private.size_hint(ours) is None and private.size_hint(theirs) is None:
            private.assume(ours == theirs)


def _tensor_of_traced_numbers(data: Any, *args: Any, **kwargs: Any) -> Any:
    """Builds a tensor from symbolic numbers. torch.tensor would specialise on their values."""
    leaves = private.flatten(data)[0]
    is_listed = not args and not torch.is_tensor(data)
    if is_listed and any(isinstance(x, SYMBOLS) or private.is_fake(x) for x in leaves):
        return private.fakes().tensor_of_symbols(data, **kwargs)
    return None


def _as_tensor(data: Any) -> Any:
    traced = _tensor_of_traced_numbers(data)
    return torch.as_tensor(data) if traced is None else traced


# Each takes the torch function's arguments and returns its results, or returns None to have the
# original traced.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.gru: functools.partial(_recurrent, "gru"),
    torch.lstm: functools.partial(_recurrent, "lstm"),
    private.pack_sequences: packed.pack,
    private.pad_sequences: packed.pad,
    private.grouped_product: _grouped_product,
    **dict.fromkeys((torch.tensor, torch.as_tensor), _tensor_of_traced_numbers),
    torch.Tensor.tolist: lambda x: x.tolist(),  # A fake tensor has a method of its own.
    F.affine_grid: _affine_grid,
    F.batch_norm: _batch_norm,
    F.ctc_loss: _ctc_loss,
    **{function: _row_major(function) for function in (F.logsigmoid, F.one_hot)},
    **dict.fromkeys(
        (F.binary_cross_entropy, F.binary_cross_entropy_with_logits), _assume_equal_shapes
    ),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), _assume_equal_shapes),
}
