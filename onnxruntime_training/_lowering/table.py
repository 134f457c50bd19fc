"""The table of lowering rules, by ATen operator."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._element_types import HALVES
from .graph import Graph, Operand, Value


class DeclinedError(Exception):
    """Raised by a rule for a form of its operator that it does not cover."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A rule's first argument. The operator's own follow, all of them, in its schema's order."""

    graph: Graph
    result: Any  # The traced example of the result. A rule's result is converted to its type.
    overwrite: Callable[[Value, Value], None]  # Changes an argument in place, unseen by autograd.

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


def decline_unless(condition: object) -> None:
    if not condition:
        raise DeclinedError
