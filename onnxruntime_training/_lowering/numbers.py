"""Traced sizes and numbers as values of the graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch_private as private
from .._capture.tape import SYMBOLS
from .._errors import CaptureError
from .graph import Graph, Value
from .scalars import lower_scalar, type_of

_INT, _FLOAT, _BOOL = torch.int64, torch.float64, torch.bool

# Maps a sympy class's name to its rule, and to its result's type if that differs from its
# operands'.
_OPERATIONS: dict[str, tuple[str, torch.dtype | None]] = {
    "Add": ("add", None),
    "Mul": ("mul", None),
    "Max": ("sym_max", None),
    "Min": ("sym_min", None),
    "Abs": ("abs", None),
    "Identity": ("pos", None),
    **dict.fromkeys(("Pow", "PowByNatural"), ("pow", None)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ("floordiv", None)),
    **dict.fromkeys(("Mod", "PythonMod"), ("mod", None)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ("truediv", _FLOAT)),
    **dict.fromkeys(("FloorToInt", "floor"), ("floor", _INT)),
    **dict.fromkeys(("CeilToInt", "ceiling"), ("ceil", _INT)),
    "FloatAdd": ("add", _FLOAT),
    "FloatMul": ("mul", _FLOAT),
    "FloatPow": ("pow", _FLOAT),
    "OpaqueUnaryFn_sqrt": ("sym_sqrt", _FLOAT),
    "ToFloat": ("sym_float", _FLOAT),
    "TruncToInt": ("trunc", _INT),
    "RoundToInt": ("round", _INT),
    "Equality": ("eq", _BOOL),
    "Unequality": ("ne", _BOOL),
    "StrictLessThan": ("lt", _BOOL),
    "LessThan": ("le", _BOOL),
    "StrictGreaterThan": ("gt", _BOOL),
    "GreaterThan": ("ge", _BOOL),
    "And": ("and_", _BOOL),
    "Or": ("or_", _BOOL),
    "Not": ("not_", _BOOL),
}
_GROWING = ("Add", "Mul", "Pow", "PowByNatural")
# Arithmetic that cannot overflow with sizes of this many bits is not checked.
_BITS_OF_A_SIZE = 24


class UnknownNumberError(CaptureError):
    """An expression needs a size that no tensor lowered so far has in its shape."""


class Numbers:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[Any, Callable[[], Any]] = {}
        self._known: dict[Any, Any] = {}
        self._from_data: set[Any] = set()  # The symbols that stand for a tensor's element.

    def learn(self, value: Value, example: Any) -> None:
        """Notes that the sizes of a tensor, or a number, can be read from `value`."""
        if isinstance(example, torch.Tensor):
            for axis, size in enumerate(example.shape):
                self._add(size, functools.partial(value.shown_as(None).size, axis))
        elif isinstance(example, torch.SymBool):
            for symbol in private.expression_of(example).free_symbols:
                self._sources.setdefault(symbol, lambda: value.to(_INT))
        else:
            self._add(example, lambda: value)
            if isinstance(example, SYMBOLS):
                self._from_data.add(private.expression_of(example))

    def _add(self, number: Any, source: Callable[[], Any]) -> None:
        if isinstance(number, SYMBOLS):
            expression = private.expression_of(number)
            if not expression.free_symbols <= self._sources.keys():
                self._sources.setdefault(expression, source)

    def of(self, number: Any) -> Any:
        """The traced number as a Value, or as a Python number if it is constant."""
        if isinstance(number, torch.SymInt) and (fixed := private.fixed_size(number)) is not None:
            return fixed
        value = self.evaluate(private.expression_of(number))
        if not isinstance(value, Value):
            return value
        return value.to(type_of(number)).shown_as(number)

    def evaluate(self, expression: Any) -> Any:
        # Literals are not cached, since some releases of sympy take 2 and 2.0 to be equal.
        if expression.is_Atom and not expression.is_Symbol:
            return _literal(expression)
        if expression not in self._known:
            source = self._sources.get(expression)
            self._known[expression] = source() if source else self._compute(expression)
        return self._known[expression]

    def _compute(self, expression: Any) -> Any:
        kind = type(expression).__name__
        if expression.is_Symbol:
            raise UnknownNumberError("forward computes with a size that no tensor's shape shows")
        if kind == "Piecewise":
            *cases, (result, _) = (map(self.evaluate, case.args) for case in expression.args)
            for value, condition in reversed(cases):
                dtype = torch.promote_types(type_of(value), type_of(result))
                result = self._graph.tensor(condition, _BOOL).where(value, result, dtype)
            return result
        is_reciprocal = kind == "Pow" and expression.args[1].is_negative
        if kind not in _OPERATIONS or is_reciprocal:
            name = kind.removeprefix("OpaqueUnaryFn_")
            raise CaptureError(f"forward applies {name}() to a size or to a tensor's value")
        apply = functools.partial(self._apply, *_OPERATIONS[kind])
        terms = list(map(self.evaluate, expression.args))
        result = functools.reduce(apply, terms) if len(terms) > 1 else apply(*terms)
        if kind in _GROWING and result.dtype == _INT and self._bits(expression) > 63:
            rough = functools.reduce(
                functools.partial(self._apply, _OPERATIONS[kind][0], _FLOAT),
                [self._graph.tensor(term, _FLOAT) for term in terms],
            )
            (rough.apply("Abs") < 2.0**63).assume("an integer of Python's needs over 64 bits")
        return result

    def _bits(self, expression: Any) -> float:
        """The most bits that an integer expression can be expected to need."""
        if expression.is_Atom:
            if expression.is_Integer:
                return int(expression).bit_length()
            return 63 if expression in self._from_data else _BITS_OF_A_SIZE
        kind, bits = type(expression).__name__, list(map(self._bits, expression.args))
        if kind in ("Pow", "PowByNatural"):
            return bits[0] * int(expression.args[1]) if expression.args[1].is_Integer else math.inf
        return sum(bits) if kind == "Mul" else max(bits) + (kind == "Add") * len(bits) / 2

    def _apply(self, name: str, dtype: torch.dtype | None, *terms: Any) -> Value:
        dtype = dtype or (_FLOAT if _FLOAT in map(type_of, terms) else _INT)
        return lower_scalar(self._graph, name, list(terms), dtype)


def _literal(atom: Any) -> bool | int | float:
    if atom.is_Boolean:
        return bool(atom)
    if atom.is_Rational and not atom.is_Integer:
        raise CaptureError("forward computes with a fraction of a size")
    return int(atom) if atom.is_Integer else float(atom)
