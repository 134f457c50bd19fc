"""Sums, statistics, extrema and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .graph import Size, Value
from .table import Call, decline_unless, lowers

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """The axes to reduce. If `dims` is empty or None, that is all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [x.axis(dim) for dim in listed] if x.rank else []


def _reduction(op: str, whole: Sequence[str], partial: Sequence[str]) -> None:
    @lowers(*partial)
    def rule(c: Call, x: Value, dims: Dims, keep: bool, *_: Any) -> Value:
        axes = _axes(x, dims)
        if op in ("ReduceMax", "ReduceMin"):
            _require_elements(x, axes)
        return c.promoted(x).reduce(op, axes, keep)

    lowers(*whole)(lambda c, x, *_: rule(c, x, None, False))


def _require_elements(x: Value, axes: Sequence[int]) -> None:
    for size in map(x.size, axes):
        decline_unless(size != 0)
        if isinstance(size, Value):
            (size > 0).require("an extremum needs at least one element")


_reduction("ReduceSum", ["sum"], ["sum.dim_IntList"])
_reduction("ReduceMean", ["mean"], ["mean.dim"])
_reduction("ReduceProd", ["prod"], ["prod.dim_int"])
_reduction("ReduceMax", ["max"], ["amax"])
_reduction("ReduceMin", ["min"], ["amin"])


@lowers("nansum")
def _nansum(c: Call, x: Value, dims: Dims, keep: bool, *_: Any) -> Value:
    terms = x.equals(x).where(x, 0)
    if x.requires_grad:  # torch multiplies the gradient by the mask, so an infinite one gives NaN.
        terms = terms.detach().apply("ortt::WithGradientOf", x * x.equals(x))
    return c.promoted(terms).reduce("ReduceSum", _axes(x, dims), keep)


@lowers("count_nonzero", "count_nonzero.dim_IntList")
def _count_nonzero(c: Call, x: Value, dims: Dims) -> Value:
    return c.promoted(x.to(torch.bool)).reduce("ReduceSum", _axes(x, dims))


def _quantifier(name: str, op: str) -> None:
    @lowers(name, f"{name}.dim", f"{name}.dims", f"_is_{name}_true")
    def rule(c: Call, x: Value, dims: Dims = None, keep: bool = False) -> Value:
        return x.to(torch.bool).reduce(op, [] if dims == [] else _axes(x, dims), keep)


_quantifier("any", "ReduceMax")
_quantifier("all", "ReduceMin")


def _extremum(name: str, op: str) -> None:
    @lowers(f"arg{name}")
    def index(c: Call, x: Value, dim: int | None, keep: bool) -> Value:
        if dim is None or x.rank == 0:
            return x.flatten().apply(op, dtype=torch.int64).reshape([1] * c.result.dim())
        return x.apply(op, axis=dim, keepdims=int(keep), dtype=torch.int64)

    # The whole gradient goes to the element whose index is returned, even among ties.
    @lowers(f"{name}.dim")
    def with_index(c: Call, x: Value, dim: int, keep: bool) -> list[Value]:
        decline_unless(x.rank)
        indices = index(c, x, dim, keep=True)
        pair = [x.apply("GatherElements", indices, axis=dim), indices]
        return pair if keep else [part.squeeze(dim) for part in pair]


_extremum("max", "ArgMax")
_extremum("min", "ArgMin")


def moments(x: Value, axes: Sequence[int]) -> list[Value]:
    return x.graph.ops("ortt::Moments", [x, x.graph.integers(axes)], [x.dtype] * 2)


def unbiased(variance: Value, x: Value, correction: float = 1) -> Value:
    count = x.count().to(torch.float64) / variance.count()
    return variance * (count / (count - correction).maximum(0))


@lowers("var.correction")
def _var(c: Call, x: Value, dims: Dims, correction: float | None, keep: bool) -> Value:
    axes = _axes(x, dims)
    variance = unbiased(moments(x, axes)[1], x, 1 if correction is None else correction)
    return variance if keep else variance.squeeze(*axes)


def _root(x: Value) -> Value:
    """A square root whose gradient at 0 is zero, as in torch's norms and standard deviations."""
    is_zero = x.equals(0)
    return is_zero.where(0, is_zero.where(1, x).apply("Sqrt"))


@lowers("std.correction")
def _std(c: Call, x: Value, dims: Dims, correction: float | None, keep: bool) -> Value:
    return _root(_var(c, x, dims, correction, keep))


@lowers("var_mean.correction")
def _var_mean(c: Call, x: Value, dims: Dims, correction: float | None, keep: bool) -> list[Value]:
    return [_var(c, x, dims, correction, keep), x.reduce("ReduceMean", _axes(x, dims), keep)]


@lowers("std_mean.correction")
def _std_mean(c: Call, x: Value, dims: Dims, correction: float | None, keep: bool) -> list[Value]:
    variance, mean = _var_mean(c, x, dims, correction, keep)
    return [_root(variance), mean]


