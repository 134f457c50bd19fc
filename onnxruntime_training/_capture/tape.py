"""The tape of a trace: operator calls on fake tensors, and the run-time checks between them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._device_types import Autocast
from .._torch_kernels import enabled_attention

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """A tensor value on the tape. An in-place operator gives its result a new slot."""

    example: torch.Tensor
    constant: torch.Tensor | None = None  # The contents, if it is a literal in forward.
    kind: int | None = None  # Equal for slots whose examples are laid out alike.


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    op: Any
    arguments: list[Any]  # All of them, in the schema's order, with slots for tensors.
    results: Any  # A slot, a symbol or None, or a list of those.
    has_grad_mode: bool
    autocast: Autocast
    place: str | None
    layer: str  # The path of the innermost module that was running.
    key: object  # Equal for steps that differ only in their tensors' contents, or None.
    # The symbols that its results introduce, for sizes and numbers that depend on data.
    new_symbols: Sequence[Any]
    enabled_attention: tuple[bool, bool] = dataclasses.field(default_factory=enabled_attention)


@dataclasses.dataclass(eq=False, slots=True)
class Check:
    condition: Any  # A sympy expression.
    message: str
    # The check came from inside an operator, so it may use a symbol that appears in no result.
    is_internal: bool


@dataclasses.dataclass
class Tape:
    inputs: list[Slot] = dataclasses.field(default_factory=list)
    entries: list[Step | Check] = dataclasses.field(default_factory=list)
    outputs: Any = None

    def steps(self) -> list[Step]:
        return [entry for entry in self.entries if isinstance(entry, Step)]

    def listing(self) -> list[object]:
        """A canonical form, which is equal for tapes that compute the same thing."""
        numbers = {slot: number for number, slot in enumerate(self.inputs)}

        def show(leaf: Any) -> object:
            if not isinstance(leaf, Slot):
                return private.simplest_form(leaf) if isinstance(leaf, SYMBOLS) else repr(leaf)
            if leaf.constant is not None:
                return repr(leaf.constant.tolist())
            return numbers.setdefault(leaf, len(numbers))

        lines: list[object] = [
            (
                e.op,
                e.has_grad_mode,
                e.autocast,
                e.enabled_attention,
                map_leaves([e.arguments, e.results], show),
            )
            if isinstance(e, Step)
            else e.condition
            for e in self.entries
        ]
        return [*lines, map_leaves(self.outputs, show)]


class Signature:
    """The facts in an operator's schema, cached because torch is slow to look them up."""

    def __init__(self, op: Any) -> None:
        schema = private.schema_of(op)
        name = schema.name.removeprefix("aten::")
        self.key = f"{name}.{schema.overload_name}" if schema.overload_name else name
        self.name = name.rpartition("::")[2]
        self.is_aten = op.namespace == "aten"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.is_in_place_view = torch.Tag.inplace_view in op.tags
        parameters = schema.arguments
        self.written = [
            i for i, p in enumerate(parameters) if p.alias_info and p.alias_info.is_write
        ]
        self.may_reshape = self.is_in_place_view or any(p.is_out for p in parameters)
        self.parameters = [p.name for p in parameters]
        # Running statistics change though no schema says so.
        statistics = [i for i, name in enumerate(self.parameters) if name.startswith("running_")]
        self.may_change = self.written + statistics
        self._defaults = [(p.name, p.default_value) for p in parameters]
        self._keywords = [p.name for p in parameters if p.kwarg_only]

    def join(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """All the arguments, in the schema's order."""
        return [*args, *[kwargs.get(*default) for default in self._defaults[len(args) :]]]

    def split(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `join`: the positional and the keyword arguments."""
        count = len(arguments) - len(self._keywords)
        return tuple(arguments[:count]), dict(zip(self._keywords, arguments[count:], strict=True))


signature_of: Callable[[Any], Signature] = functools.cache(Signature)


def leaves_of(structure: Any) -> Iterator[Any]:
    if isinstance(structure, list | tuple):
        for item in structure:
            yield from leaves_of(item)
    else:
        yield structure


def slots_in(structure: Any) -> list[Slot]:
    return [leaf for leaf in leaves_of(structure) if isinstance(leaf, Slot)]


def map_leaves(structure: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(structure, (list, tuple)):
        return [map_leaves(item, change) for item in structure]
    return change(structure)


def examples_in(structure: Any) -> Any:
    return map_leaves(structure, lambda leaf: leaf.example if type(leaf) is Slot else leaf)
