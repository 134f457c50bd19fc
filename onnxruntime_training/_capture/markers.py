"""Marker operators, which represent calls that must not be traced into. They never execute."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch_private as private
from .._errors import CaptureError
from .functions import Habits, Outcome
from .template import Template

_LIBRARY = torch.library.Library("ortt", "DEF")
_LIBRARY.define("function(int site, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.define(
    "recurrent(str cell, Tensor x, Tensor? lengths, Tensor[] initial, Tensor[] weights,"
    " bool has_biases, int layers, float dropout, bool train, bool bidirectional,"
    " bool batch_first) -> Tensor[]"
)

_LIBRARY.define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance,"
    " bool training, float momentum, float eps) -> Tensor"
)
_LIBRARY.define(
    "ctc_loss(Tensor scores, Tensor targets, Tensor frames, Tensor lengths, int blank,"
    " bool zero_infinity) -> Tensor"
)
_LIBRARY.define("grouped_mm(Tensor x, Tensor weights, Tensor ends) -> Tensor")
_LIBRARY.define("branch(Tensor condition) -> Tensor")
_LIBRARY.define("merge(Tensor condition, Tensor[] branches, Tensor[] yes, Tensor[] no) -> Tensor[]")

MARKERS = torch.ops.ortt


@dataclasses.dataclass
class FunctionSite:
    """One application of a custom autograd Function in a trace."""

    ordinal: int
    outcome: Outcome
    habits: Habits
    arguments: Template  # Rebuilds (args, kwargs) from the marker's tensors and sizes.
    order: list[int]  # For each leaf of the template, its index among those tensors and sizes.
    # For each tensor argument, its index among the template's leaves. None for other arguments.
    slots: list[int | None]
    literals: list[str]  # The text of each argument that is not a tensor.
    place: str | None


class _Pending(threading.local):
    # Makes the results of the marker that is being traced.
    make_results: Callable[[], list[torch.Tensor]]


pending = _Pending()


def _function(*_: Any) -> list[torch.Tensor]:
    return pending.make_results()


# torch's own rule for GRU and LSTM unrolls the sequence, which is slow and fixes its length.
def _recurrent(
    _cell: str, x: torch.Tensor, _lengths: Any, initial: list[torch.Tensor], *options: Any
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
    """Traces both branches of torch.cond inline, so they are observed like the rest of forward."""
    if not isinstance(condition, torch.Tensor):
        condition = torch.scalar_tensor(condition, dtype=torch.bool)
    tokens, results = [], []
    for branch in (if_true, if_false):
        tokens.append(MARKERS.branch(condition))
        results.append(private.flatten(branch(*operands)))
    (yes, structure), (no, other) = results
    kinds = [
        [isinstance(x, torch.Tensor) and (x.dtype, x.dim()) for x in side] for side in (yes, no)
    ]
    if structure != other or kinds[0] != kinds[1] or not all(kinds[0]):
        raise CaptureError(
            "the branches of torch.cond must give tensors of the same types and ranks"
        )
    return structure.unflatten(MARKERS.merge(condition, tokens, yes, no))


torch.library.register_fake(
    "ortt::branch", lambda x: x.new_empty((), dtype=torch.int64), lib=_LIBRARY
)
torch.library.register_fake("ortt::merge", _merge, lib=_LIBRARY)
torch.library.register_fake("ortt::function", _function, lib=_LIBRARY)
torch.library.register_fake("ortt::recurrent", _recurrent, lib=_LIBRARY)

torch.library.register_fake("ortt::batch_norm", lambda x, *_: torch.empty_like(x), lib=_LIBRARY)
torch.library.register_fake("ortt::ctc_loss", lambda x, *_: x.new_empty(x.shape[1]), lib=_LIBRARY)
torch.library.register_fake(
    "ortt::grouped_mm", lambda x, w, _: x.new_empty(x.shape[0], w.shape[2]), lib=_LIBRARY
)
