"""Operators whose elements are grouped by data: runs, bags, bins and experts."""

import torch

from .graph import Size, Value
from .indexing import not_negative, refuse_sparse_gradient
from .table import Call, decline_unless, lowers

_SUM, _MEAN, _MAX = range(3)


def _tally(places: Value, count: Size, amounts: Value) -> Value:
    """The sum of the amounts at each of `count` places."""
    zeros = places.graph.full([count], 0, amounts.dtype)
    return zeros.apply("ortt::IndexPut", places, amounts, accumulate=1)


def _ones(like: Value) -> Value:
    return like.graph.full(like.shape(), 1, torch.int64)


def _running_total(counts: Value, *, is_exclusive: bool = False) -> Value:
    axis = counts.graph.tensor(0, torch.int64)
    return counts.apply("CumSum", axis, exclusive=int(is_exclusive))


def _run_numbers(starts: Value, total: Size) -> Value:
    """For each of `total` places, which run it is in, given where each run starts."""
    return _running_total(_tally(starts, total + 1, _ones(starts))).slice(0, 0, -1) - 1


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(c: Call, repeats: Value, size: "Size | None") -> Value:
    counts = not_negative(repeats, "repeat_interleave", is_index=False)
    total = counts.reduce("ReduceSum")
    if size is not None:
        total.equals(size).require("output_size is not the sum of the repeats")
    return _run_numbers(_running_total(counts, is_exclusive=True), total if size is None else size)


@lowers("bincount")
def _bincount(c: Call, x: Value, weights: Value | None, least: Size) -> Value:
    decline_unless(x.rank == 1 and not x.dtype.is_floating_point and x.dtype != torch.bool)
    decline_unless(weights is None or not weights.requires_grad)
    places = not_negative(x, "bincount", is_index=False)
    count = c.graph.concat([places + 1, c.graph.integers([least])], 0).reduce("ReduceMax")
    return _tally(places, count, _ones(x) if weights is None else c.promoted(weights))


@lowers("histc")
def _histc(c: Call, x: Value, bins: int, low: float, high: float) -> Value:
    decline_unless(low < high and not x.requires_grad)
    flat = x.flatten()
    is_inside = (flat >= low) & (flat <= high)
    ends = [c.graph.tensor(end, x.dtype) for end in (low, high)]
    scaled = is_inside.where(flat - ends[0], 0) * bins / (ends[1] - ends[0])
    return _tally(scaled.to(torch.int64).minimum(bins - 1), bins, is_inside.to(torch.int64))


@lowers("embedding_bag.padding_idx")
def _embedding_bag(
    c: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Value | None,
    has_end: bool,
    padding: int | None,
) -> list[Value]:
    refuse_sparse_gradient(table, is_sparse)
    decline_unless(indices.rank == 1 and not by_frequency)
    graph, total = c.graph, indices.size(0)
    starts, end = offsets.to(torch.int64), graph.integers([total])
    if has_end:
        starts.slice(0, -1).equals(end).assume("the last offset is not the number of indices")
        starts = starts.slice(0, 0, -1)
    sizes = graph.concat([starts.slice(0, 1), end], 0) - starts
    ((sizes >= 0) & starts.slice(0, 0, 1).equals(0)).require("the offsets must rise from 0")
    count, bags = starts.size(0), _run_numbers(starts, total)
    if padding is not None:  # The padding index goes into an extra bag, which is dropped.
        bags = indices.equals(padding % table.size(0)).where(count, bags)
        sizes = _tally(bags, count + 1, _ones(bags)).slice(0, 0, -1)
    rows = table.apply("Gather", not_negative(indices, "embedding_bag", is_index=False))
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    zeros = graph.full([count + 1, table.size(1)], 0, c.dtype)
    if mode == _MAX:
        result = _first_largest(rows, bags, zeros)
    else:
        result = zeros.apply("ortt::IndexPut", bags, rows, accumulate=1)
    result = result.slice(0, 0, -1)
    # The other three are the private bookkeeping of torch's backward.
    return [result / sizes.maximum(1).unsqueeze(1) if mode == _MEAN else result, bags, sizes, sizes]


def _first_largest(rows: Value, bags: Value, empty: Value) -> Value:
    """The maximum of each bag. Among ties, the whole gradient goes to the first."""
    graph, total, fixed = rows.graph, rows.size(0), rows.detach()
    owners = bags.unsqueeze(1).expand(rows.shape())
    largest = (empty - torch.inf).apply("ScatterElements", owners, fixed, reduction="max")
    fixed.equals(fixed).assume("a row of a bag holds a NaN")
    places = fixed.equals(largest.apply("Gather", bags)).where(
        graph.arange(total).unsqueeze(1), total
    )
    nowhere = graph.full(empty.shape(), total, torch.int64)
    first = nowhere.apply("ScatterElements", owners, places, reduction="min")
    return graph.concat([rows, empty.slice(0, 0, 1)], 0).apply("GatherElements", first)


# transformers defines the last of these operators, for the types that torch cannot trace.
@lowers("_grouped_mm", "ortt::grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_product(
    c: Call, x: Value, weights: Value, ends: Value | None, bias: Value | None = None, *_: object
) -> Value:
    # We have no GPU kernel for this, and torch's kernel avoids a copy to the host.
    decline_unless((x.rank, weights.rank) == (2, 3) and bias is None and x.example.is_cpu)
    decline_unless(ends is not None)
    return x.apply("ortt::RaggedMatMul", weights, ends.to(torch.int64))  # type: ignore[union-attr]
