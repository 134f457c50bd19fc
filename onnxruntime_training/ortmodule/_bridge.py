"""Runs a compiled forward, and joins its backward to torch's autograd."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _C
from .. import _torch_private as private
from .._element_types import ONNX_TYPES, carried
from .._environment import ENVIRONMENT
from .._lowering import Lowered
from .._lowering.results import in_order
from ._host import Host, Journal, capsule_of

_TORCH_TYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}


class _Stage(NamedTuple):
    """Slots number the program's inputs, and then its outputs."""

    program: _C.Program
    number: int
    results: list[int]
    sources: list[int]
    saved: list[int]
    contexts: list[int]
    held: list[int]  # Saved only so that a change to them is caught, as it is in eager.


class _Backward(torch.autograd.Function):
    """The autograd node of one stage. Forward has run already, so this only adopts its results."""

    @staticmethod
    def forward(
        ctx: Any,
        run: tuple[_Stage, list[Any], _C.Sizes, _C.Profile | None],
        *_sources: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        stage, slots, sizes, profile = run
        ctx.set_materialize_grads(False)
        # As torch tensors, so that version checks, saved-tensor hooks and checkpoints all apply.
        ctx.save_for_backward(*[slots[slot] for slot in stage.saved + stage.held])
        ctx.run = (stage, [slots[slot] for slot in stage.contexts], sizes, profile)
        return tuple([slots[slot] for slot in stage.results])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "ORTModule cannot differentiate its own backward pass (create_graph=True). "
                "Call the wrapped module, ORTModule.module, for this step."
            )
        if any(g is not None and private.is_batched(g) for g in gradients):
            raise RuntimeError("ORTModule's backward cannot be vectorised (is_grads_batched=True)")
        stage, contexts, sizes, profile = ctx.run
        saved = list(map(private.to_capsule, ctx.saved_tensors[: len(stage.saved)]))
        ctx.maybe_clear_saved_tensors()  # So that each is freed at its last use.
        seeds = [None if g is None else capsule_of(g) for g in gradients]
        results = stage.program.backward(
            stage.number, seeds, saved, contexts, sizes, torch.get_num_threads(), profile
        )
        return None, *[capsule and private.from_capsule(capsule) for capsule in results]


class Executable:
    """A lowered trace, compiled. It keeps nothing from one call to the next."""

    def __init__(self, lowered: Lowered) -> None:
        self.program = _C.Program(lowered.model.SerializeToString(), lowered.trainable, ENVIRONMENT)
        self._takes_seed = lowered.takes_seed
        self._has_complex_inputs = lowered.has_complex_inputs
        self.is_random = lowered.is_random
        self.host_calls = lowered.host_calls
        self._results = lowered.results
        self._first_output = len(lowered.inputs) + lowered.takes_seed
        held = [self._first_output + output for output in self._results.held]
        self._stages = [
            _Stage(
                self.program,
                number,
                results,
                sources,
                saved,
                contexts,
                [s for s in held if s in results + sources],
            )
            for number, (results, sources, saved, contexts) in enumerate(self.program.stages())
        ]
        first_link = self._first_output + len(lowered.model.graph.output)
        self._links = list(
            enumerate(map(_TORCH_TYPES.__getitem__, self.program.link_types()), first_link)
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

    def host_counts(self, *, of_functions: bool) -> dict[str, int]:
        return dict(
            collections.Counter(
                c.name for c in self.host_calls if (c.outcome is not None) == of_functions
            )
        )

    def run(
        self,
        inputs: list[torch.Tensor],
        objects: list[object],
        journal: Journal,
        profile: _C.Profile | None = None,
    ) -> list[Any]:
        """Returns the leaves of forward's result, once the inputs that it changes are changed."""
        if self._has_complex_inputs:
            inputs = list(map(carried, inputs))
        slots: list[Any] = [*inputs]
        if self._takes_seed:
            if journal.seed is None:
                journal.seed = torch.empty((), dtype=torch.int64, device="cpu").random_()
            slots.append(journal.seed)
        host = Host(self.host_calls, inputs, objects, journal) if self.host_calls else None
        outputs, sizes = self.program.forward(
            list(map(private.to_capsule, slots)), host, torch.get_num_threads(), profile
        )
        journal.is_spent = True
        slots += outputs
        for slot in self._tensor_slots:
            slots[slot] = private.from_capsule(slots[slot])
        for output, order in self._results.orders.items():
            slot = self._first_output + output
            slots[slot] = in_order(slots[slot], order)
        self._attach(slots, sizes, profile)
        outputs = slots[self._outputs]
        if self.changed_inputs:
            self._write_back(inputs, outputs)
        return [recipe(inputs, outputs) for recipe in self._results.recipes]

    def _attach(self, slots: list[Any], sizes: _C.Sizes, profile: _C.Profile | None) -> None:
        # A link is a tensor with no elements of its own, through which one stage feeds another.
        for slot, dtype in self._links:
            shape = slots[slot].tolist()
            slots[slot] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device="cpu")
        # Backward reads what forward read, but the gradient belongs to the input itself.
        kept = list(slots) if self._saved_and_changed else slots
        for slot in self._saved_and_changed:
            kept[slot] = slots[slot].detach().clone()
        for stage in self._stages:
            _Backward.apply((stage, kept, sizes, profile), *[slots[slot] for slot in stage.sources])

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
