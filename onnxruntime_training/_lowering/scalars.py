"""Python arithmetic on traced sizes, and on numbers read out of tensors."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .._errors import CaptureError
from .graph import Graph, Value

_TYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


def _rounded(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op) if x.dtype.is_floating_point else x


_RULES: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "mod", "floordiv", "neg", "pow")
    },
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "and_", "or_")},
    "truediv": lambda a, b: a.to(torch.float64) / b,
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: ~a.equals(b),
    "abs": lambda x: x.apply("Abs"),
    "floor": _rounded("Floor"),
    "ceil": _rounded("Ceil"),
    "round": _rounded("Round"),
    **dict.fromkeys(("trunc", "sym_int", "sym_float", "pos"), lambda x: x),
    **dict.fromkeys(("sym_not", "not_"), operator.invert),
    **dict.fromkeys(("sym_sqrt", "_sym_sqrt"), lambda x: x.to(torch.float64).apply("Sqrt")),
    "sym_max": lambda a, b: a.maximum(b),
    "sym_min": lambda a, b: a.minimum(b),
}


def type_of(number: object) -> torch.dtype:
    return number.dtype if isinstance(number, Value) else _TYPES[type(number)]


def lower_scalar(graph: Graph, name: str, arguments: list[Any], dtype: torch.dtype) -> Value:
    if name not in _RULES or (name == "round" and len(arguments) > 1):
        raise CaptureError(f"forward applies {name}() to a size or to a tensor's value")
    common = functools.reduce(torch.promote_types, map(type_of, arguments))
    if name == "pow" or (name in ("add", "sub", "mul") and common == torch.bool):
        common = torch.promote_types(common, dtype)
    return _RULES[name](*(graph.tensor(x, common) for x in arguments)).to(dtype)
