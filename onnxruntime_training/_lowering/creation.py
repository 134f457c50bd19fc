"""New tensors: constant, counted or random."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._element_types import HALVES
from .graph import Operand, Size, Value
from .table import Call, decline_unless, lowers


def _filled(name: str, fill: int) -> None:
    exact = "empty.memory_format" if name == "empty" else name
    lowers(exact)(lambda c, shape, *_: c.graph.full(shape, fill, c.dtype))
    lowers(f"new_{name}")(lambda c, x, shape, *_: c.graph.full(shape, fill, c.dtype))
    lowers(f"{name}_like")(lambda c, x, *_: c.graph.full(x.shape(), fill, c.dtype))


_filled("zeros", 0)
_filled("empty", 0)
_filled("ones", 1)
lowers("full")(lambda c, shape, fill, *_: c.graph.full(shape, fill, c.dtype))
lowers("new_full")(lambda c, x, shape, fill, *_: c.graph.full(shape, fill, c.dtype))
lowers("full_like")(lambda c, x, fill, *_: c.graph.full(x.shape(), fill, c.dtype))
lowers("scalar_tensor")(lambda c, value, *_: c.promoted(value))


@lowers("arange.start_step")
def _arange(c: Call, start: Operand, end: Operand, step: Operand, *_: Any) -> Value:
    bounds = (start, end, step)
    is_real = any(
        x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float) for x in bounds
    )
    decline_unless(c.dtype.is_floating_point or not is_real)
    exact = torch.float64 if is_real else torch.int64
    return c.graph.op("Range", *(c.graph.tensor(x, exact) for x in bounds))


@lowers("linspace")
def _linspace(c: Call, start: Operand, end: Operand, count: Size, *_: Any) -> Value:
    decline_unless(c.dtype.is_floating_point)
    first, last, steps = (c.graph.tensor(x, torch.float64) for x in (start, end, count - 1))
    share = c.graph.arange(count).to(torch.float64) / steps.maximum(1)
    return first * (1 - share) + last * share


@lowers("eye.m")
def _eye(c: Call, rows: Size, columns: Size, *_: Any) -> Value:
    return c.graph.arange(rows).unsqueeze(1).equals(c.graph.arange(columns))


lowers("arange")(lambda c, end, *_: _arange(c, 0, end, 1))
lowers("arange.start")(lambda c, start, end, *_: _arange(c, start, end, 1))
lowers("eye")(lambda c, rows, *_: _eye(c, rows, rows))


def uniform(c: Call, shape: Sequence[Size] | Value) -> Value:
    seed, stream = c.graph.draw()
    return seed.apply("ortt::Uniform", c.graph.integers(shape), stream=stream, dtype=torch.float32)


def _fraction(c: Call, shape: Sequence[Size] | Value) -> Value:
    """Uniform numbers in [0, 1), with as many random bits as the result's type holds, up to 48."""
    draw, dtype = uniform(c, shape), c.result.dtype
    if dtype == torch.float64:
        return draw.to(dtype) + uniform(c, shape).to(dtype) * 2.0**-24
    steps = 2 / torch.finfo(dtype).eps
    return (draw * steps).apply("Floor") / steps if dtype in HALVES else draw


def _normal(c: Call, shape: Sequence[Size] | Value) -> Value:
    """Normal numbers, by the Box-Muller transform."""
    draw = _fraction if c.dtype == torch.float64 else uniform
    radius = ((1 - draw(c, shape)).apply("Log") * -2).apply("Sqrt")
    return radius * (c.promoted(uniform(c, shape)) * math.tau).apply("Cos")


lowers("rand")(lambda c, shape, *_: _fraction(c, shape))
lowers("rand_like")(lambda c, x, *_: _fraction(c, x.shape()))
lowers("randn")(lambda c, shape, *_: _normal(c, shape))
lowers("randn_like")(lambda c, x, *_: _normal(c, x.shape()))


@lowers("bernoulli_.float", "bernoulli.p")
def _bernoulli(c: Call, x: Value, probability: float, generator: object) -> Value:
    decline_unless(generator is None and not x.requires_grad)
    return uniform(c, x.shape()) < probability


@lowers("bernoulli")
def _bernoulli_of(c: Call, probability: Value, generator: object) -> Value:
    decline_unless(generator is None and not probability.requires_grad)
    ((probability >= 0) & (probability <= 1)).require("a probability is not between 0 and 1")
    return c.promoted(uniform(c, probability.shape())) < probability


@lowers("randint.low")
def _randint(c: Call, low: Size, high: Size, shape: Sequence[Size], *_: Any) -> Value:
    """Two draws give 48 bits, so that the bias over a range of up to 2**24 is negligible."""
    decline_unless(isinstance(low, int) and isinstance(high, int) and high - low <= 2**24)
    coarse, fine = (uniform(c, shape).to(torch.float64) for _ in range(2))
    return ((coarse + fine * 2.0**-24) * (high - low)).to(torch.int64) + low


lowers("randint")(lambda c, high, shape, *_: _randint(c, 0, high, shape))


@lowers("uniform_")
def _fill_uniform(c: Call, x: Value, low: float, high: float, generator: object) -> Value:
    decline_unless(generator is None and not x.requires_grad)
    drawn = (_fraction(c, x.shape()) * (high - low) + low).to(c.result.dtype)
    return drawn.equals(high).where(low, drawn)  # Rounding may give `high`, which is excluded.


@lowers("normal_")
def _fill_normal(c: Call, x: Value, mean: float, deviation: float, generator: object) -> Value:
    decline_unless(generator is None and not x.requires_grad)
    return _normal(c, x.shape()) * deviation + mean


@lowers("dropout")
def dropout(c: Call, x: Value, ratio: float, is_training: bool) -> Value:
    if not is_training or ratio == 0:
        return x
    seed, stream = c.graph.draw()
    return x.apply("ortt::Dropout", c.graph.tensor(ratio, torch.float64), seed, stream=stream)


@lowers("feature_dropout")
def _feature_dropout(c: Call, x: Value, ratio: float, is_training: bool) -> Value:
    if not is_training or ratio == 0:
        return x
    ones = c.graph.full([x.size(0), x.size(1), *[1] * (x.rank - 2)], 1, x.dtype)
    return x * dropout(c, ones, ratio, is_training)
