"""Turns what a trace assumed about its inputs' sizes into checks in the graph."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._errors import CaptureError
from .._lowering.graph import Graph, Value
from .._lowering.scalars import lower_scalar

_SIZE = re.compile(r"L\['t(\d+)'\]\.size\(\)\[(\d+)\]")
# The runtime takes any layout, and declared shapes fix the rank.
_ABOUT_LAYOUT = re.compile(r"\.(stride|storage_offset|ndimension)\(\)")
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.USub: "neg",
    ast.Not: "not_",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and_",
    ast.Or: "or_",
}
_FUNCTIONS = {"max": "sym_max", "min": "sym_min", "float": "sym_float", "int": "sym_int"}


def add_size_checks(graph: Graph, guards: Sequence[str], inputs: Sequence[Value]) -> None:
    for condition in _conjuncts(ast.parse(guard, mode="eval").body for guard in guards):
        text = ast.unparse(condition)
        if _ABOUT_LAYOUT.search(text) or not _SIZE.search(text):
            continue
        graph.node_name = "assumption"
        readable = _SIZE.sub(lambda size: f"{inputs[int(size[1])].name}.shape[{size[2]}]", text)
        message = f"the model was exported for sizes where {readable}"
        _Evaluator(graph, inputs)(condition).require(message)


def _conjuncts(conditions: Iterable[ast.expr]) -> Iterator[ast.expr]:
    for condition in conditions:
        match condition:
            case ast.BoolOp(ast.And(), parts):
                yield from _conjuncts(parts)
            case _:
                yield condition


class _Evaluator:
    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        self.graph = graph
        self.inputs = inputs

    def __call__(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript() if size := _SIZE.fullmatch(ast.unparse(node)):
                return self.inputs[int(size[1])].size(int(size[2]))
            case ast.UnaryOp(op, operand):
                return self._apply(_OPERATORS.get(type(op), ""), self(operand))
            case ast.BinOp(left, op, right):
                return self._apply(_OPERATORS.get(type(op), ""), self(left), self(right))
            case ast.BoolOp(op, values):
                return self._chain(_OPERATORS[type(op)])(map(self, values))
            case ast.Compare(left, ops, others):
                terms = [self(left), *map(self, others)]
                tests = zip(ops, terms, terms[1:], strict=False)
                return self._chain("and_")(
                    self._apply(_OPERATORS[type(o)], a, b) for o, a, b in tests
                )
            case ast.Call(function, arguments):
                name = ast.unparse(function).rpartition(".")[2]
                name, terms = _FUNCTIONS.get(name, name), list(map(self, arguments))
                return self._chain(name)(terms) if len(terms) > 1 else self._apply(name, *terms)
        raise CaptureError(f"forward assumes {ast.unparse(node)}, which a model cannot check")

    def _chain(self, name: str) -> Callable[[Any], Any]:
        return functools.partial(functools.reduce, functools.partial(self._apply, name))

    def _apply(self, name: str, *terms: Any) -> Value:
        is_float = any(
            isinstance(t, float) or getattr(t, "dtype", None) == torch.float64 for t in terms
        )
        dtype = torch.float64 if name in ("truediv", "sym_float") or is_float else torch.int64
        if name in ("floor", "ceil", "trunc", "round", "sym_int"):
            dtype = torch.int64
        if name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_"):
            dtype = torch.bool
        return lower_scalar(self.graph, name, list(terms), dtype)
