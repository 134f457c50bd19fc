"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .graph import Size, Value
from .movement import product
from .table import Call, decline_unless, lowers


def _each(values: Sequence[int] | int, rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    decline_unless(all(isinstance(value, int) for value in listed))
    return listed * rank if len(listed) == 1 else listed


def _batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


def _like_input(result: Value, x: Value, rank: int) -> Value:
    return result if x.rank == rank + 2 else result.squeeze(0)


@lowers(*(f"conv{n}d{overload}" for n in (1, 2, 3) for overload in ("", ".padding")))
def _conv(
    c: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Any,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    rank = w.rank - 2
    pads: dict[str, Any] = {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    if not isinstance(padding, str):
        pads = {"pads": _each(padding, rank) * 2}
    result = _batched(x, rank).apply(
        "Conv",
        w,
        bias,
        strides=_each(stride, rank),
        dilations=_each(dilation, rank),
        group=groups,
        **pads,
    )
    return _like_input(result, x, rank)


@lowers("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def _conv_transpose(
    c: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    extra: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Value:
    rank = w.rank - 2
    strides, pads, extras, dilations = (_each(v, rank) for v in (stride, padding, extra, dilation))
    decline_unless(all(map(int.__lt__, extras, strides)))
    space = [
        (x.size(i - rank) - 1) * strides[i]
        - 2 * pads[i]
        + (w.size(2 + i) - 1) * dilations[i]
        + extras[i]
        + 1
        for i in range(rank)
    ]
    shape = c.graph.integers([x.size(0) if x.rank > rank + 1 else 1, w.size(1) * groups, *space])
    result = _batched(x, rank).apply(
        "ortt::ConvGradInput",
        w,
        shape,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=groups,
    )
    return _like_input(
        result if bias is None else result + bias.reshape([-1, *[1] * rank]), x, rank
    )


def _max_pool(rank: int) -> None:
    @lowers(f"max_pool{rank}d", f"max_pool{rank}d_with_indices")
    def rule(
        c: Call,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        rounds_up: bool,
    ) -> Value | list[Value]:
        decline_unless(x.dtype.is_floating_point)
        has_indices = not isinstance(c.result, torch.Tensor)
        results = c.graph.ops(
            "MaxPool",
            [_batched(x, rank)],
            [x.dtype, torch.int64][: 1 + has_indices],
            kernel_shape=_each(kernel, rank),
            strides=_each(stride or kernel, rank),
            pads=_each(padding, rank) * 2,
            dilations=_each(dilation, rank),
            ceil_mode=int(rounds_up),
        )
        values, *indices = (_like_input(result, x, rank) for result in results)
        # ONNX's indices count through the whole tensor, and torch's restart in each plane.
        return [values, indices[0] % product(x.sizes()[-rank:])] if has_indices else values


def _average_pool(rank: int) -> None:
    @lowers(f"avg_pool{rank}d")
    def rule(
        c: Call,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        rounds_up: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Value:
        decline_unless(x.dtype.is_floating_point and not (rounds_up and divisor))
        window = _each(kernel, rank)
        result = _batched(x, rank).apply(
            "AveragePool",
            kernel_shape=window,
            strides=_each(stride or kernel, rank),
            pads=_each(padding, rank) * 2,
            ceil_mode=int(rounds_up),
            count_include_pad=int(counts_padding or bool(divisor)),
        )
        return _like_input(result * (math.prod(window) / divisor) if divisor else result, x, rank)


def _cells(c: Call, size: Size, count: Size) -> tuple[Value, Value, Value]:
    """For each adaptive window: its indices, padded to the longest, its start and its end."""
    length = c.graph.tensor(size, torch.int64)
    cell = c.graph.arange(count).unsqueeze(1)
    first, end = cell * length // count, ((cell + 1) * length + count - 1) // count
    return first + c.graph.arange((length + count - 1) // count + 1), first, end


def _adaptive_max_pool(rank: int) -> None:
    @lowers(f"adaptive_max_pool{rank}d")
    def rule(c: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
        """Each window repeats its last element up to the length of the longest."""
        places = c.graph.tensor(0, torch.int64)
        for axis, count in enumerate(sizes):
            taps, _, end = _cells(c, x.size(axis - rank), count)
            others = [a for a in range(2 * rank) if a not in (axis, rank + axis)]
            places = places * x.size(axis - rank) + taps.minimum(end - 1).unsqueeze(*others)
        places = places.reshape([*sizes, -1])
        planes = x.reshape([*x.sizes()[:-rank], product(x.sizes()[-rank:])])
        windows = planes.apply("Gather", places, axis=-1)
        best = windows.apply("ArgMax", axis=-1, dtype=torch.int64)
        pair = (windows, places.expand(windows.shape()))
        return [part.apply("GatherElements", best, axis=-1).squeeze(-1) for part in pair]


def _adaptive_average_pool(rank: int) -> None:
    @lowers(f"adaptive_avg_pool{rank}d")
    def rule(c: Call, x: Value, sizes: Sequence[Size]) -> Value:
        if all(size == 1 for size in sizes):
            return x.reduce("ReduceMean", range(-rank, 0), keep=True)
        result = x
        for axis, count in zip(range(-rank, 0), sizes, strict=True):
            # Each output gathers as many inputs as the longest window has, and masks the surplus.
            taps, first, end = _cells(c, x.size(axis), count)
            trailing = range(2, 1 - axis)
            windows = result.apply("Gather", taps.minimum(end - 1), axis=axis)
            shares = (taps < end).unsqueeze(*trailing).where(windows, 0) / (end - first).unsqueeze(
                *trailing
            )
            result = shares.reduce("ReduceSum", [axis])
        return result


@lowers("max_unpool2d", "max_unpool3d")
def _max_unpool(c: Call, x: Value, indices: Value, sizes: Sequence[Size], *_: Any) -> Value:
    (indices >= 0).require("an index of max_unpool is negative")
    planes = x.sizes()[: -len(sizes)]
    flat = [*planes, product(x.sizes()[-len(sizes) :])]
    zeros = c.graph.full([*planes, product(sizes)], 0, x.dtype)
    filled = zeros.apply("ScatterElements", indices.reshape(flat), x.reshape(flat), axis=-1)
    return filled.reshape([*planes, *sizes])


def _window(*geometry: Sequence[int]) -> dict[str, list[int]]:
    dilation, padding, stride = (_each(values, 2) for values in geometry)
    return {"dilations": dilation, "pads": padding * 2, "strides": stride}


@lowers("im2col")
def _im2col(c: Call, x: Value, kernel: Sequence[int], *geometry: Sequence[int]) -> Value:
    decline_unless(x.dtype.is_floating_point)
    window = _each(kernel, 2)
    patches = _batched(x, 2).apply("ortt::Unfold", kernel_shape=window, **_window(*geometry))
    columns = patches.reshape([patches.size(0), patches.size(1), x.size(-3) * math.prod(window)])
    return _like_input(columns.permute([0, 2, 1]), x, 2)


@lowers("col2im")
def _col2im(
    c: Call, x: Value, sizes: Sequence[Size], kernel: Sequence[int], *geometry: Sequence[int]
) -> Value:
    shapes = (c.graph.integers(sizes), c.graph.integers(_each(kernel, 2)))
    return _like_input(_batched(x, 1).apply("Col2Im", *shapes, **_window(*geometry)), x, 1)


for _rank in (1, 2, 3):
    _max_pool(_rank)
    _average_pool(_rank)
    _adaptive_average_pool(_rank)
    _adaptive_max_pool(_rank)
