"""Lowers each operator of a trace: by a rule, by torch's own definition, or to a host call."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._capture.recorder import record_definition
from .._capture.tape import (
    SYMBOLS,
    Check,
    Slot,
    Step,
    Tape,
    examples_in,
    leaves_of,
    map_leaves,
    signature_of,
)
from .._capture.trace import Trace
from .._device_types import autocast_as, autocast_type, device_of
from .._element_types import CARRIERS, ONNX_TYPES, carrier_of
from .._errors import CaptureError, summary
from .._signals import allow_interrupt
from .graph import Graph, Value
from .host import HostCalls, flat_values, map_values
from .memory import Reference, Storage, ViewStep, overlaps_itself
from .numbers import Numbers, UnknownNumberError
from .precision import is_autocast, widened
from .scalars import type_of
from .table import RULES, Call, DeclinedError, Rule, with_plain_numbers

_aten = torch.ops.aten
# Eager returns the input itself from these when they have nothing to do, but a trace shows a copy.
_MAY_RETURN_INPUT = {_aten.dropout.default, _aten.feature_dropout.default}
# These give a view or a copy, by their input's strides.
_COPIES_IF_NEEDED = {"reshape", "reshape_as", "flatten", "contiguous", "to"}
_READS_NO_ELEMENT = {"sym_size.int", "_assert_tensor_metadata"}


def _out_of_place(key: str) -> str:
    name, dot, overload = key.partition(".")
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return name + dot + overload


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _differentiable_results(
    mode: Any, op: Any, arguments: list[Any], examples: list[Any]
) -> list[bool]:
    """Which results are differentiable. Some operators also return statistics, which are not."""
    leaves = flat_values(arguments)
    floats = sum(example.is_floating_point() for example in examples)
    if floats < 2 or op.namespace != "aten" or not any(leaf.requires_grad for leaf in leaves):
        return [True] * len(examples)

    def stand_in(value: Value) -> Any:
        if not value.reference:
            return value.example
        return value.example.detach().requires_grad_(value.requires_grad).clone()

    with mode, torch.enable_grad():
        args, kwargs = signature_of(op).split(map_values(arguments, stand_in))
        try:
            return [x.requires_grad for x in op(*args, **kwargs) if x is not None]
        except RuntimeError:  # Not every operator runs on symbolic sizes outside a trace.
            return [True] * len(examples)


class Translator:
    def __init__(self, graph: Graph, trace: Trace) -> None:
        self.graph = graph
        # The whole graph runs on this device, even the part that eager would run on the CPU.
        self.device = device_of([t for t in trace.inputs if id(t) in trace.used])
        self.trace = trace
        self.hosts = HostCalls(graph)
        self.grad_mode = torch.is_grad_enabled()
        self._is_enabled_outside = self.grad_mode
        self._enabled_attention = (False, False)
        self._fakes = trace.precedents.fakes
        self._numbers = Numbers(graph)
        self._definitions: dict[object, Tape] = {}  # By a step's key.
        self._counts = collections.Counter[str]()
        self._waiting: list[Check] = []

    def run(self, inputs: Sequence[Reference | None]) -> Any:
        """The trace's outputs, with Values for its tensors and traced numbers."""
        tape = self.trace.tape
        for slot, reference in zip(tape.inputs, inputs, strict=True):
            if reference:
                self._numbers.learn(reference.read(), slot.example)
        return self._run(tape, inputs)

    def _run(self, tape: Tape, inputs: Sequence[Any]) -> Any:
        known: dict[Slot, Reference] = dict(zip(tape.inputs, inputs, strict=True))

        def operand(leaf: Any) -> Any:
            """A tensor as it is at this point, for a rule to read."""
            if type(leaf) is not Slot:
                return self._numbers.of(leaf) if isinstance(leaf, SYMBOLS) else leaf
            reference = known[leaf] if leaf.constant is None else self._constant(leaf, known)
            return reference.read().shown_as(leaf.example, reference)

        for entry in tape.entries:
            if isinstance(entry, Check):
                self._check(entry)
                continue
            if tape is self.trace.tape:
                allow_interrupt()
                self._name_nodes(entry)
            try:
                results = self._step(entry, map_leaves(entry.arguments, operand))
            except CaptureError as error:
                raise error.located(entry.place) from None
            except Exception as error:
                name = signature_of(entry.op).name
                cause = f"the runtime cannot take {name}() with these arguments ({summary(error)})"
                raise CaptureError(cause, entry.place) from error
            if entry.results is not None:
                self._keep(entry, results, known)
            # A waiting check may need a size that this step has just produced. If it still cannot
            # be evaluated, its size was internal to the step, and the check is dropped.
            waiting, self._waiting = self._waiting, []
            for check in waiting:
                self._check(check)
            self._waiting = []
        return map_leaves(tape.outputs, operand)

    def _name_nodes(self, step: Step) -> None:
        name = signature_of(step.op).name
        count, self._counts[name] = self._counts[name], self._counts[name] + 1
        numbered = f"{name}_{count}" if count else name
        self.graph.node_name = f"{step.layer}/{numbered}" if step.layer else numbered

    def _constant(self, slot: Slot, known: dict[Slot, Reference]) -> Reference:
        if slot.constant is None or slot.constant.dtype not in ONNX_TYPES:
            raise CaptureError("forward makes a constant that the runtime cannot hold")
        if slot not in known:
            known[slot] = Reference.fresh(self.graph.constant(slot.constant), slot.example)
        return known[slot]

    def _check(self, check: Check) -> None:
        try:
            holds = self._numbers.evaluate(check.condition)
        except UnknownNumberError:
            if not check.is_internal:
                raise
            self._waiting.append(check)
        else:
            self.graph.tensor(holds, torch.bool).assume(check.message)

    def _keep(self, step: Step, results: Any, known: dict[Slot, Reference]) -> None:
        for traced, result in zip(leaves_of(step.results), leaves_of(results), strict=True):
            if isinstance(traced, Slot):
                known[traced] = result
                if step.new_symbols:
                    self._numbers.learn(result.read(), traced.example)
            elif isinstance(result, Value):
                self._numbers.learn(result, traced)

    def _step(self, step: Step, arguments: list[Any]) -> Any:
        if step.has_grad_mode and not self._is_enabled_outside:
            raise CaptureError("forward turns gradients on, in a call that has them off")
        example = examples_in(step.results)
        outer, self.grad_mode = self.grad_mode, self.grad_mode and step.has_grad_mode
        self._enabled_attention = step.enabled_attention
        try:
            if step.autocast == autocast_type():
                return self._call_operator(step.op, arguments, example, step.key)
            with autocast_as(step.autocast):
                return self._call_operator(step.op, arguments, example, step.key)
        finally:
            self.grad_mode = outer

    def _call_operator(
        self, op: Any, arguments: list[Any], example: Any, step_key: object = None
    ) -> Any:
        if op is torch.ops.ortt.function.default:
            return self._call_function(arguments, example)
        signature = signature_of(op)
        key = signature.key
        changed = flat_values([arguments[index] for index in signature.written])
        if signature.is_in_place_view:
            return self._reshape_in_place(key, arguments, example)
        for target, after in zip(
            changed, [*leaves_of(example), *[None] * len(changed)], strict=False
        ):
            _check_target(signature.name, target, after if signature.may_reshape else None)
        rule = RULES.get(key) or (RULES.get(_out_of_place(key)) if changed else None)
        shown = example if _is_sequence(example) else [example]
        examples = [item for item in shown if isinstance(item, torch.Tensor)]
        self._check_results(op, examples)
        device = examples[0].device if examples else self.device
        tensors = [*examples, *(v.example for v in flat_values(arguments) if v.reference)]
        if key not in _READS_NO_ELEMENT and any(tensor.dtype in CARRIERS for tensor in tensors):
            return self._call_aten(op, arguments, example, examples, changed)
        try:
            # The graph's seed comes from its own device's generator, which eager would not use for
            # a draw on another device.
            if rule is None or (device != self.device and signature.is_random):
                raise DeclinedError
            return self._apply_rule(rule, op, arguments, example, changed)
        except DeclinedError:
            pass
        # Autocast casts an operator's inputs, but not those of the operators in its decomposition.
        is_cast = is_autocast(op, device)
        if not is_cast or len({t.dtype for t in tensors if t.is_floating_point()}) <= 1:
            without = torch.autocast(device.type, enabled=False)
            with without if is_cast else contextlib.nullcontext():
                definition = self._definition(op, arguments, step_key)
            if definition:
                inputs = [v.reference for v in flat_values(arguments) if v.reference]
                return map_values(self._run(definition, inputs), lambda v: v.reference or v)
        return self._call_aten(op, arguments, example, examples, changed)

    def _check_results(self, source: object, examples: list[torch.Tensor]) -> None:
        for result in examples:
            if (
                carrier_of(result.dtype) not in ONNX_TYPES
                or not (result.device == self.device or result.is_cpu)
                or result.layout != torch.strided
            ):
                raise CaptureError(
                    f"{source} gives a {result.layout} tensor of {result.dtype} on {result.device}"
                )

    def _apply_rule(
        self, rule: Rule, op: Any, arguments: list[Any], example: Any, changed: list[Value]
    ) -> Any:
        def overwrite(target: Value, new: Value) -> None:
            self._write(target, new.detach().to(target.example.dtype), is_seen_by_autograd=False)

        call = Call(self.graph, example, overwrite, self._enabled_attention)
        only_looks = signature_of(op).key in _READS_NO_ELEMENT or (
            not changed and arguments and self._is_view(arguments[0], example)
        )
        if any(value.reference is None for value in flat_values(arguments)):
            arguments = with_plain_numbers(rule, arguments)
        operands = arguments if only_looks else widened(op, arguments, example)
        result = rule(call, *operands)
        if operands and result is operands[0]:
            result = arguments[0]
        if any(value.requires_grad for value in flat_values(result)) and self.grad_mode:
            for value in flat_values(arguments):
                if value.reference and not self._is_view(value, example):
                    value.reference.storage.is_differentiated = True
        if changed:
            self._write(changed[0], result.to(changed[0].dtype), is_seen_by_autograd=self.grad_mode)
            return changed[0].reference
        if not _is_sequence(example):
            return self._bind(result, example, call, rule, op, arguments, None)
        pairs = enumerate(zip(result, example, strict=True))
        return [
            self._bind(part, shown, call, rule, op, arguments, index)
            for index, (part, shown) in pairs
        ]

    def _is_view(self, source: Any, example: Any) -> bool:
        shown = example[0] if _is_sequence(example) and example else example
        return (
            isinstance(source, Value)
            and isinstance(shown, torch.Tensor)
            and source.reference is not None
            and private.share_storage(source.example, shown)
        )

    def _bind(
        self,
        result: Any,
        example: Any,
        call: Call,
        rule: Rule,
        op: Any,
        arguments: list[Any],
        index: int | None,
    ) -> Any:
        """Gives a rule's result eager's aliasing: a new tensor, a view, or the input itself."""
        if not isinstance(example, torch.Tensor):
            return result.to(type_of(example)) if isinstance(result, Value) else result
        source: Any = arguments[0] if arguments else None
        is_view = self._is_view(source, example)
        if (
            result is source
            and (is_view or op in _MAY_RETURN_INPUT)
            and op is not _aten.detach.default
        ):
            return source.reference
        value = result.to(example.dtype).shown_as(None)
        if not self.grad_mode:
            value = value.detach()
        if not is_view:
            fresh = Reference.fresh(value, example)
            if signature_of(op).name in _COPIES_IF_NEEDED and source.example.dtype == example.dtype:
                _note_unknown_sizes(source, fresh.storage)
            return fresh

        def read(parent: Value) -> Value:
            again = rule(call, parent.shown_as(source.example, parent.reference), *arguments[1:])
            return again if index is None else again[index]  # type: ignore[no-any-return]

        hides = op is _aten.detach.default or (source.requires_grad and not self.grad_mode)
        step = ViewStep(read, op, tuple(arguments[1:]), index, hides)
        return Reference(source.reference.storage, value, source.reference, step)

    def _write(self, target: Value, new: Value, *, is_seen_by_autograd: bool) -> None:
        reference: Reference = target.reference
        if starts := self.graph.branch_starts:
            made = {name for node in self.graph.proto.node[starts[-1] :] for name in node.output}
            if (
                reference.storage.value.name not in made
                or reference.storage.input_index is not None
            ):
                raise CaptureError("a branch of torch.cond changes a tensor from outside it")
        is_hidden = any(step.hides_gradient for step in reference.steps())
        # Eager's backward would read the new contents without noticing the change.
        if is_hidden and self.trace.reads_data and reference.storage.is_differentiated:
            raise CaptureError("forward changes the .data of a tensor that backward may read")
        reference.write(new, is_seen_by_autograd=is_seen_by_autograd)

    def _reshape_in_place(self, key: str, arguments: list[Any], example: Any) -> Any:
        name, _, overload = _out_of_place(key).partition(".")
        reference = arguments[0].reference
        if name == "detach" and not arguments[0].requires_grad:
            return reference
        is_input = reference.storage.input_index is not None and not reference.view
        if name not in ("squeeze", "unsqueeze", "t", "transpose") or is_input:
            raise CaptureError(f"forward calls {name}_()")
        overload = "int" if name == "transpose" else overload or "default"
        return self._call_operator(getattr(getattr(_aten, name), overload), arguments, example)

    def _definition(self, op: Any, arguments: list[Any], key: object) -> Tape | None:
        """A tape of torch's decomposition of the operator, which has the right gradient too."""
        leaves = flat_values(arguments)
        if any(leaf.example is None for leaf in leaves):
            return None
        key = key and (key, tuple(leaf.requires_grad for leaf in leaves))
        if key in self._definitions:
            return self._definitions[key]

        def example(value: Value) -> Any:
            if not value.reference:
                return value.example
            # A decomposition may take a non-differentiable shortcut if no input needs a gradient.
            with torch.inference_mode(False):
                return value.example.detach().requires_grad_(value.requires_grad)

        with torch.set_grad_enabled(self.grad_mode):
            tape = record_definition(self.trace.precedents, op, map_values(arguments, example))
        if key and tape:
            self._definitions[key] = tape
        return tape

    def _call_aten(
        self,
        op: Any,
        arguments: list[Any],
        example: Any,
        examples: list[torch.Tensor],
        changed: list[Value],
    ) -> Any:
        shown = example if _is_sequence(example) else [example]
        if any(item is not None and not isinstance(item, torch.Tensor) for item in shown):
            raise CaptureError(f"forward uses {op}, which gives something other than tensors")
        returned = examples + [c.example for c in changed]
        flags = _differentiable_results(self._fakes.mode, op, arguments, examples)
        flags += [target.example.requires_grad for target in changed]
        values = self.hosts.aten(op, arguments, changed, returned, flags, self.grad_mode)
        # After its own results, the node gives each argument that it changed.
        for target, new in zip(changed, values[len(examples) :], strict=True):
            self._write(target, new, is_seen_by_autograd=self.grad_mode)
        new_values = iter(values)
        results = [
            item
            if item is None
            else self._host_result(str(op), next(new_values), item, arguments, changed)
            for item in shown
        ]
        return results if _is_sequence(example) else results[0]

    def _host_result(
        self,
        name: str,
        value: Value,
        example: torch.Tensor,
        arguments: list[Any],
        changed: list[Value],
    ) -> Reference:
        for target in changed:
            if private.share_storage(target.example, example):
                return target.reference  # type: ignore[no-any-return]
        result = Reference.fresh(value, example)
        for source in flat_values(arguments):
            if source.reference and private.share_storage(source.example, example):
                _hold(name, result.storage, source.reference.storage)
        return result

    def _call_function(self, arguments: list[Any], examples: list[torch.Tensor]) -> list[Reference]:
        ordinal, tensors, sizes = arguments
        site = self.trace.sites[ordinal]
        given = [*tensors, *(self.graph.tensor(size, torch.int64) for size in sizes)]
        leaves = [given[index] for index in site.order]
        values = self.hosts.function(site, leaves, examples, self.grad_mode)
        self._check_results(site.outcome.function.__name__, examples)
        results = [
            Reference.fresh(value, example) for value, example in zip(values, examples, strict=True)
        ]
        for result, spec in zip(results, site.outcome.tensors(), strict=False):
            if spec.shares_memory_with is not None and spec.is_argument is None:
                source = leaves[site.slots[spec.shares_memory_with] or 0].reference
                _hold(site.outcome.function.__name__, result.storage, source.storage)
                result.storage.alias_of = source if spec.is_alias else None
        # If forward later changes a tensor that a Function keeps, eager's backward sees the change
        # or raises. A graph does neither, so such a change is refused.
        dirty = {spec.is_argument for spec in site.outcome.tensors()} | set(site.outcome.changed)
        kept = [leaves[site.slots[i] or 0].reference for i in site.habits.kept_arguments - dirty]
        kept += [results[index] for index in site.habits.kept_results if index < len(results)]
        if any(value.requires_grad for value in values):
            _hold(site.outcome.function.__name__, *(reference.storage for reference in kept))
        return results


def _check_target(name: str, target: Value, after: torch.Tensor | None) -> None:
    """Refuses a change in place whose effect on memory a graph cannot show."""
    reference, before = target.reference, target.example
    if name not in ("fill_", "zero_") and reference.may_overlap() and overlaps_itself(before):
        raise CaptureError(f"forward calls {name}() on a tensor whose elements share memory")
    is_shared = reference.view or reference.storage.input_index is not None
    if is_shared and after is not None and str(after.shape) != str(before.shape):
        raise CaptureError(f"forward has {name}() resize an argument, a buffer or a view")


def _note_unknown_sizes(source: Value, copy: Storage) -> None:
    for axis, traced in enumerate(source.example.shape):
        if private.size_hint(traced) is None and isinstance(size := source.size(axis), Value):
            copy.unknown_sizes.append(size)
            source.reference.storage.unknown_sizes.append(size)


def _hold(name: str, *storages: Storage) -> None:
    for storage in storages:
        storage.held_by = name
