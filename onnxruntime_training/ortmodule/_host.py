"""Makes a run's calls back into Python, each on a small autograd graph of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from .. import _torch_private as private
from .._capture.functions import Outcome, Witness
from .._capture.template import Filling
from .._lowering.host import HostCall

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Gate(torch.autograd.Function):
    """Makes tensors need gradients without making them leaves, and catches those gradients."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: torch.Tensor, tensors: list[torch.Tensor], caught: list[Any]
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.caught = caught
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.caught[:] = gradients
        return None, None, None


class Context:
    """What one call leaves for backward. It holds the small graph, but none of the results."""

    def __init__(
        self, call: HostCall, gated: list[int], caught: list[Any], outputs: list[torch.Tensor]
    ) -> None:
        self._count = call.gradient_count
        self._gated = gated
        self._caught = caught
        self._edges = [get_gradient_edge(t) if gated and t.requires_grad else None for t in outputs]

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """From a gradient for each output, to one for each tensor argument."""
        pairs = [
            (e, g)
            for e, g in zip(self._edges, gradients, strict=False)
            if e is not None and g is not None
        ]
        results: list[torch.Tensor | None] = [None] * self._count
        if pairs:
            edges, seeds = zip(*pairs, strict=True)
            # Not autograd.grad, which a reentrant checkpoint refuses.
            torch.autograd.backward(edges, seeds, retain_graph=private.keeps_graph())
            for index, gradient in zip(self._gated, self._caught, strict=False):
                results[index] = gradient
            self._caught.clear()
        return results

    def __call__(self, capsules: list[Any]) -> list[Any]:
        gradients = self.backward([c and private.from_capsule(c) for c in capsules])
        return [None if gradient is None else _capsule(gradient) for gradient in gradients]


def _capsule(tensor: torch.Tensor) -> Any:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return private.to_capsule(dense.detach().resolve_neg())


@dataclasses.dataclass
class Finished:
    """A call that has been made, and so must not be made again."""

    call: HostCall
    result: Any
    outputs: list[torch.Tensor]  # The tensors in the result, then the arguments that it changed.
    context: Context
    outcome: Outcome | None


class SurpriseError(Exception):
    """A Function's results are not what the trace assumed. Its call is the last finished one."""


class Host:
    """The interpreter of one forward run."""

    def __init__(
        self,
        calls: list[HostCall],
        inputs: list[torch.Tensor],
        objects: list[object],
        finished: list[Finished],
    ) -> None:
        """`finished` has the calls of any abandoned run of the same step, and gains the rest."""
        self._calls = calls
        self._inputs = inputs
        self._objects = objects
        self._finished = finished

    def __call__(self, call_id: int, capsules: list[Any]) -> tuple[Context, list[Any]]:
        call = self._calls[call_id]
        if call_id == len(self._finished):
            self._finished.append(self._make(call, capsules))
        done = self._finished[call_id]
        if call.outcome and not (done.outcome and call.outcome.admits(done.outcome)):
            raise SurpriseError
        return done.context, list(map(_capsule, done.outputs))

    def _make(self, call: HostCall, capsules: list[Any]) -> Finished:
        operands, gated, caught = self._operands(call, capsules)
        args, kwargs = call.arguments(Filling(operands, self._objects))
        witness = Witness((*args, *kwargs.values())) if call.outcome else None
        with torch.set_grad_enabled(call.has_grad_mode):
            result = call.function(*args, **kwargs)
        parts = (
            result
            if isinstance(result, tuple | list) and not (witness and isinstance(result, list))
            else (result,)
        )
        outputs = [part for part in parts if isinstance(part, torch.Tensor)]
        outcome = None
        if witness and call.outcome:
            # Without an input that needs a gradient, a call does not show which results have one.
            flags = [isinstance(p, torch.Tensor) and p.requires_grad for p in parts]
            outcome = Outcome.observe(
                call.outcome.function,
                witness,
                result,
                flags if gated else call.outcome.flags(parts),
            )
            outputs += [witness.args[position] for position in outcome.changed]
        else:
            outputs += [
                t for t, operand in zip(operands, call.operands, strict=True) if operand.is_changed
            ]
        return Finished(call, result, outputs, Context(call, gated, caught, outputs), outcome)

    def _operands(
        self, call: HostCall, capsules: list[Any]
    ) -> tuple[list[Any], list[int], list[Any]]:
        operands: list[Any] = []
        gated = []
        for index, (operand, capsule) in enumerate(zip(call.operands, capsules, strict=True)):
            is_gated = (
                operand.requires_grad and index < call.gradient_count and operand.same_as is None
            )
            if operand.input_index is None:
                tensor = private.from_capsule(capsule)
                operands.append(
                    tensor.item()
                    if operand.is_number
                    else tensor.clone()
                    if operand.is_changed
                    else tensor
                )
            elif is_gated:
                # The alias shares the version counter, so a later change to the input is caught.
                original = self._inputs[operand.input_index]
                operands.append(original.detach())
                vars(operands[-1]).update(vars(original))
            else:
                operands.append(self._inputs[operand.input_index])
            if is_gated:
                gated.append(index)
        caught: list[Any] = []
        if gated:
            with torch.enable_grad():
                aliases = _Gate.apply(_ANCHOR, [operands[i] for i in gated], caught)
            for index, alias in zip(gated, aliases, strict=True):
                operands[index] = alias
        return operands, gated, caught
