"""Emits the nodes that call back into Python, and describes each call for the run's callbacks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._capture.functions import Outcome, qualified_name
from .._capture.markers import FunctionSite
from .._capture.tape import leaves_of, map_leaves, signature_of
from .._capture.template import Filling
from .._device_types import Autocast, autocast_type
from .._element_types import ONNX_TYPES, carrier_of
from .._errors import CaptureError
from .graph import Graph, Value
from .memory import unusual_order


@dataclasses.dataclass(frozen=True)
class Operand:
    """How one of a host node's inputs reaches Python."""

    dtype: torch.dtype | None  # None for a number.
    requires_grad: bool = False
    is_changed: bool = False  # The callee gets a copy, whose new contents the node returns.
    input_index: int | None = None  # Set for a graph input, which is then passed as it is.
    was_read: bool = False  # Whether an earlier node has read it.
    order: list[int] | None = None  # The order of its axes in eager's memory, if unusual.
    is_repeat: bool = False  # It is the same object as an earlier operand.
    # Whether eager has it on the CPU. The graph may still hold it on the GPU.
    is_on_cpu: bool = False
    is_of_input: bool = False  # Its memory is that of an input of the graph.

    @property
    def is_gated(self) -> bool:
        return self.requires_grad and not self.is_repeat


@dataclasses.dataclass(frozen=True)
class HostCall:
    name: str
    function: Callable[..., Any]
    # Builds the call's arguments from the operands.
    arguments: Callable[[Filling], tuple[tuple[Any, ...], dict[str, Any]]]
    operands: list[Operand]
    # How many operands are direct arguments, not nested in one. They come first.
    gradient_count: int
    has_grad_mode: bool
    follows_randomness: bool
    # For a Function: its index among forward's Functions, and the results that the trace assumed.
    ordinal: int | None = None
    outcome: Outcome | None = None
    autocast: Autocast = dataclasses.field(default_factory=autocast_type)

    @property
    def may_communicate(self) -> bool:
        """Whether it is a user's code: a Function, or an operator that is not torch's own."""
        return getattr(self.function, "namespace", None) != "aten"


class HostCalls:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls: list[HostCall] = []
        self._is_random = False

    @property
    def is_random(self) -> bool:
        return self._is_random or self.graph.streams > 0

    def function(
        self,
        site: FunctionSite,
        leaves: Sequence[Value],
        examples: list[torch.Tensor],
        grad_mode: bool,
    ) -> list[Value]:
        """`leaves` are in the order of the site's template."""
        outcome = site.outcome
        tensors = [*examples, *(leaf.example for leaf in leaves if leaf.reference)]
        for dtype in {tensor.dtype for tensor in tensors} - set(ONNX_TYPES):
            raise CaptureError(f"a Function takes or gives a tensor of type {dtype}", site.place)
        specs = outcome.tensors()
        dirty = [*outcome.changed, *(s.is_argument for s in specs if s.is_argument is not None)]
        direct = [slot for slot in site.slots if slot is not None]
        order = direct + [slot for slot in range(len(leaves)) if slot not in direct]
        changed = {site.slots[position] for position in dirty}
        operands = []
        for index, slot in enumerate(order):
            operand = _operand(leaves[slot], grad_mode, is_changed=slot in changed)
            if index >= len(direct) and operand.requires_grad and operand.input_index is None:
                raise CaptureError(
                    "a Function is passed a tensor that needs a gradient inside another object",
                    site.place,
                )
            operands.append(dataclasses.replace(operand, is_repeat=order.index(slot) < index))
        sources = [order.index(slot) for slot in range(len(leaves))]
        template = site.arguments

        def arguments(filling: Filling) -> Any:
            return template(Filling([filling.leaves[i] for i in sources], filling.objects))

        function: Any = outcome.function
        call = HostCall(
            qualified_name(function),
            function.apply,
            arguments,
            operands,
            len(direct),
            grad_mode,
            self.is_random,
            site.ordinal,
            outcome,
        )
        convention = "".join("c" if slot is None else "d" for slot in site.slots)
        flags = [spec.is_differentiable for spec in specs] + [False] * len(outcome.changed)
        return self._emit(
            "PythonOp", call, [leaves[s] for s in order], convention, site.literals, examples, flags
        )

    def aten(
        self,
        op: Any,
        arguments: list[Any],
        changed: list[Value],
        examples: list[torch.Tensor],
        differentiable: list[bool],
        grad_mode: bool,
    ) -> list[Value]:
        """`examples` are the operator's tensor results, and then its `changed` arguments."""
        leaves = flat_values(arguments)
        order = sorted(range(len(leaves)), key=lambda i: leaves[i].reference is None)
        inputs = [leaves[i] for i in order]
        operands = [_operand(v, grad_mode, is_changed=any(v is c for c in changed)) for v in inputs]
        tensor_count = sum(operand.dtype is not None for operand in operands)
        sources = [order.index(i) for i in range(len(leaves))]
        outline = map_values(arguments, lambda _: _HOLE)

        def rebuild(filling: Filling) -> Any:
            given = (filling.leaves[i] for i in sources)
            filled = map_leaves(outline, lambda leaf: next(given) if leaf is _HOLE else leaf)
            return signature_of(op).split(filled)

        call = HostCall(str(op), op, rebuild, operands, tensor_count, grad_mode, self.is_random)
        self._is_random |= signature_of(op).is_random
        flags = [
            flag and carrier_of(example.dtype).is_floating_point
            for example, flag in zip(examples, differentiable, strict=True)
        ]
        return self._emit("ATen", call, inputs, "d" * tensor_count, [], examples, flags)

    def _emit(
        self,
        op: str,
        call: HostCall,
        inputs: list[Value],
        convention: str,
        literals: list[str],
        examples: list[torch.Tensor],
        differentiable: list[bool],
    ) -> list[Value]:
        needs = iter(operand.requires_grad for operand in call.operands)
        input_flags = [int(letter == "d" and next(needs)) for letter in convention]
        output_flags = [int(flag and any(input_flags)) for flag in differentiable]
        _context, *outputs = self.graph.ops(
            f"ortt::{op}",
            inputs,
            [torch.int64, *(carrier_of(example.dtype) for example in examples)],
            func_name=call.name,
            call_id=len(self.calls),
            input_convention=convention,
            input_requires_grads=input_flags,
            input_constants=literals,
            output_tensor_types=[ONNX_TYPES[carrier_of(example.dtype)] for example in examples],
            output_tensor_requires_grads=output_flags,
        )
        self.calls.append(call)
        return [
            dataclasses.replace(v, requires_grad=bool(f))
            for v, f in zip(outputs, output_flags, strict=True)
        ]


def _operand(value: Value, grad_mode: bool, *, is_changed: bool) -> Operand:
    reference, example = value.reference, value.example
    if reference is None:
        return Operand(None)
    is_original = not (reference.view or reference.storage.is_changed or is_changed)
    index = reference.storage.input_index if is_original else None
    order = unusual_order(example) if example.dtype in ONNX_TYPES else None
    was_read = value.name in value.graph.read
    return Operand(
        example.dtype,
        grad_mode and value.requires_grad,
        is_changed,
        index,
        was_read,
        order,
        is_on_cpu=example.is_cpu,
        is_of_input=reference.storage.input_index is not None,
    )


_HOLE = object()


def flat_values(structure: Any) -> list[Value]:
    return [leaf for leaf in leaves_of(structure) if isinstance(leaf, Value)]


def map_values(structure: Any, change: Callable[[Value], Any]) -> Any:
    return map_leaves(structure, lambda leaf: change(leaf) if isinstance(leaf, Value) else leaf)
