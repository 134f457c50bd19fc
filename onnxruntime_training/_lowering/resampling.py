"""Interpolation and grid sampling."""

import functools
from collections.abc import Sequence

import torch

from .graph import Size, Value
from .table import Call, decline_unless, lowers


def _targets(
    c: Call,
    x: Value,
    sizes: Sequence[Size] | None,
    factors: Sequence[float] | None,
    dtype: torch.dtype,
) -> list[tuple[int, Value, Value, Value]]:
    """For each spatial axis: the axis, its old and new lengths, and the input step per output."""
    # With a fractional factor, torch's nearest mode rounds differently in forward and backward.
    decline_unless(x.dtype.is_floating_point and all(f == int(f) for f in factors or ()))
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


def _nearest(
    offset: float, c: Call, x: Value, sizes: Sequence[Size] | None, factors: Sequence[float] | None
) -> Value:
    result = x
    for axis, old, new, step in _targets(c, x, sizes, factors, torch.float32):
        source = (
            ((c.graph.arange(new).to(step.dtype) + offset) * step).to(torch.int64).minimum(old - 1)
        )
        result = result.apply("Gather", source, axis=axis)
    return result


for _rank in (1, 2, 3):
    lowers(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, 0))
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, 0.5))


@lowers("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def _linear(
    c: Call,
    x: Value,
    sizes: Sequence[Size] | None,
    aligns_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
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


@lowers("upsample_bicubic2d.vec")
def _bicubic(
    c: Call,
    x: Value,
    sizes: Sequence[Size] | None,
    aligns_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    new = [new for _, _, new, _ in _targets(c, x, sizes, factors, c.dtype)]
    return x.apply(
        "Resize",
        None,
        None,
        c.graph.integers(new),
        axes=[2, 3],
        mode="cubic",
        coordinate_transformation_mode="align_corners" if aligns_corners else "half_pixel",
    )


@lowers("grid_sampler")
def _grid_sample(c: Call, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    # torch reflects a coordinate before it rounds it, which can send a tie to the other pixel.
    decline_unless((mode, padding) != (1, 2))
    if mode == 0 and padding and grid.requires_grad:
        # torch gives no gradient to a coordinate that lies exactly on a border pixel.
        sizes = x.shape().slice(0, -1, 1, -1).to(grid.dtype)
        at = (grid + 1) / 2 * (sizes - 1) if aligns else ((grid + 1) * sizes - 1) / 2
        grid = (at.equals(0) | at.equals(sizes - 1)).where(grid.detach(), grid)
    return x.apply(
        "GridSample",
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(aligns),
    )


@lowers("affine_grid_generator")
def _affine_grid(c: Call, theta: Value, size: Sequence[Size], aligns: bool) -> Value:
    if aligns:  # torch puts a single pixel in the middle, and ONNX in the corner.
        decline_unless(1 not in size[2:])
        (c.graph.integers(size[2:]) > 1).assume("affine_grid() met an extent of 1")
    return theta.apply("AffineGrid", c.graph.integers(size), align_corners=int(aligns))
