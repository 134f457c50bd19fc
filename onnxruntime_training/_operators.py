"""Python's operators as ONNX nodes, for the values that lowering and gradient rules work with."""

import abc
from collections.abc import Callable
from typing import Any, Self, TypeVar

_V = TypeVar("_V", bound="Operators")


def binary(op: str, *, swapped: bool = False) -> Callable[[_V, Any], _V]:
    """A method that applies `op` to its value and an operand, in that order unless `swapped`."""

    def method(self: _V, other: Any) -> _V:
        operand = self._like(other)
        return operand.apply(op, self) if swapped else self.apply(op, operand)

    return method


class Operators:
    """The base of a class whose objects are the tensors of a graph under construction.

    It is no `abc.ABC`, which would slow down the many `isinstance` tests of lowering.
    """

    @abc.abstractmethod
    def apply(self, op: str, *others: Any, **attributes: Any) -> Self:
        """Adds a node that has this value as its first input, and returns the node's output."""

    @abc.abstractmethod
    def _like(self, operand: Any) -> Self:
        """`operand` as a value that can be the other input of a binary operator."""

    __array_ufunc__ = None  # So that NumPy leaves `array * value` to us.
    __add__, __radd__ = binary("Add"), binary("Add", swapped=True)
    __sub__, __rsub__ = binary("Sub"), binary("Sub", swapped=True)
    __mul__, __rmul__ = binary("Mul"), binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = binary("Div"), binary("Div", swapped=True)
    __pow__, __rpow__ = binary("Pow"), binary("Pow", swapped=True)
    __matmul__, __rmatmul__ = binary("MatMul"), binary("MatMul", swapped=True)
    __lt__, __gt__ = binary("Less"), binary("Less", swapped=True)
    __le__, __ge__ = binary("LessOrEqual"), binary("LessOrEqual", swapped=True)
    __and__, __or__, equals = binary("And"), binary("Or"), binary("Equal")

    def __neg__(self) -> Self:
        return self.apply("Neg")

    def __abs__(self) -> Self:
        return self.apply("Abs")

    def __invert__(self) -> Self:
        return self.apply("Not")

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a tensor; use condition.where(yes, no)")
