"""Convolution, pooling and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .graph import Size, Value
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
    @lowers(f"max_pool{rank}d")
    def rule(
        c: Call,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        rounds_up: bool,
    ) -> Value:
        decline_unless(x.dtype.is_floating_point)
        result = _batched(x, rank).apply(
            "MaxPool",
            kernel_shape=_each(kernel, rank),
            strides=_each(stride or kernel, rank),
            pads=_each(padding, rank) * 2,
            dilations=_each(dilation, rank),
            ceil_mode=int(rounds_up),
        )
        return _like_input(result, x, rank)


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
        """A depthwise convolution with ones."""
        decline_unless(x.dtype.is_floating_point and not rounds_up)
        channels = int(
            x.example.shape[-rank - 1]
        )  # This makes the capture hold for that many only.
        window = _each(kernel, rank)
        options = {"strides": _each(stride or kernel, rank), "pads": _each(padding, rank) * 2}
        sums = _batched(x, rank).apply(
            "Conv", c.graph.full([channels, 1, *window], 1, x.dtype), group=channels, **options
        )
        if divisor or counts_padding:
            return _like_input(sums / (divisor or math.prod(window)), x, rank)
        ones = c.graph.full([1, 1, *x.sizes()[-rank:]], 1, x.dtype)
        return _like_input(
            sums / ones.apply("Conv", c.graph.full([1, 1, *window], 1, x.dtype), **options), x, rank
        )


def _adaptive_average_pool(rank: int) -> None:
    @lowers(f"adaptive_avg_pool{rank}d")
    def rule(c: Call, x: Value, sizes: Sequence[Size]) -> Value:
        if all(size == 1 for size in sizes):
            return x.reduce("ReduceMean", range(-rank, 0), keep=True)
        result = x
        for axis, count in zip(range(-rank, 0), sizes, strict=True):
            # Each output gathers as many inputs as the longest window has, and masks the surplus.
            length = c.graph.tensor(x.size(axis), torch.int64)
            cell = c.graph.arange(count).unsqueeze(1)
            first, end = cell * length // count, ((cell + 1) * length + count - 1) // count
            taps = first + c.graph.arange((length + count - 1) // count + 1)
            trailing = range(2, 1 - axis)
            windows = result.apply("Gather", taps.minimum(length - 1), axis=axis)
            shares = (taps < end).unsqueeze(*trailing).where(windows, 0) / (end - first).unsqueeze(
                *trailing
            )
            result = shares.reduce("ReduceSum", [axis])
        return result


def _targets(
    c: Call,
    x: Value,
    sizes: Sequence[Size] | None,
    factors: Sequence[float] | None,
    dtype: torch.dtype,
) -> list[tuple[int, Value, Value, Value]]:
    """For each spatial axis: the axis, its old and new lengths, and the old steps in a new one."""
    targets = []
    for index in range(x.rank - 2):
        old = c.graph.tensor(x.size(index + 2), torch.int64)
        if factors:
            decline_unless(isinstance(factors[index], float))
            new = (old.to(torch.float64) * factors[index]).to(torch.int64)
            step = c.graph.tensor(1 / factors[index], dtype)
        else:
            new = c.graph.tensor((sizes or ())[index], torch.int64)
            step = old.to(dtype) / new
        targets.append((index + 2, old, new, step))
    return targets


@lowers(*(f"upsample_nearest{n}d.vec" for n in (1, 2, 3)))
def _nearest(
    c: Call, x: Value, sizes: Sequence[Size] | None, factors: Sequence[float] | None
) -> Value:
    # With a fractional factor, torch's forward and backward round differently from each other.
    decline_unless(x.dtype.is_floating_point and all(f == int(f) for f in factors or ()))
    result = x
    for axis, old, new, step in _targets(c, x, sizes, factors, torch.float32):
        source = (c.graph.arange(new).to(step.dtype) * step).to(torch.int64).minimum(old - 1)
        result = result.apply("Gather", source, axis=axis)
    return result


@lowers("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def _linear(
    c: Call,
    x: Value,
    sizes: Sequence[Size] | None,
    aligns_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    decline_unless(x.dtype.is_floating_point and all(f == int(f) for f in factors or ()))
    result = x
    for axis, old, new, step in _targets(c, x, sizes, factors, c.dtype):
        cell = c.promoted(c.graph.arange(new))
        if aligns_corners:
            source = cell * (c.promoted(old - 1) / (new - 1).maximum(1))
        else:
            source = ((cell + 0.5) * step - 0.5).maximum(0)
        low = source.to(torch.int64).minimum(old - 1)
        share = (source - low).unsqueeze(*range(1, x.rank - axis))
        below, above = (
            result.apply("Gather", i, axis=axis) for i in (low, (low + 1).minimum(old - 1))
        )
        result = below * (1 - share) + above * share
    return result


for _rank in (1, 2, 3):
    _max_pool(_rank)
    _average_pool(_rank)
    _adaptive_average_pool(_rank)
