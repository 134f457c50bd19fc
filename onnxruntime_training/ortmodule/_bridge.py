"""Runs a compiled forward, and joins its backward to torch's autograd."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import torch

from .. import _C
from .. import _torch_private as private
from .._dlpack import capsule_of, tensor_of
from .._element_types import TORCH_TYPES, carried
from .._environment import ENVIRONMENT
from .._lowering import Lowered
from .._lowering.graph import sources_of
from .._lowering.results import in_order
from ._devices import DeviceContext as Site
from ._higher_order import Derivative
from ._host import Host, Journal
from ._profile import Meter


class _Stage(NamedTuple):
    """Slots number the program's inputs, and then its outputs."""

    program: _C.Program
    number: int
    results: list[int]
    sources: list[int]
    saved: list[int]
    contexts: list[int]
    held: list[int]  # Saved only so that a change to them is caught, as it is in eager.
    derivative: Callable[[], Derivative]  # For create_graph=True.
    site: Site
    sources_on_cpu: list[int]  # By position, if the program gives its gradients on a GPU.


class _Backward(torch.autograd.Function):
    """The autograd node of one stage. Forward has run already, so this only adopts its results."""

    @staticmethod
    def forward(
        ctx: Any,
        run: tuple[_Stage, list[Any], _C.Sizes, Meter, "_Inputs"],
        *_sources: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        stage, slots, sizes, meter, ctx.inputs = run
        ctx.set_materialize_grads(False)
        # As torch tensors, so that version checks, saved-tensor hooks and checkpoints all apply.
        ctx.save_for_backward(*[slots[slot] for slot in stage.saved + stage.held])
        ctx.run = (stage, [slots[slot] for slot in stage.contexts], sizes, meter)
        return tuple([slots[slot] for slot in stage.results])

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
    stage, contexts, sizes, meter = ctx.run
    if not private.keeps_graph():
        ctx.inputs = None
        ctx.run = (stage, contexts, None, meter)  # `sizes` may hold a device's memory.
    saved = list(map(private.to_capsule, ctx.saved_tensors[: len(stage.saved)]))
    private.clear_saved_tensors(ctx)  # So that each is freed at its last use.
    seeds = [None if g is None else capsule_of(g) for g in gradients]
    threads = torch.get_num_threads()
    results = stage.site.run(
        meter.run, stage.program.backward, stage.number, seeds, saved, contexts, sizes, threads
    )
    return [result and tensor_of(result) for result in results]


_attach_node = private.bare_apply(_Backward)

# For each input of the graph: the tensor and its version, unless backward has it among its saved.
_Inputs = list[tuple[torch.Tensor, int] | None]


def _differentiably(
    stage: _Stage, saved: Sequence[torch.Tensor], inputs: _Inputs, gradients: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    derivative = stage.derivative()
    by_slot = dict(zip(stage.saved, saved, strict=False))
    tensors = [entry[0] if entry else by_slot.get(slot) for slot, entry in enumerate(inputs)]
    for name, entry in zip(derivative.names, inputs, strict=False):
        if entry and name in derivative.read and private.version(entry[0]) != entry[1]:
            raise RuntimeError(
                f"'{name}' has been modified by an inplace operation since forward, and "
                "create_graph=True needs it as it was"
            )
    return derivative([*tensors, *gradients])


def _derivative(
    program: _C.Program, stage: int, trainable: list[str], has_hosts: bool, site: Site
) -> Derivative:
    if has_hosts:
        raise RuntimeError(
            "ORTModule cannot differentiate the backward pass (create_graph=True) of a model with "
            "custom autograd Functions or ATen nodes. Call ORTModule.module for this step."
        )
    model = onnx.load_from_string(program.joined_stage(stage, ENVIRONMENT))
    return Derivative(model, trainable, len(program.stages()[stage][0]), site)


class Executable:
    """A lowered trace, compiled. It keeps nothing from one call to the next."""

    def __init__(self, lowered: Lowered, site: Site, program: _C.Program | None = None) -> None:
        self.program = program or _C.Program(
            lowered.model.SerializeToString(), lowered.trainable, site.environment()
        )
        self.site = site
        self._data_errors = (*lowered.requirements, "integer division by zero")
        self._takes_seed = lowered.takes_seed
        self._has_complex_inputs = lowered.has_complex_inputs
        self.is_random = lowered.is_random
        self.host_calls = lowered.host_calls
        self._results = lowered.results
        self._first_output = len(lowered.inputs) + lowered.takes_seed
        held = [self._first_output + output for output in self._results.held]
        # The program gives all its results on its device, and these belong on the CPU.
        outputs_on_cpu = {self._first_output + output for output in self._results.on_cpu}
        self._outputs_on_cpu = outputs_on_cpu if site.is_cuda else set()
        on_cpu = outputs_on_cpu | lowered.inputs_on_cpu if site.is_cuda else set()
        self._stages = [
            _Stage(
                self.program,
                number,
                results,
                sources,
                saved,
                contexts,
                [s for s in held if s in results + sources],
                functools.cache(
                    functools.partial(
                        _derivative,
                        self.program,
                        number,
                        lowered.trainable,
                        bool(self.host_calls),
                        site,
                    )
                ),
                site,
                [position for position, slot in enumerate(sources) if slot in on_cpu],
            )
            for number, (results, sources, saved, contexts) in enumerate(self.program.stages())
        ]
        views = [(self._first_output + i, make) for i, make in self._results.views.items()]
        self._views_by_stage = [[v for v in views if v[0] in s.results] for s in self._stages]
        first_link = self._first_output + len(lowered.model.graph.output)
        self._links = list(
            enumerate(map(TORCH_TYPES.__getitem__, self.program.link_types()), first_link)
        )
        self._outputs = slice(self._first_output, first_link)
        saved = {slot for stage in self._stages for slot in stage.saved}
        self._tensor_slots = sorted(
            slot
            for slot in saved | set(range(first_link + len(self._links)))
            if slot >= self._first_output
        )
        self.changed_inputs = [write.input for write in self._results.write_backs]
        self._saved_and_changed = [slot for slot in self.changed_inputs if slot in saved]
        # A backward that computes forward again needs the inputs that reach a result as they were.
        graph = lowered.model.graph
        unseen = {w.output for w in self._results.write_backs if not w.is_seen_by_autograd}
        read = sources_of(graph, [v.name for i, v in enumerate(graph.output) if i not in unseen])
        self._read_and_changed = [s for s in self.changed_inputs if graph.input[s].name in read]
        # Saved tensors are left to torch, so that a checkpoint can free them.
        self._is_kept_aside = [
            slot not in self.changed_inputs and not all(slot in s.saved for s in self._stages)
            for slot in range(self._first_output)
        ]

    def host_counts(self, *, of_functions: bool) -> dict[str, int]:
        return dict(
            collections.Counter(
                c.name for c in self.host_calls if (c.outcome is not None) == of_functions
            )
        )

    def is_unsafe_in_eager(self, error: Exception) -> bool:
        """Whether this is bad data on a card, for which eager has no error to raise.

        It meets an assertion, which leaves the card unusable, or gives an arbitrary result.
        """
        is_bad_data = isinstance(error, IndexError) or str(error).endswith(self._data_errors)
        return self.site.is_cuda and is_bad_data

    def run(
        self,
        inputs: list[torch.Tensor],
        objects: list[object],
        journal: Journal,
        meter: Meter,
    ) -> list[Any]:
        """Returns the leaves of forward's result, once the inputs that it changes are changed."""
        if self._has_complex_inputs:
            inputs = list(map(carried, inputs))
        slots: list[Any] = [*inputs]
        if self._takes_seed:
            if journal.seed is None:
                journal.seed = self.site.draw_seed()
            slots.append(journal.seed)
        host = Host(self.host_calls, inputs, objects, journal) if self.host_calls else None
        capsules = list(map(private.to_capsule, slots))
        outputs, sizes = self.site.run(
            meter.run, self.program.forward, capsules, host, torch.get_num_threads()
        )
        journal.is_spent = True
        slots += outputs
        for slot in self._tensor_slots:
            slots[slot] = tensor_of(slots[slot])
        for slot in self._outputs_on_cpu:
            slots[slot] = slots[slot].cpu()
        for output, order in self._results.orders.items():
            slot = self._first_output + output
            slots[slot] = in_order(slots[slot], order)
        for output, make in self._results.aliases.items():
            slots[self._first_output + output] = make(slots, slots[self._outputs]).detach()
        self._attach(slots, sizes, meter)
        outputs = slots[self._outputs]
        if self.changed_inputs:
            self._write_back(inputs, outputs)
        return [recipe(inputs, outputs) for recipe in self._results.recipes]

    def _attach(self, slots: list[Any], sizes: _C.Sizes, meter: Meter) -> None:
        # A link is a tensor with no elements of its own, through which one stage feeds another.
        for slot, dtype in self._links:
            shape = slots[slot].tolist()
            slots[slot] = torch.empty_strided(
                shape, [0] * len(shape), dtype=dtype, device=self.site.device
            )
        # Backward reads what forward read, but the gradient belongs to the input itself.
        kept = list(slots) if self._saved_and_changed else slots
        for slot in self._saved_and_changed:
            kept[slot] = slots[slot].detach().clone()
        if not self._stages:
            return
        inputs: _Inputs = [
            (tensor, private.version(tensor)) if is_kept else None
            for tensor, is_kept in zip(slots, self._is_kept_aside, strict=False)
        ]
        for slot in self._read_and_changed:
            inputs[slot] = (slots[slot].clone(), 0)
        for stage, views in zip(self._stages, self._views_by_stage, strict=True):
            _attach_node(
                (stage, kept, sizes, meter, inputs), *[slots[slot] for slot in stage.sources]
            )
            for slot, make in views:
                slots[slot] = make(slots, slots[self._outputs])

    def _write_back(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        unseen = []
        for write in self._results.write_backs:
            if write.is_seen_by_autograd and (
                inputs[write.input].requires_grad or outputs[write.output].requires_grad
            ):
                inputs[write.input].copy_(outputs[write.output])
            else:
                unseen.append(write)
        if unseen:
            with torch.no_grad():
                private.copy_all(
                    [inputs[w.input] for w in unseen], [outputs[w.output] for w in unseen]
                )
