"""Runs a compiled forward, and joins its backward to torch's autograd."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx
import torch

from .. import _C
from .. import _torch_private as private
from .._dlpack import materialized
from .._element_types import TORCH_TYPES, carried
from .._environment import ENVIRONMENT
from .._lowering import Lowered
from .._lowering.graph import sources_of
from .._lowering.results import Recipe, in_order
from ._devices import DeviceContext
from ._higher_order import Derivative
from ._host import Host, Journal
from ._profile import Meter

# A tensor of a forward run: its kind, and its index among that kind. The program assigns these.
_Slot = tuple[int, int]
# The contents of a run's slots, as one list for each kind.
_Tables = tuple[list[Any], ...]


def _pick(tables: _Tables, slots: list[_Slot]) -> list[Any]:
    return [tables[kind][index] for kind, index in slots]


def _outputs(indices: Iterable[int]) -> list[_Slot]:
    return [(_C.OUTPUT_SLOT, index) for index in indices]


class _Stage(NamedTuple):
    """One part of backward: it turns the gradients of `results` into those of `sources`."""

    program: _C.Program
    number: int
    results: list[_Slot]
    sources: list[_Slot]
    saved: list[_Slot]
    contexts: list[_Slot]
    held: list[_Slot]  # Saved only so that an in-place change to them is caught, as it is in eager.
    views: list[tuple[int, Recipe]]  # The outputs among `results` that are replaced by views.
    derivative: Callable[[], Derivative]  # For create_graph=True.
    device_context: DeviceContext
    sources_on_cpu: list[int]  # Positions in `sources` whose gradients must leave the GPU.


class _Backward(torch.autograd.Function):
    """The autograd node of one stage. Forward has run already, so this only returns its results."""

    @staticmethod
    def forward(
        ctx: Any,
        run: tuple[_Stage, _Tables, _C.Hidden, Meter, "_Inputs"],
        *_sources: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        stage, tables, hidden, meter, ctx.inputs = run
        ctx.set_materialize_grads(False)
        # They are saved as torch tensors so that version checks, hooks and checkpoints all apply.
        ctx.save_for_backward(*_pick(tables, stage.saved + stage.held))
        ctx.run = (stage, _pick(tables, stage.contexts), hidden, meter)
        return tuple(_pick(tables, stage.results))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if any(map(private.is_batched, given)):
            raise RuntimeError("ORTModule's backward cannot be vectorised (is_grads_batched=True)")
        if any(map(private.has_tangent, given)):
            raise RuntimeError("ORTModule's backward cannot be differentiated in forward mode")
        stage = ctx.run[0]
        if torch.is_grad_enabled():
            results = [*_differentiably(stage, ctx.saved_tensors, ctx.inputs, gradients)]
        else:
            results = _run_stage(ctx, gradients)
        for position in stage.sources_on_cpu:
            if (result := results[position]) is not None:
                results[position] = result.cpu()
        return None, *results


def _run_stage(ctx: Any, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    stage, contexts, hidden, meter = ctx.run
    if not private.keeps_graph():
        ctx.inputs = None
        ctx.run = (stage, contexts, None, meter)  # `hidden` may hold a device's memory.
    saved = list(ctx.saved_tensors[: len(stage.saved)])
    private.clear_saved_tensors(ctx)  # So that each is freed at its last use.
    seeds = [None if g is None else materialized(g) for g in gradients]
    threads = torch.get_num_threads()
    results: list[torch.Tensor | None] = stage.device_context.run(
        meter.run, stage.program.backward, stage.number, seeds, saved, contexts, hidden, threads
    )
    return results


_attach_node = private.bare_apply(_Backward)

# What create_graph=True needs of each input of the graph: the tensor and its version. The entry is
# None for an input that is among the saved tensors, or that is not needed as it was.
_Inputs = list[tuple[torch.Tensor, int] | None]


def _differentiably(
    stage: _Stage, saved: Sequence[torch.Tensor], inputs: _Inputs, gradients: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    derivative = stage.derivative()
    by_slot = dict(zip(stage.saved, saved, strict=False))
    tensors = [
        entry[0] if entry else by_slot.get((_C.INPUT_SLOT, index))
        for index, entry in enumerate(inputs)
    ]
    for name, entry in zip(derivative.names, inputs, strict=False):
        if entry and name in derivative.read and private.version(entry[0]) != entry[1]:
            raise RuntimeError(
                f"'{name}' has been modified by an inplace operation since forward, and "
                "create_graph=True needs it as it was"
            )
    return derivative([*tensors, *gradients])


def _derivative(
    program: _C.Program,
    stage: int,
    trainable: list[str],
    has_hosts: bool,
    device_context: DeviceContext,
) -> Derivative:
    if has_hosts:
        raise RuntimeError(
            "ORTModule cannot differentiate the backward pass (create_graph=True) of a model with "
            "custom autograd Functions or ATen nodes. Call ORTModule.module for this step."
        )
    model = onnx.load_from_string(program.joined_stage(stage, ENVIRONMENT))
    return Derivative(model, trainable, len(program.stages()[stage][0]), device_context)


def program_of(lowered: Lowered, device_context: DeviceContext, budget: int = 0) -> _C.Program:
    permuted = [(_C.INPUT_SLOT, index) for index in lowered.permuted_inputs]
    return _C.Program(
        lowered.model.SerializeToString(),
        lowered.trainable,
        device_context.environment(),
        budget,
        permuted + _outputs(lowered.results.orders),
    )


class Executable:
    """A lowered trace, compiled. It keeps nothing from one call to the next."""

    def __init__(
        self, lowered: Lowered, device_context: DeviceContext, program: _C.Program | None = None
    ) -> None:
        self.program = program or program_of(lowered, device_context)
        self.device_context = device_context
        self._data_errors = (*lowered.requirements, "integer division by zero")
        self._takes_seed = lowered.takes_seed
        self._has_complex_inputs = lowered.has_complex_inputs
        self.is_random = lowered.is_random
        self.host_calls = lowered.host_calls
        self._results = lowered.results
        # The program gives all its results on its device, and these belong on the CPU.
        self._outputs_on_cpu = self._results.on_cpu if device_context.is_cuda else set()
        self._stages = self._describe_stages(lowered)
        saved = [
            {index for kind, index in stage.saved if kind == _C.INPUT_SLOT}
            for stage in self._stages
        ]
        self.changed_inputs = [write.input for write in self._results.write_backs]
        self._saved_and_changed = [i for i in self.changed_inputs if any(i in s for s in saved)]
        # Under create_graph=True, backward computes forward again. It then needs the old values of
        # the changed inputs that reach a result.
        graph = lowered.model.graph
        unseen = {
            w.output
            for w in self._results.write_backs
            if not w.is_seen_by_autograd
            or not TORCH_TYPES[graph.input[w.input].type.tensor_type.elem_type].is_floating_point
        }
        read = sources_of(graph, [v.name for i, v in enumerate(graph.output) if i not in unseen])
        self._read_and_changed = [i for i in self.changed_inputs if graph.input[i].name in read]
        # An input that every stage saves needs no other reference, so a checkpoint can free it.
        self._is_kept_aside = [
            index not in self.changed_inputs and not all(index in s for s in saved)
            for index in range(len(lowered.inputs) + lowered.takes_seed)
        ]

    def _describe_stages(self, lowered: Lowered) -> list[_Stage]:
        program, device_context = self.program, self.device_context
        on_cpu = set(_outputs(self._outputs_on_cpu))
        if device_context.is_cuda:
            on_cpu |= {(_C.INPUT_SLOT, index) for index in lowered.inputs_on_cpu}
        stages = []
        for number, (results, sources, saved, contexts) in enumerate(program.stages()):
            derivative = functools.partial(
                _derivative,
                program,
                number,
                lowered.trainable,
                bool(self.host_calls),
                device_context,
            )
            stage = _Stage(
                program,
                number,
                results,
                sources,
                saved,
                contexts,
                held=[slot for slot in _outputs(self._results.held) if slot in results + sources],
                views=[v for v in self._results.views.items() if (_C.OUTPUT_SLOT, v[0]) in results],
                derivative=functools.cache(derivative),
                device_context=device_context,
                sources_on_cpu=[at for at, slot in enumerate(sources) if slot in on_cpu],
            )
            stages.append(stage)
        return stages

    def host_counts(self, *, of_functions: bool) -> dict[str, int]:
        return dict(
            collections.Counter(
                c.name for c in self.host_calls if (c.outcome is not None) == of_functions
            )
        )

    def is_unsafe_in_eager(self, error: Exception) -> bool:
        """Whether the error comes from bad data on a GPU, where eager would not raise one.

        Eager would either trip a device-side assertion, which leaves the GPU unusable, or give an
        arbitrary result.
        """
        is_bad_data = isinstance(error, IndexError) or str(error).endswith(self._data_errors)
        return self.device_context.is_cuda and is_bad_data

    def run(
        self,
        inputs: list[torch.Tensor],
        objects: list[object],
        journal: Journal,
        meter: Meter,
    ) -> list[Any]:
        """Runs forward, applies its changes to the inputs, and returns its result's leaves."""
        if self._has_complex_inputs:
            inputs = list(map(carried, inputs))
        given = [*inputs]
        if self._takes_seed:
            if journal.seed is None:
                journal.seed = self.device_context.draw_seed()
            given.append(journal.seed)
        host = Host(self.host_calls, inputs, objects, journal) if self.host_calls else None
        outputs, for_backward = self.device_context.run(
            meter.run, self.program.forward, given, host, torch.get_num_threads()
        )
        journal.is_spent = True
        for output in self._outputs_on_cpu:
            outputs[output] = outputs[output].cpu()
        for output, order in self._results.orders.items():
            outputs[output] = in_order(outputs[output], order)
        for output, make in self._results.aliases.items():
            outputs[output] = make(inputs, outputs).detach()
        if self._stages:
            self._attach(given, outputs, for_backward, meter)
        if self.changed_inputs:
            self._write_back(inputs, outputs)
        return [recipe(inputs, outputs) for recipe in self._results.recipes]

    def _attach(
        self,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        for_backward: "_C._ForBackward",
        meter: Meter,
    ) -> None:
        """Adds an autograd node for each stage, and replaces the `outputs` that are views."""
        layouts, saved, contexts, hidden = for_backward
        links = [self._link(*layout) for layout in layouts]
        tables: _Tables = (inputs, outputs, links, saved, contexts)
        # Backward must read a changed input as forward read it, so it saves a copy. The gradient
        # still goes to the input itself.
        kept = tuple(map(list, tables)) if self._saved_and_changed else tables
        for index in self._saved_and_changed:
            kept[_C.INPUT_SLOT][index] = inputs[index].detach().clone()
        aside: _Inputs = [
            (tensor, private.version(tensor)) if is_kept else None
            for tensor, is_kept in zip(inputs, self._is_kept_aside, strict=True)
        ]
        for index in self._read_and_changed:
            aside[index] = (inputs[index].clone(), 0)
        for stage in self._stages:
            _attach_node((stage, kept, hidden, meter, aside), *_pick(tables, stage.sources))
            for output, make in stage.views:
                outputs[output] = make(inputs, outputs)

    def _link(self, element_type: int, shape: list[int]) -> torch.Tensor:
        """A placeholder that takes no memory. Autograd passes a gradient between stages by it."""
        dtype = TORCH_TYPES[element_type]
        return torch.empty_strided(
            shape, [0] * len(shape), dtype=dtype, device=self.device_context.device
        )

    def _write_back(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        unseen = collections.defaultdict(list)  # One kernel copies all the tensors of a type.
        for write in self._results.write_backs:
            if write.is_seen_by_autograd and (
                inputs[write.input].requires_grad or outputs[write.output].requires_grad
            ):
                inputs[write.input].copy_(outputs[write.output])
            else:
                unseen[inputs[write.input].dtype].append(write)
        for writes in unseen.values():
            with torch.no_grad():
                private.copy_all(
                    [inputs[w.input] for w in writes], [outputs[w.output] for w in writes]
                )
