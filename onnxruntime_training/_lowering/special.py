"""The rarer element-wise functions, each with torch's values and gradients at its edge cases."""

import math

import torch

from .elementwise import gradient_at_zero, softplus
from .graph import Operand, Value
from .reductions import norm
from .table import Call, decline_unless, lowers


@lowers("lerp.Scalar", "lerp.Tensor")
def _lerp(c: Call, start: Value, end: Value, weight: Operand) -> Value:
    """Interpolates from the nearer end, so that the weights 0 and 1 give exact results."""
    share, span = c.promoted(weight), c.promoted(end) - start
    return (share.apply("Abs") < 0.5).where(span * share + start, span * (share - 1) + end)


@lowers("logaddexp")
def _logaddexp(c: Call, a: Value, b: Value) -> Value:
    x, y = c.promoted(a), c.promoted(b)
    high, low = (x > y).where(x, y), (x > y).where(y, x)
    is_endless = high.equals(low) & _is_infinite(high)
    return high + softplus(is_endless.where(0, low - high))


@lowers("atan2")
def _atan2(c: Call, a: Value, b: Value) -> Value:
    """Divides the smaller operand by the larger, so that the gradient cannot overflow."""
    y, x = c.promoted(a), c.promoted(b)
    is_steep = y.apply("Abs") > x.apply("Abs")
    top, bottom = is_steep.where(x, y), is_steep.where(y, x)
    is_endless = _is_infinite(top) & _is_infinite(bottom)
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
    length = norm(c.graph.concat([(v / unit).unsqueeze(-1) for v in (x, y)], -1), 2, [-1]) * unit
    return (_is_infinite(x) | _is_infinite(y)).where(math.inf, length)


def _is_infinite(x: Value) -> Value:
    return x.apply("Abs").equals(math.inf)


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
    value = (x.equals(0) & y.equals(y)).where(0, x * y.apply("Log"))
    if not (x.requires_grad or y.requires_grad):
        return value
    # The logarithm is not finite at the edge, where the product's own gradient would be NaN.
    is_edge = (y <= 0) | y.equals(math.inf)
    inside = x * is_edge.where(1, y).apply("Log")
    for_y = is_edge.where(x.detach(), 0) * y.apply("Log")
    # At the edge, x's gradient is infinite unless the incoming gradient is zero. Multiplying by two
    # huge factors gives exactly that.
    huge = torch.finfo(c.dtype).max
    for_x = (is_edge & ~(x.equals(0) & (y <= 0))).where(x, 0) * (y > 0).where(huge, -huge, c.dtype)
    return value.detach().apply("ortt::WithGradientOf", inside + for_y + for_x * huge)


@lowers("logit")
def _logit(c: Call, a: Value, epsilon: float | None) -> Value:
    x = c.promoted(a)
    if epsilon is not None:
        # For half types, torch rounds the bounds on some devices and not on others.
        decline_unless(0 <= epsilon <= 0.5 and c.dtype == c.result.dtype)
        x = x.apply("Clip", c.promoted(epsilon), c.promoted(1 - epsilon))
    # This form's gradient is infinite at 0 and 1, and NaN beyond them, as torch's is.
    carrier = x.apply("Log") - (-x).apply("ortt::Log1p")
    carrier = carrier * ((x < 0) | (x > 1)).where(math.nan, 1, c.dtype)
    return (x / (1 - x)).apply("Log").detach().apply("ortt::WithGradientOf", carrier)


@lowers("nan_to_num")
def _nan_to_num(
    c: Call, x: Value, nan: float | None, high: float | None, low: float | None
) -> Value:
    decline_unless(x.dtype.is_floating_point)
    largest = torch.finfo(c.result.dtype).max
    x = x.equals(-math.inf).where(-largest if low is None else low, x)
    finite = x.equals(math.inf).where(largest if high is None else high, x)
    return x.equals(x).where(finite, nan or 0)


@lowers("clamp.Tensor")
def _clamp(c: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    inside = c.promoted(x)
    least = c.promoted(low) if low is not None else None
    most = c.promoted(high) if high is not None else None
    result = inside if least is None else inside.maximum(least)
    result = result if most is None else result.minimum(most)
    # Releases of torch differ on whether an element that lies on a bound shares its gradient.
    shares = gradient_at_zero(_clamp_to_itself) < 1
    if not result.requires_grad or (shares and (least is None or most is None)):
        return result
    # `chosen` is the one operand that gets each element's gradient. A tie goes to x.
    chosen = inside
    if least is not None:
        # If the bounds are equal, a release that does not share gives the lower bound no gradient.
        floor = least if shares or most is None else (least < most).where(least, least.detach())
        chosen = (inside < least).where(floor, chosen)
    if most is not None:
        chosen = (inside > most).where(most, chosen)
    if least is not None and most is not None:
        chosen = (most < least).where(most, chosen)
        chosen = (least < most).where(result, chosen) if shares else chosen
    return result.detach().apply("ortt::WithGradientOf", chosen)


def _clamp_to_itself(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(x.detach())


lowers("clamp_min.Tensor")(lambda c, x, low: _clamp(c, x, low, None))
lowers("clamp_max.Tensor")(lambda c, x, high: _clamp(c, x, None, high))
lowers("threshold")(lambda c, x, bound, fill: (x <= bound).where(fill, x))
lowers("hardshrink")(lambda c, x, bound: (x.apply("Abs") <= bound).where(0, x))
lowers("_prelu_kernel")(lambda c, x, slope: (x > 0).where(x, x * slope))


def _ignoring_nan(name: str, op: str) -> None:
    @lowers(name)
    def rule(c: Call, a: Value, b: Value) -> Value:
        x, y = c.promoted(a), c.promoted(b)
        best, takes_first = x.apply(op, y), ~y.equals(y)
        if gradient_at_zero(_fmax_with_zero) == 1:  # Releases of torch differ on a tie.
            takes_first |= x.equals(y)
        return takes_first.where(x, x.equals(x).where(best, y))


def _fmax_with_zero(x: torch.Tensor) -> torch.Tensor:
    return x.fmax(x.detach())


_ignoring_nan("fmax", "Max")
_ignoring_nan("fmin", "Min")


@lowers("softshrink")
def _softshrink(c: Call, x: Value, bound: float) -> Value:
    return (x.apply("Abs") <= bound).where(0, x - x.detach().apply("Sign") * bound)


@lowers("celu")
def _celu(c: Call, x: Value, alpha: float) -> Value:
    return (x > 0).where(x, ((x > 0).where(0, x) / alpha).apply("ortt::Expm1") * alpha)
