"""Gradient rules written in Python, in the notation of the built-in ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import helper

from . import _C
from ._arrays import to_plain
from ._environment import ENVIRONMENT
from ._operators import Operators

_NO_VALUE = -1


@dataclasses.dataclass(frozen=True, eq=False)
class RuleValue(Operators):
    """A tensor in a gradient rule. An operand that is a number or an array takes its type."""

    _builder: _C.RuleBuilder
    _id: int

    def __eq__(self, other: object) -> bool:
        raise TypeError("compare tensors with a.equals(b)")

    @property
    def _dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self._builder.type_of(self._id))

    def _like(self, operand: Any) -> RuleValue:
        """`operand` itself if it is a value, and otherwise a constant of this one's type."""
        if isinstance(operand, RuleValue):
            return operand
        return RuleValue(self._builder, self._id_of(np.asarray(operand, self._dtype)))

    def apply(self, op: str, *others: Any, **attributes: Any) -> RuleValue:
        """Applies any operator, with this as its first input. Arrays and lists keep their types."""
        inputs = [self._id, *map(self._id_of, others)]
        return RuleValue(self._builder, self._builder.emit(op, inputs, attributes, 1)[0])

    def where(self, yes: Any, no: Any) -> RuleValue:
        typed = yes if isinstance(yes, RuleValue) else no
        if not isinstance(typed, RuleValue):
            raise TypeError("one of where's two choices must be a tensor of the graph")
        return self.apply("Where", typed._like(yes), typed._like(no))

    def _id_of(self, operand: Any) -> int:
        if operand is None:
            return _NO_VALUE
        if not isinstance(operand, RuleValue):
            return self._builder.constant(to_plain(np.asarray(operand)))
        if operand._builder is not self._builder:
            raise ValueError("a value from another call of a gradient rule cannot be used")
        return operand._id


@dataclasses.dataclass(frozen=True)
class Backward:
    """A rule's argument. An omitted input is None, and so is a gradient that never arrives."""

    inputs: list[Any]
    outputs: list[RuleValue]
    gradients: list[Any]
    needs: list[bool]  # For each input, whether its gradient is wanted.
    attributes: dict[str, Any]  # Only the attributes that the node sets.

    x = property(lambda self: self.inputs[0])
    y = property(lambda self: self.outputs[0])
    dy = property(lambda self: self.gradients[0])

    def __getitem__(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def __iter__(self) -> Any:
        return iter(self.inputs)


Rule: TypeAlias = Callable[[Backward], "RuleValue | Sequence[RuleValue | None]"]
_R = TypeVar("_R", bound=Rule)


def register_gradient(op_type: str, domain: str = "") -> Callable[[_R], _R]:
    """Makes the decorated function the gradient rule of an operator, or of a model's function.

        @register_gradient("Round")
        def straight_through(g):
            return g.dy

    The rule gets `g.inputs`, `g.outputs`, `g.gradients`, `g.needs` and `g.attributes`, with `g.x`,
    `g.y` and `g.dy` for the first of each. It returns a gradient for each input, or None for one
    that needs none. The rule holds for all that this process differentiates from then on.
    """
    if not isinstance(op_type, str):
        raise TypeError('name the operator, as in @register_gradient("Round")')
    name = op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"

    def register(rule: _R) -> _R:
        def on_ids(
            builder: _C.RuleBuilder,
            inputs: list[int],
            outputs: list[int],
            gradients: list[int],
            needs: list[bool],
            attributes: dict[str, Any],
        ) -> list[int]:
            def values(ids: list[int]) -> list[Any]:
                return [None if i == _NO_VALUE else RuleValue(builder, i) for i in ids]

            g = Backward(values(inputs), values(outputs), values(gradients), needs, attributes)
            result = rule(g)
            results = result if isinstance(result, Sequence) else [result]
            if len(results) > len(inputs) or not all(
                isinstance(r, RuleValue | None) for r in results
            ):
                raise TypeError(f"the rule of {name} must give a value or None for each input")
            return list(map(g.y._id_of, results))

        _C.register_gradient(ENVIRONMENT, name, on_ids)
        return rule

    return register
