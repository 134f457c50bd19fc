"""Operators that stand in a trace for what must not be traced through. They never run."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from .._errors import CaptureError
from .functions import Habits, Outcome
from .template import Template

_LIBRARY = torch.library.Library("ortt", "DEF")
_LIBRARY.define("function(int site, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.define(
    "recurrent(str cell, Tensor x, Tensor[] initial, Tensor[] weights, bool has_biases, int layers,"
    " float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)

_LIBRARY.define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance,"
    " bool training, float momentum, float eps) -> Tensor"
)
_LIBRARY.define("branch(Tensor condition) -> Tensor")
_LIBRARY.define("merge(Tensor condition, Tensor[] branches, Tensor[] yes, Tensor[] no) -> Tensor[]")


@dataclasses.dataclass
class FunctionSite:
    """One application of a custom autograd Function in a trace."""

    ordinal: int
    outcome: Outcome
    habits: Habits
    arguments: Template  # Of (args, kwargs), around the marker's tensors and then its sizes.
    order: list[int]  # For each leaf of the template, its index among those tensors and sizes.
    slots: list[int | None]  # For each argument that is a tensor, its index among them.
    literals: list[str]  # For each other argument.
    place: str | None


class _Pending(threading.local):
    # Makes the results of the marker that is being traced.
    make_results: Callable[[], list[torch.Tensor]]


pending = _Pending()


def _function(*_: Any) -> list[torch.Tensor]:
    return pending.make_results()


# torch's own rule for these unrolls the sequence, which is slow and fixes its length.
def _recurrent(
    _: str, x: torch.Tensor, initial: list[torch.Tensor], *options: Any
) -> list[torch.Tensor]:
    *_rest, bidirectional, batch_first = options
    width = initial[0].shape[-1] * (2 if bidirectional else 1)
    sequence = x.new_empty(x.shape[int(batch_first)], x.shape[int(not batch_first)], width)
    finals = [state.new_empty(state.shape) for state in initial]
    return [sequence.transpose(0, 1) if batch_first else sequence, *finals]


def _merge(_condition: Any, _branches: Any, yes: list[Any], no: list[Any]) -> list[torch.Tensor]:
    def size(a: Any, b: Any) -> Any:
        return a if str(a) == str(b) else torch.library.get_ctx().new_dynamic_size()

    return [a.new_empty(list(map(size, a.shape, b.shape))) for a, b in zip(yes, no, strict=True)]


def mark_cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Traces both branches in line, so that they are watched like the rest of forward."""
    if not isinstance(condition, torch.Tensor):
        condition = torch.scalar_tensor(condition, dtype=torch.bool)
    tokens, results = [], []
    for branch in (if_true, if_false):
        tokens.append(torch.ops.ortt.branch(condition))
        results.append(private.flatten(branch(*operands)))
    (yes, structure), (no, other) = results
    kinds = [
        [isinstance(x, torch.Tensor) and (x.dtype, x.dim()) for x in side] for side in (yes, no)
    ]
    if structure != other or kinds[0] != kinds[1] or not all(kinds[0]):
        raise CaptureError(
            "the branches of torch.cond must give tensors of the same types and ranks"
        )
    return structure.unflatten(torch.ops.ortt.merge(condition, tokens, yes, no))


torch.library.register_fake(
    "ortt::branch", lambda x: x.new_empty((), dtype=torch.int64), lib=_LIBRARY
)
torch.library.register_fake("ortt::merge", _merge, lib=_LIBRARY)
torch.library.register_fake("ortt::function", _function, lib=_LIBRARY)
torch.library.register_fake("ortt::recurrent", _recurrent, lib=_LIBRARY)

torch.library.register_fake("ortt::batch_norm", lambda x, *_: torch.empty_like(x), lib=_LIBRARY)


def _mark_batch_norm(x: torch.Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    """Only for a batch whose size depends on data, which torch's own checks branch on."""
    if None not in map(private.size_hint, x.shape):
        return None
    weight, bias, *rest = (options[k] for k in ("weight", "bias", "training", "momentum", "eps"))
    return torch.ops.ortt.batch_norm(x, weight, bias, running_mean, running_var, *rest)


def _mark_recurrent(cell: str, *args: Any) -> tuple[torch.Tensor, ...] | None:
    """Unless the input is packed, or the layer has projections."""
    x, initial, weights, has_biases = args[:4]
    if not isinstance(has_biases, bool):
        return None
    initial = [initial] if cell == "gru" else list(initial)
    if initial[0].shape[-1] != initial[-1].shape[-1]:
        return None
    return tuple(torch.ops.ortt.recurrent(cell, x, initial, list(weights), *args[3:]))


def _assume_equal_shapes(x: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    """These losses begin by comparing the shapes, which may both depend on data."""
    for ours, theirs in zip(x.shape, target.shape, strict=False):
        if private.size_hint(ours) is None and private.size_hint(theirs) is None:
            private.assume(ours == theirs)


# These take a torch function's arguments, and give its results, or None to let it be traced.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.gru: functools.partial(_mark_recurrent, "gru"),
    torch.lstm: functools.partial(_mark_recurrent, "lstm"),
    F.batch_norm: _mark_batch_norm,
    **dict.fromkeys(
        (F.binary_cross_entropy, F.binary_cross_entropy_with_logits), _assume_equal_shapes
    ),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), _assume_equal_shapes),
}