def norm(x: Value, order: float, axes: Sequence[int], keep: bool = False) -> Value:
    if order == 2:
        return _root((x**2).reduce("ReduceSum", axes, keep))
    if math.isinf(order):
        return x.apply("Abs").reduce("ReduceMax" if order > 0 else "ReduceMin", axes, keep)
    decline_unless(order >= 1)
    total = (x.apply("Abs") ** order).reduce("ReduceSum", axes, keep)
    if order == 1:
        return total
    return total.equals(0).where(0, total.equals(0).where(1, total) ** (1 / order))


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim")
def _norm(c: Call, x: Value, order: float | None, dims: Dims, keep: bool, *_: Any) -> Value:
    order = 2 if order is None else order
    if math.isinf(order):
        _require_elements(x, _axes(x, dims))
    return norm(c.promoted(x), order, _axes(x, dims), keep)


@lowers("dist")
def _dist(c: Call, a: Value, b: Value, order: float) -> Value:
    return norm((c.promoted(a) - b).flatten(), order, [0])


@lowers("cdist")
def _cdist(c: Call, a: Value, b: Value, order: float, mode: int | None) -> Value:
    """Like torch, this computes Euclidean distances between many points by a matrix product."""
    are_many = any((private.size_hint(x.example.shape[-2]) or math.inf) > 25 for x in (a, b))
    if order == 2 and (mode == 1 or (not mode and are_many)):
        columns = b.permute([*range(b.rank - 2), b.rank - 1, b.rank - 2])
        lengths = (a**2).reduce("ReduceSum", [-1], True) + (columns**2).reduce(
            "ReduceSum", [-2], True
        )
        return _root((lengths - 2 * (a @ columns)).apply("Relu"))
    _require_elements(a, [-1])
    return norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1])


@lowers("logsumexp")
def _logsumexp(c: Call, x: Value, dims: Dims, keep: bool) -> Value:
    axes, real = _axes(x, dims), c.promoted(x)
    largest = real.detach().reduce("ReduceMax", axes, keep=True)
    shift = (largest.apply("Abs") < float("inf")).where(largest, 0)
    result = (real - shift).apply("Exp").reduce("ReduceSum", axes, keep=True).apply("Log") + shift
    return result if keep else result.squeeze(*axes)


@lowers("cumsum")
def _cumsum(c: Call, x: Value, dim: int, *_: Any) -> Value:
    decline_unless(x.rank)
    return c.promoted(x).apply("CumSum", c.graph.tensor(dim, torch.int64))


@lowers("cumprod")
def _cumprod(c: Call, x: Value, dim: int, *_: Any) -> Value:
    decline_unless(x.rank and c.dtype != torch.bool)
    return c.promoted(x).apply("CumProd", c.graph.tensor(dim, torch.int64), since=26)


@lowers("logcumsumexp")
def _logcumsumexp(c: Call, x: Value, dim: int) -> Value:
    decline_unless(x.rank)
    return x.apply("LogCumSumExp", axis=dim, since=29)


@lowers("topk")
def _topk(c: Call, x: Value, k: Size, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    decline_unless(x.rank)
    options = {"axis": dim, "largest": int(largest), "sorted": int(is_sorted)}
    inputs = [x, c.graph.integers([k])]
    return c.graph.ops("ortt::UnstableTopK", inputs, [x.dtype, torch.int64], **options)


@lowers("sort.stable")
def _sort(c: Call, x: Value, is_stable: bool | None, dim: int, descending: bool) -> list[Value]:
    decline_unless(x.rank)
    op, inputs = (
        ("TopK", [x, c.graph.integers([x.size(dim)])]) if is_stable else ("ortt::UnstableTopK", [x])
    )
    return c.graph.ops(op, inputs, [x.dtype, torch.int64], axis=dim, largest=int(descending))


lowers("sort")(lambda c, x, dim, descending: _sort(c, x, False, dim, descending))


def _softmax(op: str, *names: str) -> None:
    @lowers(*names)
    def rule(c: Call, x: Value, dim: int, *_: Any) -> Value:
        decline_unless(x.rank)
        return c.promoted(x).apply(op, axis=dim)


@lowers("_safe_softmax")
def safe_softmax(c: Call, x: Value, dim: int, *_: Any) -> Value:
    """A softmax that gives zeros in a row whose scores are all masked."""
    decline_unless(x.example is None or x.rank)
    is_blind = x.detach().reduce("ReduceMax", [dim], keep=True).equals(-math.inf)
    return is_blind.where(0, is_blind.where(0, c.promoted(x)).apply("Softmax", axis=dim))


_softmax("Softmax", "softmax.int", "_softmax")
_softmax("LogSoftmax", "log_softmax.int", "_log_softmax")
