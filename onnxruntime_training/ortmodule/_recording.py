"""Eager calls that record their Functions, and that skip those which an abandoned run applied."""

import functools
import sys
import traceback
from typing import Any

import torch
from torch import nn

from .. import _torch_private as private
from .._capture.arguments import Arguments
from .._capture.eager import record_functions
from .._capture.functions import Recording, TensorResult, qualified_name
from .._capture.snapshot import Snapshot
from ._host import Finished, Journal


class _Replayed(torch.autograd.Function):
    """The backward of a Function that was applied during an abandoned run."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        context, is_tensor_result, is_tensor_argument = ctx.replayed
        given = [g for g, is_tensor in zip(gradients, is_tensor_result, strict=True) if is_tensor]
        results = iter(context.backward(given))
        return tuple(next(results) if is_tensor else None for is_tensor in is_tensor_argument)


def _replay(done: Finished, function: type, ctx: Any, arguments: tuple[Any, ...]) -> Any:
    outcome = done.outcome
    if outcome is None or outcome.function is not function:
        raise RuntimeError(f"{qualified_name(function)} was applied out of its traced order")
    results = outcome.assemble(arguments, [tensor.detach() for tensor in done.outputs])
    pairs = [
        (r, s) for r, s in zip(results, outcome.results, strict=True) if isinstance(s, TensorResult)
    ]
    ctx.mark_dirty(*(result for result, spec in pairs if spec.is_argument is not None))
    ctx.mark_non_differentiable(*(result for result, spec in pairs if not spec.is_differentiable))
    ctx.set_materialize_grads(False)
    ctx.replayed = (
        done.context,
        *([isinstance(v, torch.Tensor) for v in group] for group in (results, arguments)),
    )
    private.replace_backward(ctx, _Replayed)
    return tuple(results) if outcome.is_tuple else results[0]


def run_eagerly(
    state: Snapshot,
    module: nn.Module,
    arguments: Arguments,
    recording: Recording,
    journal: Journal,
) -> Any:
    """Calls the module. Functions in the journal return their earlier results without running."""
    replayed = journal.functions()
    if not journal.can_finish_eagerly():
        raise RuntimeError(
            f"{replayed[-1].call.name} gave a result of a new kind, after which the model cannot "
            "be captured. This call cannot finish eagerly, because the Function has already seen "
            "the runtime's random numbers. Later calls will work."
        )
    stand_ins = [functools.partial(_replay, done) for done in replayed]
    return record_functions(state, module, arguments, recording, stand_ins)


class CheckpointHold:
    """After a recording inside a checkpoint, keeps calls eager until that step's backward is over.

    A checkpoint repeats a call during backward, and needs the same saved tensors and random draws.
    """

    def __init__(self) -> None:
        self.is_active = False
        self._has_seen_backward = False

    def begin(self) -> None:
        self.is_active = _is_in_checkpoint()
        self._has_seen_backward = private.is_in_backward()

    def holds(self) -> bool:
        if private.is_in_backward():
            self._has_seen_backward = True
        elif self._has_seen_backward:
            self.is_active = False
        return self.is_active and _is_in_checkpoint()


def may_be_repeated() -> bool:
    """Whether a checkpoint will repeat this call, or is repeating it. Both runs must match."""
    return private.is_in_backward() or _is_in_checkpoint()


def _is_in_checkpoint() -> bool:
    names = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith(("torch.", "deepspeed.")) and "checkpoint" in name for name in names)
