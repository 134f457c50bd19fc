"""Follows torch's arithmetic on traced numbers, so that none is done twice or regrouped unseen."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .names import SharedPatch, find

_SymNode = find("torch.fx.experimental.sym_node:SymNode")

_REGROUPED = ("add", "sub", "mul")
_OTHERS = ("int_floordiv", "sym_max", "sym_min", "sym_and", "sym_or")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Arithmetic:
    def __init__(self) -> None:
        # How each sum or product of floats came about. sympy regroups them, which rounds otherwise.
        self.of_floats: dict[Any, tuple[str, list[Any]] | None] = {}
        # What a trace knows of its sizes only grows, so an earlier result stays right.
        self._results: dict[object, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.arithmetic = _current.arithmetic, self
        try:
            with _PATCH:
                yield
        finally:
            _current.arithmetic = outer

    def apply(self, name: str, usual: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if left.pytype is float or right.pytype is float:
            result = usual(left, right)
            if name in _REGROUPED:
                self._note(name, [left._expr, right._expr], result._expr)
            return result
        key = name, left.expr, right.expr
        if (result := self._results.get(key)) is None:
            result = self._results[key] = usual(left, right)
        return result

    def _note(self, name: str, operands: list[Any], result: Any) -> None:
        for operand in operands:
            self.of_floats.setdefault(operand, None)
        if result.is_Add or result.is_Mul:
            self.of_floats.setdefault(result, (name, operands))


class _Current(threading.local):
    arithmetic: Arithmetic | None = None


_current = _Current()


def _followed(name: str) -> Callable[[Any, Any], Any]:
    usual = find(f"torch.fx.experimental.sym_node:SymNode.{name}")

    def method(left: Any, right: Any) -> Any:
        arithmetic = _current.arithmetic
        return arithmetic.apply(name, usual, left, right) if arithmetic else usual(left, right)

    return method


_PATCH = SharedPatch(
    _SymNode, **{name: _followed(name) for name in _REGROUPED + _OTHERS + _COMPARISONS}
)
