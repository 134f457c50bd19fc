"""The table of lowering rules, by ATen operator."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _torch_private as private
from .._capture.tape import map_leaves
from .._element_types import HALVES
from .graph import Graph, Operand, Value


class DeclinedError(Exception):
    """Raised by a rule for a form of its operator that it does not cover."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A rule's first argument. All the operator's arguments follow it, in the schema's order."""

    graph: Graph
    result: Any  # The traced example of the result. A rule's result is converted to its type.
    overwrite: Callable[[Value, Value], None]  # Changes an argument in place, unseen by autograd.
    enabled_attention: tuple[bool, bool]  # As it was when forward made the call.

    @property
    def dtype(self) -> torch.dtype:
        """The type to compute in: the result's, or float32 for a half type."""
        first = self.result[0] if isinstance(self.result, tuple | list) else self.result
        dtype: torch.dtype = first.dtype
        return torch.float32 if dtype in HALVES else dtype

    def promoted(self, operand: Operand) -> Value:
        return self.graph.tensor(operand, self.dtype)


Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}


def lowers(*operators: str) -> Callable[[_R], _R]:
    """Enters a rule under names like "add.Tensor", or "relu" for a default overload.

    The rule serves the operator's in-place form too.
    """

    def enter(rule: _R) -> _R:
        for name in operators:
            assert name not in RULES, name
            RULES[name] = rule
        return rule

    return enter


def with_plain_numbers(rule: Rule, arguments: list[Any]) -> list[Any]:
    """Specialises, under a guard, each traced number that the rule annotates as int or float."""
    is_plain = _plain_parameters(rule)
    return [
        map_leaves(argument, _fixed) if is_plain[min(index, len(is_plain) - 1)] else argument
        for index, argument in enumerate(arguments)
    ]


@functools.cache
def _plain_parameters(rule: Rule) -> list[bool]:
    """A flag for each parameter after the `Call`. The last covers any more, as with `*rest`."""
    declared = [str(p.annotation) for p in inspect.signature(rule).parameters.values()][1:]
    words = [set(re.findall(r"\w+", text)) for text in declared]
    return [bool(w & {"int", "float"}) and not w & {"Value", "Size"} for w in words] or [False]


def _fixed(leaf: Any) -> Any:
    if not isinstance(leaf, Value) or leaf.reference:
        return leaf
    decline_unless(private.has_hint(leaf.example))  # A number with no hint depends on data.
    return float(leaf.example) if leaf.dtype.is_floating_point else int(leaf.example)


def decline_unless(condition: object) -> None:
    if not condition:
        raise DeclinedError
