"""Lowers each operator of a trace: by a rule, by torch's own definition, or to a host call."""

import contextlib
import dataclasses
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from .. import _torch_private as private
from .._capture.trace import Trace
from .._device_types import device_of
from .._element_types import CARRIERS, ONNX_TYPES, carrier_of
from .._errors import CaptureError
from .graph import Graph, Value
from .host import HostCalls, flat_values, map_values, split_arguments
from .memory import Reference, Storage, ViewStep
from .precision import is_autocast, widened
from .scalars import lower_scalar, type_of
from .table import RULES, Call, DeclinedError, Rule

_aten = torch.ops.aten
# Eager returns the input itself from these when they have nothing to do, but a trace shows a copy.
_MAY_RETURN_INPUT = {_aten.dropout.default, _aten.feature_dropout.default}
_SEEDED = torch.Tag.nondeterministic_seeded
_READS_NO_ELEMENT = {"sym_size.int", "_assert_tensor_metadata"}


def _key(op: Any) -> str:
    name = private.schema_of(op).name.removeprefix("aten::")
    overload = private.schema_of(op).overload_name
    return f"{name}.{overload}" if overload else str(name)


def _out_of_place(key: str) -> str:
    name, dot, overload = key.partition(".")
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return name + dot + overload


def _place_of(node: fx.Node) -> str | None:
    """The innermost line outside torch that led to the node."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    libraries = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
    return next(
        (f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(libraries)),
        None,
    )


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _differentiable_results(op: Any, arguments: list[Any], examples: list[Any]) -> list[bool]:
    """Some operators give statistics or the like beside their result, which take no gradient."""
    leaves = list(flat_values(arguments))
    floats = sum(example.is_floating_point() for example in examples)
    if floats < 2 or op.namespace != "aten" or not any(leaf.requires_grad for leaf in leaves):
        return [True] * len(examples)

    def stand_in(value: Value) -> Any:
        if not value.reference:
            return value.example
        return value.example.detach().requires_grad_(value.requires_grad).clone()

    with private.mode_of(examples), torch.enable_grad():
        args, kwargs = split_arguments(op, map_values(arguments, stand_in))
        try:
            return [x.requires_grad for x in op(*args, **kwargs) if x is not None]
        except RuntimeError:  # Not every operator runs on symbolic sizes outside a trace.
            return [True] * len(examples)


class Interpreter:
    def __init__(self, graph: Graph, trace: Trace) -> None:
        self.graph = graph
        # The graph runs there as a whole, even the part that eager would run on the CPU.
        self.device = device_of([t for t in trace.inputs if id(t) in trace.used])
        self.trace = trace
        self.hosts = HostCalls(graph)
        self.grad_mode = torch.is_grad_enabled()
        self._is_enabled_outside = self.grad_mode

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], name: str | None = None) -> Any:
        """Tensors are References, traced numbers are Values, and all else stands for itself."""
        known: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = attribute = operator.attrgetter(node.target)(module)
                if isinstance(attribute, torch.Tensor):
                    known[node] = Reference.fresh(self.graph.constant(attribute), attribute)
            elif node.op == "output":
                return fx.node.map_arg(node.args[0], lambda n: self._operand(known[n], n))
            else:
                self.graph.node_name = name or node.name
                args, kwargs = fx.node.map_arg(
                    (node.args, node.kwargs), lambda n: self._operand(known[n], n)
                )
                try:
                    known[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
                except CaptureError as error:
                    raise error.located(_place_of(node)) from None
        raise AssertionError("a graph ends with its output")

    def _operand(self, known: Any, node: fx.Node) -> Any:
        """A tensor as it is at this point, for a rule to read."""
        if isinstance(known, Value):
            return dataclasses.replace(known, example=node.meta.get("val"), reference=None)
        if not isinstance(known, Reference):
            return known
        return dataclasses.replace(
            known.read(), example=node.meta.get("val", known.storage.example), reference=known
        )

    def _inline(
        self, module: fx.GraphModule, operands: Sequence[Any], name: str | None = None
    ) -> Any:
        def stored(value: Value) -> Any:
            return value.reference or value

        return map_values(self.run(module, map_values(operands, stored), name), stored)

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any], example: Any) -> Any:
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt) and (fixed := private.fixed_size(example)) is not None:
            return fixed
        if isinstance(op, private.OpOverload):
            parameters = private.schema_of(op).arguments
            rest = [kwargs.get(p.name, p.default_value) for p in parameters[len(args) :]]
            return self._call_operator(op, [*args, *rest], example)
        name = getattr(op, "__name__", str(op))
        if name == "wrap_with_set_grad_enabled":
            if args[0] and not self._is_enabled_outside:
                raise CaptureError("forward turns gradients on, in a call that has them off")
            outer, self.grad_mode = self.grad_mode, args[0]
            results = self._inline(args[1], args[2:])
            self.grad_mode = outer
            return results
        if name == "wrap_with_autocast":
            is_ours = args[0] in ("cpu", self.device.type)
            with torch.autocast(*args[:3]) if is_ours else contextlib.nullcontext():
                return self._inline(args[4], args[5:])
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return lower_scalar(self.graph, name, list(args), example)
        raise CaptureError(f"forward uses {name.removeprefix('wrap_with_')}")

    def _call_operator(self, op: Any, arguments: list[Any], example: Any) -> Any:
        if op is torch.ops.ortt.function.default:
            return self._call_function(arguments, example)
        key = _key(op)
        parameters = private.schema_of(op).arguments
        written = [
            a
            for p, a in zip(parameters, arguments, strict=True)
            if p.alias_info and p.alias_info.is_write
        ]
        changed = list(flat_values(written))
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(key, arguments, example)
        rule = RULES.get(key) or (RULES.get(_out_of_place(key)) if changed else None)
        examples = [
            e
            for e in (example if _is_sequence(example) else [example])
            if isinstance(e, torch.Tensor)
        ]
        self._check_results(op, examples)
        device = examples[0].device if examples else self.device
        tensors = [*examples, *(v.example for v in flat_values(arguments) if v.reference)]
        if key not in _READS_NO_ELEMENT and any(tensor.dtype in CARRIERS for tensor in tensors):
            return self._call_aten(op, arguments, example, examples, changed)
        try:
            # The graph's seed is from its own device's generator, which eager would not use.
            if rule is None or (device != self.device and _SEEDED in op.tags):
                raise DeclinedError
            return self._apply_rule(rule, op, arguments, example, changed)
        except DeclinedError:
            pass
        # Autocast casts an operator's inputs, and then leaves its definition alone.
        is_cast = is_autocast(op, device)
        if not is_cast or len({t.dtype for t in tensors if t.is_floating_point()}) <= 1:
            without = torch.autocast(device.type, enabled=False)
            with without if is_cast else contextlib.nullcontext():
                if (composite := self._composite(op, arguments)) is not None:
                    inputs = list(flat_values(arguments))
                    return self._inline(composite, inputs, self.graph.node_name)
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

        call = Call(self.graph, example, overwrite)
        only_looks = _key(op) in _READS_NO_ELEMENT or (
            not changed and arguments and self._is_view(arguments[0], example)
        )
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
        """Gives a rule's result the identity that eager's has: new, a view, or its very input."""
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
        value = dataclasses.replace(result.to(example.dtype), example=None, reference=None)
        if not self.grad_mode:
            value = value.detach()
        if not is_view:
            return Reference.fresh(value, example)

        def read(parent: Value) -> Value:
            again = rule(call, dataclasses.replace(parent, example=source.example), *arguments[1:])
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

    def _composite(self, op: Any, arguments: list[Any]) -> fx.GraphModule | None:
        """torch's own definition of an operator, which has its gradient by construction."""
        leaves = list(flat_values(arguments))
        if any(leaf.example is None for leaf in leaves):
            return None

        def call(body: Any, *inputs: Any) -> Any:
            given = iter(inputs)
            args, kwargs = split_arguments(op, map_values(arguments, lambda _: next(given)))
            return body(*args, **kwargs)

        try:
            # A definition may take a shortcut with no derivative where none seems to be needed.
            examples = [
                v.example.detach().requires_grad_() if v.requires_grad else v.example
                for v in leaves
            ]
            module = private.trace_composite(op, call, examples)
        except (RuntimeError, NotImplementedError):
            return None
        return None if module is None or any(n.target is op for n in module.graph.nodes) else module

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
        flags = [*_differentiable_results(op, arguments, examples), *[True] * len(changed)]
        values = self.hosts.aten(op, arguments, changed, returned, flags, self.grad_mode)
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
        # Eager's backward would see a later change to what a Function keeps, or refuse it.
        dirty = {spec.is_argument for spec in site.outcome.tensors()} | set(site.outcome.changed)
        kept = [leaves[site.slots[i] or 0].reference for i in site.habits.kept_arguments - dirty]
        kept += [results[index] for index in site.habits.kept_results if index < len(results)]
        if any(value.requires_grad for value in values):
            _hold(site.outcome.function.__name__, *(reference.storage for reference in kept))
        return results


def _hold(name: str, *storages: Storage) -> None:
    for storage in storages:
        storage.held_by = name
