"""Views, copies, conversions and padding."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._element_types import HALVES
from .graph import END, Operand, Size, Value
from .table import Call, decline_unless, lowers


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


lowers("sym_size.int")(lambda c, x, dim: x.size(dim))
lowers("sym_numel")(lambda c, x: x.count())
lowers("item", "_local_scalar_dense")(lambda c, x: x.detach().reshape([]))
lowers("alias")(lambda c, x: x.apply("Identity"))
lowers("detach")(lambda c, x: x.detach())
lowers("clone", "lift_fresh_copy")(lambda c, x, *_: x.apply("ortt::Clone"))
lowers("view", "reshape", "_unsafe_view")(lambda c, x, shape: x.reshape(shape))
lowers("view_as", "reshape_as")(lambda c, x, other: x.reshape(other.shape()))
lowers("expand_as")(lambda c, x, other: x.expand(other.shape()))
lowers("unsqueeze")(lambda c, x, dim: x.unsqueeze(dim))
lowers("permute")(lambda c, x, order: x.permute([x.axis(dim) for dim in order]))
lowers("t", "numpy_T")(lambda c, x: x.permute(range(x.rank)[::-1]))
lowers("flip")(lambda c, x, dims: functools.reduce(Value.flip, dims if x.rank else (), x))
lowers("copy")(lambda c, x, source, *_: _replacing(x, c.promoted(source)))
lowers("fill.Scalar", "fill.Tensor")(lambda c, x, fill: _replacing(x, c.promoted(fill)))
lowers("zero")(lambda c, x: _replacing(x, c.promoted(0)))


def _replacing(old: Value, new: Value) -> Value:
    """`new` in the shape of `old`. The overwritten tensor still gets a gradient, of zeros."""
    new = new.apply("ortt::Clone").expand(old.shape())
    return old.graph.tensor(True, torch.bool).where(new, old) if old.requires_grad else new


@lowers(
    *("to.dtype", "to.dtype_layout", "to.device", "to.other", "_to_copy", "type_as", "contiguous"),
    *("lift_fresh", "resolve_conj", "resolve_neg"),
)
def _convert(c: Call, x: Value, *_: Any) -> Value:
    if private.share_storage(x.example, c.result):
        return x
    if x.example.is_cuda and x.example.dtype in HALVES and c.result.dtype == torch.float32:
        # Backward saves the copy. A GPU's kernels read halves, so the copy need be no wider.
        half: Value = x.reference.read()
        return half.apply("ortt::Clone").to(c.dtype)
    return x.apply("ortt::Clone") if c.dtype == x.dtype else x.to(c.dtype)


lowers("_assert_tensor_metadata")(lambda *_: None)


@lowers("sym_constrain_range_for_size", "sym_constrain_range")
def _constrain(c: Call, number: Size, least: int | None, most: int | None) -> None:
    value = c.graph.tensor(number, torch.int64)
    is_within = (value >= (-END if least is None else least)) & (
        value <= (END if most is None else most)
    )
    is_within.assume("a number is outside the range that forward declares for it")


@lowers("_assert_scalar")
def _assume(c: Call, condition: Operand, message: str) -> None:
    c.graph.tensor(condition, torch.bool).assume(message)


@lowers("_assert_async.msg", "_assert_async")
def _assert(c: Call, condition: Operand, message: str = "an assertion in forward failed") -> None:
    c.graph.tensor(condition, torch.bool).require(message)


@lowers("expand")
def _expand(c: Call, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    return x.expand([1 if size == -1 else size for size in shape])


@lowers("transpose.int")
def _transpose(c: Call, x: Value, first: int, second: int) -> Value:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@lowers("flatten.using_ints")
def _flatten(c: Call, x: Value, first: int, last: int) -> Value:
    sizes, first, end = x.sizes(), x.axis(first), x.axis(last) + 1
    return x.reshape([*sizes[:first], product(sizes[first:end]), *sizes[end:]])


@lowers("unflatten.int")
def _unflatten(c: Call, x: Value, dim: int, parts: Sequence[Size]) -> Value:
    sizes, axis = x.sizes(), x.axis(dim)
    known = product([part for part in parts if part != -1])
    parts = [
        c.graph.tensor(sizes[axis], torch.int64) // known if part == -1 else part for part in parts
    ]
    return x.reshape([*sizes[:axis], *parts, *sizes[axis + 1 :]])


@lowers("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(c: Call, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    shape = x.example.shape
    asked = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [x.axis(dim) for dim in asked if x.rank and private.size_hint(shape[dim]) == 1]
    for dim in asked if x.rank else ():
        size = x.size(dim)
        # The trace assumed that a size which depends on data is never 1.
        if isinstance(size, Value) and private.size_hint(shape[dim]) is None:
            (~size.equals(1)).assume(
                "squeeze() met a data-dependent size of 1, which changes the rank"
            )
    return x.squeeze(*axes)


@lowers("slice.Tensor")
def _slice(
    c: Call, x: Value, dim: int, start: "Size | None", end: "Size | None", step: Size
) -> Value:
    return x.slice(dim, 0 if start is None else start, END if end is None else end, step)


@lowers("select.int")
def _select(c: Call, x: Value, dim: int, index: Size) -> Value:
    size = c.graph.tensor(x.size(dim), torch.int64)
    if isinstance(index, Value) or private.size_hint(x.example.shape[dim]) is None:
        ((size > index) & (-size <= index)).require("select(): index out of range", is_index=True)
    end = (
        (index.equals(-1).where(END, index + 1)) if isinstance(index, Value) else (index + 1 or END)
    )
    return x.slice(dim, index, end).squeeze(dim)


@lowers("unbind.int")
def _unbind(c: Call, x: Value, dim: int) -> list[Value]:
    return [_select(c, x, dim, index) for index in range(len(c.result))]


@lowers("split_with_sizes", "split.sizes", "unsafe_split_with_sizes")
def _split_with_sizes(c: Call, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [x.slice(dim, start, end) for start, end in itertools.pairwise(bounds)]


@lowers("split.Tensor", "unsafe_split.Tensor")
def _split(c: Call, x: Value, size: Size, dim: int) -> list[Value]:
    return _split_with_sizes(c, x, [size] * len(c.result), dim)


@lowers("chunk", "unsafe_chunk")
def _chunk(c: Call, x: Value, count: int, dim: int) -> list[Value]:
    return _split(c, x, (x.size(dim) + (count - 1)) // count, dim)


@lowers("cat", "concat", "concatenate")
def _cat(c: Call, parts: Sequence[Value], dim: int) -> Value:
    # torch allows an empty vector among tensors of any rank.
    kept = [c.promoted(part) for part in parts if part.rank == c.result.dim()]
    return c.graph.concat(kept, dim)


@lowers("stack")
def _stack(c: Call, parts: Sequence[Value], dim: int) -> Value:
    return c.graph.concat([c.promoted(part).unsqueeze(dim) for part in parts], dim)


@lowers("repeat")
def _repeat(c: Call, x: Value, counts: Sequence[Size]) -> Value:
    pairs = list(zip(counts, [1] * (len(counts) - x.rank) + x.sizes(), strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand(
        [n for pair in pairs for n in pair]
    )
    return spread.reshape([count * size for count, size in pairs])


@lowers("roll")
def _roll(c: Call, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    result = x if dims and x.rank else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = c.graph.tensor(x.size(dim) if dims and x.rank else x.count(), torch.int64)
        cut = size - shift % size.maximum(1)
        result = c.graph.concat([result.slice(dim, cut), result.slice(dim, 0, cut)], dim)
    return result.reshape(x.shape())


@lowers("rot90")
def _rot90(c: Call, x: Value, turns: int, dims: Sequence[int]) -> Value:
    first, second = dims
    flipped = functools.reduce(Value.flip, ([], [second], dims, [first])[turns % 4], x)
    flipped = dataclasses.replace(flipped.apply("ortt::Clone"), example=x.example)
    return _transpose(c, flipped, first, second) if turns % 2 else flipped


@lowers("diagonal", "diagonal_copy")
def _diagonal(c: Call, x: Value, offset: int, first: int, second: int) -> Value:
    axes = [x.axis(first), x.axis(second)]
    others = [axis for axis in range(x.rank) if axis not in axes]
    rows, columns = (c.graph.tensor(x.size(axis), torch.int64) for axis in axes)
    row, column = max(-offset, 0), max(offset, 0)
    steps = c.graph.arange((rows - row).minimum(columns - column))
    flat = x.permute(others + axes).reshape([*map(x.size, others), rows * columns])
    return flat.apply("Gather", (steps + row) * columns + steps + column, axis=-1)


lowers("trace")(lambda c, x: c.promoted(_diagonal(c, x, 0, 0, 1)).reduce("ReduceSum"))


@lowers("diag_embed")
def _diag_embed(c: Call, x: Value, offset: int, first: int, second: int) -> Value:
    places = c.graph.arange(x.size(-1) + abs(offset))
    pads = c.graph.integers([max(offset, 0), max(-offset, 0)])
    columns = x.apply("Pad", pads, None, c.graph.integers([-1])).unsqueeze(-2)
    matrices = (places - places.unsqueeze(1)).equals(offset).where(columns, 0)
    rank = x.rank + 1
    sources = {first % rank: rank - 2, second % rank: rank - 1}
    others = iter(range(rank))
    return matrices.permute([sources[a] if a in sources else next(others) for a in range(rank)])


@lowers("unfold")
def _unfold(c: Call, x: Value, dim: int, size: Size, step: Size) -> Value:
    decline_unless(x.rank)
    axis = x.axis(dim)
    starts = c.graph.arange((c.graph.tensor(x.size(axis), torch.int64) - size) // step + 1) * step
    windows = x.apply("Gather", starts.unsqueeze(1) + c.graph.arange(size), axis=axis)
    return windows.permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@lowers("slice_scatter")
def _slice_scatter(
    c: Call, x: Value, new: Value, dim: int, start: "Size | None", end: "Size | None", step: Size
) -> Value:
    bounds = (0 if start is None else start, END if end is None else end, dim, step)
    return x.apply("ortt::SliceScatter", c.promoted(new), *(c.graph.integers([b]) for b in bounds))


@lowers("select_scatter")
def _select_scatter(c: Call, x: Value, new: Value, dim: int, index: Size) -> Value:
    return x.apply("ortt::IndexPut", c.graph.tensor(index, torch.int64), c.promoted(new), axis=dim)


def _block_shuffle(name: str, op: str) -> None:
    @lowers(name)
    def rule(c: Call, x: Value, size: int) -> Value:
        *batch, channels, height, width = x.sizes()
        images = x.reshape([product(batch), channels, height, width])
        moved = images.apply(op, blocksize=size, mode="CRD", since=28 * (op == "SpaceToDepth"))
        return moved.reshape(
            c.graph.concat([c.graph.integers(batch), moved.shape().slice(0, 1)], 0)
        )


_block_shuffle("pixel_shuffle", "DepthToSpace")
_block_shuffle("pixel_unshuffle", "SpaceToDepth")


@lowers("channel_shuffle")
def _channel_shuffle(c: Call, x: Value, groups: int) -> Value:
    batch, channels, *space = x.sizes()
    grouped = x.reshape([batch, groups, channels // groups, product(space)])
    return grouped.permute([0, 2, 1, 3]).reshape(x.shape())


@lowers("tril")
def _tril(c: Call, x: Value, diagonal: Size) -> Value:
    return (_diagonal_numbers(x) <= diagonal).where(x, 0)


@lowers("triu")
def _triu(c: Call, x: Value, diagonal: Size) -> Value:
    return (_diagonal_numbers(x) >= diagonal).where(x, 0)


def _diagonal_numbers(x: Value) -> Value:
    return x.graph.arange(x.size(-1)) - x.graph.arange(x.size(-2)).unsqueeze(1)


@lowers("constant_pad_nd")
def _constant_pad(c: Call, x: Value, pads: Sequence[Size], fill: Operand) -> Value:
    graph = c.graph
    shape, kept = x.sizes(), x
    starts, ends, axes = [], [], []
    for index in range(len(pads) // 2):
        axis = x.rank - 1 - index
        before, after = (graph.tensor(pad, torch.int64) for pad in pads[2 * index : 2 * index + 2])
        # Negative padding crops.
        kept = kept.slice(axis, (-before).maximum(0), after.minimum(0) + shape[axis])
        shape[axis] = total = before + shape[axis] + after
        starts.append(before.maximum(0))
        ends.append(total - after.maximum(0))
        axes.append(axis)
    bounds = (graph.integers(starts), graph.integers(ends), graph.integers(axes))
    return graph.full(shape, fill, x.dtype).apply("ortt::SliceScatter", kept, *bounds)


@lowers("pad")
def _pad(c: Call, x: Value, pads: Sequence[Size], mode: str, fill: float | None) -> Value:
    if mode == "constant":
        return _constant_pad(c, x, pads, fill or 0)
    decline_unless(mode != "circular" or all(isinstance(pad, int) and pad >= 0 for pad in pads))
    result = x
    for index in range(len(pads) // 2):
        last = x.size(-1 - index) - 1
        source = c.graph.arange(last + 1 + pads[2 * index] + pads[2 * index + 1]) - pads[2 * index]
        if mode == "reflect":
            source = last - (last - source.apply("Abs")).apply("Abs")
        if mode == "circular":
            source = source % (last + 1)
        result = result.apply("Gather", source.maximum(0).minimum(last), axis=-1 - index)
    return result
