"""Reading and writing by index, including indices whose number depends on data."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .._errors import NeedsPythonError
from .graph import Operand, Size, Value
from .movement import product
from .table import Call, decline_unless, lowers


def not_negative(indices: Value, name: str, *, is_index: bool = True) -> Value:
    """ONNX counts a negative index from the end, where these torch operators refuse it."""
    (indices >= 0).require(f"{name}: index out of range", is_index=is_index)
    return indices.to(torch.int64)


def refuse_sparse_gradient(table: Value, is_sparse: bool) -> None:
    if is_sparse and table.requires_grad:
        raise NeedsPythonError("a lookup has sparse gradients")


@lowers("embedding")
def _embedding(
    c: Call, table: Value, indices: Value, padding: int, by_frequency: bool, is_sparse: bool
) -> Value:
    refuse_sparse_gradient(table, is_sparse)
    decline_unless(not by_frequency)
    rows = table.apply("Gather", not_negative(indices, "embedding"))
    if padding < 0 or not table.requires_grad:
        return rows
    return indices.equals(padding).unsqueeze(-1).where(rows.detach(), rows)


@lowers("index_select")
def _index_select(c: Call, x: Value, dim: int, indices: Value) -> Value:
    decline_unless(x.rank)
    return x.apply("Gather", not_negative(indices, "index_select").flatten(), axis=dim)


@lowers("index_add")
def _index_add(c: Call, x: Value, dim: int, indices: Value, source: Value, alpha: Operand) -> Value:
    decline_unless(x.rank and source.rank and x.dtype != torch.bool)
    checked = not_negative(indices, "index_add").flatten()
    return x.apply("ortt::IndexPut", checked, source * alpha, axis=dim, accumulate=1)


@lowers("index_copy")
def _index_copy(c: Call, x: Value, dim: int, indices: Value, source: Value) -> Value:
    decline_unless(x.rank and source.rank)
    return x.apply(
        "ortt::IndexPut", not_negative(indices, "index_copy").flatten(), source, axis=dim
    )


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(c: Call, x: Value, dim: int, indices: Value, fill: Operand) -> Value:
    decline_unless(x.rank)
    unmarked = c.graph.full([x.size(dim)], False, torch.bool)
    marks = unmarked.apply(
        "ortt::IndexPut", indices, c.graph.full(indices.shape(), True, torch.bool)
    )
    return marks.unsqueeze(*range(1, x.rank - x.axis(dim))).where(fill, x, c.dtype)


lowers("take")(lambda c, x, indices: x.flatten().apply("Gather", indices))


@lowers("masked_scatter")
def _masked_scatter(c: Call, x: Value, mask: Value, source: Value) -> Value:
    spread = mask.expand(x.shape())
    places = spread.flatten().apply("NonZero", dtype=torch.int64).squeeze(0)
    taken = source.flatten().apply("Gather", c.graph.arange(places.count()))
    flat = x.expand(spread.shape()).flatten()
    return flat.apply("ortt::IndexPut", places, taken).reshape(spread.shape())


@lowers("gather")
def _gather(c: Call, x: Value, dim: int, indices: Value, is_sparse: bool) -> Value:
    refuse_sparse_gradient(x, is_sparse)
    decline_unless(x.rank == indices.rank > 0)
    return x.apply("GatherElements", not_negative(indices, "gather", is_index=False), axis=dim)


@lowers("scatter.src", "scatter.value")
def _scatter(
    c: Call, x: Value, dim: int, indices: Value, source: Operand, reduction: str = "none"
) -> Value:
    decline_unless(x.rank == indices.rank > 0)
    if isinstance(source, Value) and source.reference:
        updates = source.apply("Slice", c.graph.integers([0] * x.rank), indices.shape())
    else:
        updates = c.graph.full(indices.shape(), source, x.dtype)
    checked = not_negative(indices, "scatter", is_index=False)
    return x.apply("ScatterElements", checked, updates, axis=dim, reduction=reduction)


lowers("scatter_add")(
    lambda c, x, dim, indices, source: _scatter(c, x, dim, indices, source, "add")
)


@lowers("scatter_reduce.two")
def _scatter_reduce(
    c: Call, x: Value, dim: int, indices: Value, source: Value, how: str, includes_self: bool
) -> Value:
    decline_unless(x.dtype != torch.bool and x.rank == indices.rank > 0)
    reduction = {"sum": "add", "mean": "add", "prod": "mul"}.get(how, how[1:])

    def scatter(into: Value, updates: Operand, reduction: str) -> Value:
        return _scatter(c, into.shown_as(x.example), dim, indices, updates, reduction)

    if how in ("amax", "amin") and not includes_self:
        return _extremum_of_updates(c, x, dim, indices, source, reduction)
    start = x if includes_self else scatter(x, int(how == "prod"), "none")
    result = scatter(start, source, reduction)
    if how != "mean":
        return result
    counts = scatter(c.graph.full(x.shape(), int(includes_self), x.dtype), 1, "add").maximum(1)
    return result / counts if x.dtype.is_floating_point else result // counts


def _extremum_of_updates(
    c: Call, x: Value, dim: int, indices: Value, source: Value, reduction: str
) -> Value:
    places = not_negative(indices, "scatter", is_index=False)
    updates = source.apply("Slice", c.graph.integers([0] * x.rank), indices.shape())

    def scatter(into: Value, values: Value, reduction: str) -> Value:
        return into.apply("ScatterElements", places, values, axis=dim, reduction=reduction)

    result = scatter(scatter(x.detach(), updates.detach(), "none"), updates.detach(), reduction)
    if not (x.requires_grad or source.requires_grad):
        return result
    # Ties share the gradient. torch counts a replaced element among the ties, and drops its share.
    is_winner = updates.equals(result.apply("GatherElements", places, axis=dim))
    ties = scatter(x.equals(result).to(x.dtype), is_winner.to(x.dtype), "add")
    kept = scatter(x, c.graph.full(indices.shape(), 0, x.dtype), "none")
    return result.apply(
        "ortt::WithGradientOf", scatter(kept, is_winner.where(updates, 0), "add") / ties
    )


@lowers("one_hot")
def _one_hot(c: Call, labels: Value, count: Size) -> Value:
    if count == -1:
        count = labels.reduce("ReduceMax") + 1
    (labels >= 0).require("Class values must be non-negative.")
    (labels < count).require("Class values must be smaller than num_classes.")
    return labels.unsqueeze(-1).equals(c.graph.arange(count))


def _coordinates(mask: Value) -> list[Value]:
    found = mask.apply("NonZero", dtype=torch.int64)
    return [found.slice(0, axis, axis + 1).squeeze(0) for axis in range(mask.rank)]


@lowers("nonzero")
def _nonzero(c: Call, x: Value) -> Value:
    return x.apply("NonZero", dtype=torch.int64).permute([1, 0])


@lowers("nonzero_numpy", "where")
def _nonzero_by_axis(c: Call, x: Value) -> list[Value]:
    decline_unless(x.rank)
    return _coordinates(x)


@lowers("masked_select")
def _masked_select(c: Call, x: Value, mask: Value) -> Value:
    spread = mask.expand(x.shape())
    positions = spread.flatten().apply("NonZero", dtype=torch.int64).squeeze(0)
    return x.expand(spread.shape()).flatten().apply("Gather", positions)


class _Advanced:
    """NumPy's advanced indexing, as one index along one axis that merges the indexed ones."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        sizes = x.sizes()
        by_axis: dict[int, Value] = {}
        axis = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                decline_unless(index.rank)
                fits = index.shape().equals(x.graph.integers(sizes[axis : axis + index.rank]))
                fits.require(
                    "The shape of the mask does not match the indexed tensor", is_index=True
                )
                by_axis |= dict(enumerate(_coordinates(index), axis))
                axis += index.rank
                continue
            if index is not None:
                by_axis[axis] = index.to(torch.int64)
            axis += 1
        axes = list(by_axis)
        others = [a for a in range(x.rank) if a not in by_axis]
        # Indexed axes that are not adjacent come first in the result.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self._order = [*others[: self.axis], *axes, *others[self.axis :]]
        self._sizes = [sizes[a] for a in self._order]
        self.before, self.after = self._sizes[: self.axis], self._sizes[self.axis + len(axes) :]
        merged = product([sizes[a] for a in axes])
        self.merged = x.permute(self._order).reshape([*self.before, merged, *self.after])
        self.index = by_axis[axes[0]]
        if len(axes) > 1:
            terms = (
                _wrapped(by_axis[a], sizes[a]) * product([sizes[b] for b in axes if b > a])
                for a in axes
            )
            self.index = functools.reduce(operator.add, terms)

    def unmerge(self, merged: Value) -> Value:
        return merged.reshape(self._sizes).permute(
            [self._order.index(a) for a in range(len(self._order))]
        )


def _wrapped(index: Value, size: Size) -> Value:
    ((index < size) & (index + size >= 0)).require("an index is out of bounds", is_index=True)
    return (index < 0).where(index + size, index)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    form = _Advanced(x, indices)
    return form.merged.apply("Gather", form.index, axis=form.axis)


@lowers("index_put")
def _index_put(
    c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool, *_: Any
) -> Value:
    form = _Advanced(x, indices)
    graph = c.graph
    shape = graph.concat(
        [graph.integers(form.before), form.index.shape(), graph.integers(form.after)], 0
    )
    updates = c.promoted(values).expand(shape).reshape(shape)
    return form.unmerge(
        form.merged.apply(
            "ortt::IndexPut", form.index, updates, axis=form.axis, accumulate=int(accumulate)
        )
    )
