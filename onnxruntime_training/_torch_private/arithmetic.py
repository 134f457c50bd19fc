"""Intercepts torch's arithmetic on traced numbers, to cache results and to prevent regrouping."""

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from .names import SharedPatch, find

_SymNode = find("torch.fx.experimental.sym_node:SymNode")

_DIVISIONS = ("int_floordiv", "int_truediv", "float_truediv", "mod")
_OTHERS = ("sym_max", "sym_min", "sym_and", "sym_or")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_Require = Callable[[Any, str], None]


class _OfFloats(sympy.Function):  # type: ignore[misc]
    """An operation that sympy cannot simplify. Regrouped, `n - 0.8 * n` would round differently."""

    is_real = True
    sign: str
    _torch_handler_name: str  # torch uses this name to find the range of the result.

    @classmethod
    def eval(cls, left: Any, right: Any) -> Any:
        if not (left.is_Number and right.is_Number):
            return None
        return sympy.Float(getattr(operator, cls._torch_handler_name)(float(left), float(right)))

    def _torch_sympystr(self, printer: Any) -> str:
        left, right = map(printer.doprint, self.args)
        return f"(({left}) {self.sign} ({right}))"


class FloatAdd(_OfFloats):
    sign, _torch_handler_name = "+", "add"


class FloatMul(_OfFloats):
    sign, _torch_handler_name = "*", "mul"


_OF_FLOATS: dict[str, Callable[[Any, Any], Any]] = {
    "add": FloatAdd,
    "sub": lambda a, b: FloatAdd(a, -b),
    "mul": FloatMul,
}


class Arithmetic:
    def __init__(self) -> None:
        # A trace only ever learns more about its sizes, so a cached result stays valid.
        self._results: dict[object, Any] = {}

    @contextlib.contextmanager
    def active(self, require: _Require) -> Iterator[None]:
        """`require` gets each condition that data must meet for the trace to agree with Python."""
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
            if name in _OF_FLOATS:
                expression = _OF_FLOATS[name](left.expr, right.expr)
                return _SymNode(expression, result.shape_env, float, result.hint)
            symbols = left._expr.free_symbols | right._expr.free_symbols
            for symbol in symbols - result._expr.free_symbols:
                _require_finite(symbol)
            return result
        key = name, left.expr, right.expr
        if (result := self._results.get(key)) is None:
            result = self._results[key] = usual(left, right)
        return result


class _Current(threading.local):
    arithmetic: Arithmetic | None = None
    require: Any = None


_current = _Current()


def _require_divisor(divisor: Any) -> None:
    _current.require(sympy.Ne(divisor, 0, evaluate=False), "a number is divided by zero")


def _require_finite(symbol: Any) -> None:
    """Guards a number that sympy has cancelled, as in `v != v`, ignoring NaN and infinity."""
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
    _SymNode,
    **{name: _followed(name) for name in (*_OF_FLOATS, *_DIVISIONS, *_OTHERS, *_COMPARISONS)},
)
