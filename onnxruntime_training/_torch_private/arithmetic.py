"""Follows torch's arithmetic on traced numbers, so that none is done twice or regrouped unseen."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .names import SharedPatch, find

_SymNode = find("torch.fx.experimental.sym_node:SymNode")

_REGROUPED = ("add", "sub", "mul")
_DIVISIONS = ("int_floordiv", "int_truediv", "float_truediv", "mod")
_OTHERS = ("sym_max", "sym_min", "sym_and", "sym_or")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_Require = Callable[[Any, str], None]


class Arithmetic:
    def __init__(self) -> None:
        # How each sum or product of floats came about. sympy regroups them, which rounds otherwise.
        self.of_floats: dict[Any, tuple[str, list[Any]] | None] = {}
        # What a trace knows of its sizes only grows, so an earlier result stays right.
        self._results: dict[object, Any] = {}

    @contextlib.contextmanager
    def active(self, require: _Require) -> Iterator[None]:
        """`require` is told what data must satisfy for Python to compute the same."""
        outer = _current.arithmetic, _current.require
        _current.arithmetic, _current.require = self, require
        try:
            with _PATCH:
                yield
        finally:
            _current.arithmetic, _current.require = outer

    def apply(self, name: str, usual: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if name in _DIVISIONS and right.hint is None:
            _require_divisor(right.expr)
        if left.pytype is float or right.pytype is float:
            result = usual(left, right)
            for symbol in (
                left._expr.free_symbols | right._expr.free_symbols
            ) - result._expr.free_symbols:
                _require_finite(symbol)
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
    require: Any = None


_current = _Current()


def _require_divisor(divisor: Any) -> None:
    import sympy

    _current.require(sympy.Ne(divisor, 0, evaluate=False), "a number is divided by zero")


def _require_finite(symbol: Any) -> None:
    """For a number that sympy has cancelled, as in `v != v`. It knows no NaN and no infinity."""
    import sympy

    if not symbol.is_integer:
        bound = sympy.Le(sympy.Abs(symbol), sys.float_info.max, evaluate=False)
        _current.require(bound, "a number is not finite")


def _followed(name: str) -> Callable[[Any, Any], Any]:
    usual = find(f"torch.fx.experimental.sym_node:SymNode.{name}")

    def method(left: Any, right: Any) -> Any:
        arithmetic = _current.arithmetic
        return arithmetic.apply(name, usual, left, right) if arithmetic else usual(left, right)

    return method


_PATCH = SharedPatch(
    _SymNode, **{name: _followed(name) for name in _REGROUPED + _DIVISIONS + _OTHERS + _COMPARISONS}
)
