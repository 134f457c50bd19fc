"""The rarer element-wise functions, each with torch's values and gradients at its edge cases."""

import math

import torch

from .elementwise import softplus
from .graph import Operand, Value
from .reductions import norm
from .table import Call, decline_unless, lowers


@lowers("lerp.Scalar", "lerp.Tensor")
def _lerp(c: Call, start: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that both are met exactly."""
    share, span = c.promoted(weight), c.promoted(end) - start
    return (share.apply("Abs") < 0.5).where(span * share + start, span * (share - 1) + end)


@lowers("logaddexp")
def _logaddexp(c: Call, a: Value, b: Value) -> Value:
    x, y = c.promoted(a), c.promoted(b)
    high, low = (x > y).where(x, y), (x > y).where(y, x)
    is_endless = high.equals(low) & high.apply("Abs").equals(math.inf)
    return high + softplus(is_endless.where(0, low - high))


@lowers("atan2")
def _atan2(c: Call, a: Value, b: Value) -> Value:
    """The quotient is taken of the smaller over the larger, whose gradient cannot overflow."""
    y, x = c.promoted(a), c.promoted(b)
    is_steep = y.apply("Abs") > x.apply("Abs")
    top, bottom = is_steep.where(x, y), is_steep.where(y, x)
    is_endless = top.apply("Abs").equals(math.inf)
    top, bottom = (is_endless.where(v.apply("Sign"), v) for v in (top, bottom))
    is_origin = bottom.equals(0) & top.equals(0)
    angle = (is_origin.where(0, top) / is_origin.where(1, bottom)).apply("Atan")
    half_turn = _is_negative(y).where(-math.pi, math.pi, c.dtype)
    return is_steep.where(half_turn / 2 - angle, _is_negative(x).where(angle + half_turn, angle))


@lowers("hypot")
def _hypot(c: Call, a: Value, b: Value) -> Value:
    """Scaled by the larger side, so that no square overflows."""
    x, y = c.promoted(a), c.promoted(b)
    larger = x.apply("Abs").maximum(y.apply("Abs")).detach()
    unit = ((larger > 0) & (larger < math.inf)).where(larger, 1)
    return norm(c.graph.concat([(v / unit).unsqueeze(-1) for v in (x, y)], -1), 2, [-1]) * unit


def _is_negative(x: Value) -> Value:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0)


@lowers("round.decimals")
def _round(c: Call, x: Value, decimals: int) -> Value:
    decline_unless(x.dtype.is_floating_point)
    if decimals < 0:
        return (x / 10.0**-decimals).apply("Round") * 10.0**-decimals
    return (x * 10.0**decimals).apply("Round") / 10.0**decimals


@lowers("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")
def _xlogy(c: Call, a: Operand, b: Operand) -> Value:
    x, y = c.promoted(a), c.promoted(b)
    is_zero = x.equals(0) & (y <= 0)
    if y.requires_grad:  # torch's gradient is x / y even there.
        product = is_zero.where(0, x) * y.apply("Log")
        return is_zero.where(0, product).apply("ortt::WithGradientOf", product)
    return is_zero.where(0, x * is_zero.where(1, y).apply("Log"))


@lowers("logit")
def _logit(c: Call, a: Value, epsilon: float | None) -> Value:
    x = c.promoted(a)
    if epsilon is not None:
        decline_unless(0 <= epsilon <= 0.5)
        x = x.apply("Clip", c.promoted(epsilon), c.promoted(1 - epsilon))
    result = (x / (1 - x)).apply("Log")
    # Outside its domain, torch's gradient is NaN as well.
    return result * ((x < 0) | (x > 1)).where(math.nan, 1, c.dtype)


@lowers("nan_to_num")
def _nan_to_num(
    c: Call, x: Value, nan: float | None, high: float | None, low: float | None
) -> Value:
    decline_unless(x.dtype.is_floating_point)
    largest = torch.finfo(x.dtype).max
    x = x.equals(-math.inf).where(-largest if low is None else low, x)
    finite = x.equals(math.inf).where(largest if high is None else high, x)
    return x.equals(x).where(finite, nan or 0)


@lowers("clamp.Tensor")
def _clamp(c: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    result = c.promoted(x)
    result = result if low is None else result.maximum(low)
    return result if high is None else result.minimum(high)


lowers("clamp_min.Tensor")(lambda c, x, low: _clamp(c, x, low, None))
lowers("clamp_max.Tensor")(lambda c, x, high: _clamp(c, x, None, high))
lowers("fmax")(lambda c, a, b: ((c.promoted(a) >= b) | ~b.equals(b)).where(a, b, c.dtype))
lowers("fmin")(lambda c, a, b: ((c.promoted(a) <= b) | ~b.equals(b)).where(a, b, c.dtype))
lowers("threshold")(lambda c, x, bound, fill: (x <= bound).where(fill, x))
lowers("hardshrink")(lambda c, x, bound: (x.apply("Abs") <= bound).where(0, x))
lowers("_prelu_kernel")(lambda c, x, slope: (x > 0).where(x, x * slope))


@lowers("softshrink")
def _softshrink(c: Call, x: Value, bound: float) -> Value:
    return (x.apply("Abs") <= bound).where(0, x - x.detach().apply("Sign") * bound)


@lowers("celu")
def _celu(c: Call, x: Value, alpha: float) -> Value:
    return (x > 0).where(x, ((x > 0).where(0, x) / alpha).apply("ortt::Expm1") * alpha)
