"""Arithmetic, comparisons and activations. Ties and bounds get torch's gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .graph import Operand, Value
from .table import Call, decline_unless, lowers


def _both(*names: str) -> list[str]:
    return [f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


def _numeric(c: Call, *operands: Operand) -> list[Value]:
    decline_unless(c.dtype != torch.bool)
    # In place, the result can be narrower than the arithmetic.
    is_wider = any(
        isinstance(x, Value) and x.dtype == torch.float64 and x.reference and x.rank
        for x in operands
    )
    decline_unless(c.dtype == torch.float64 or not is_wider)
    return [c.promoted(operand) for operand in operands]


def _unary(name: str, formula: Callable[[Value], Value]) -> None:
    lowers(name)(lambda c, x: formula(*_numeric(c, x)))


def _primitive(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op) if x.dtype.is_floating_point else x.apply("Identity")


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), without overflow."""
    return x.apply("Softplus")


def _truncate(x: Value) -> Value:
    return (x < 0).where(x.apply("Ceil"), x.apply("Floor")) if x.dtype.is_floating_point else x + 0


def _hard_tanh(x: Value, low: float, high: float) -> Value:
    return x.apply("ortt::HardTanh", x.graph.tensor(low, x.dtype), x.graph.tensor(high, x.dtype))


@lowers("relu")
def _relu(c: Call, x: Value) -> Value:
    """Backward saves the result. It is exact in a half type, which a GPU's kernels read."""
    (x,) = _numeric(c, x)
    return (x.to(c.result.dtype) if c.result.is_cuda else x).apply("Relu")


_PRIMITIVES = "Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sigmoid Sin Cos Tan Sinh Cosh Tanh"
for _name in f"{_PRIMITIVES} Asin Acos Atan Asinh Acosh Atanh".split():
    _unary(_name.lower(), _primitive(_name))
for _name in ("Floor", "Ceil", "Round"):
    _unary(_name.lower(), _rounding(_name))
_unary("trunc", _truncate)
_unary("frac", lambda x: x - _truncate(x.detach()))
_unary("sgn", _primitive("Sign"))
_unary("exp2", lambda x: x.graph.tensor(2, x.dtype) ** x)
_unary("deg2rad", lambda x: x * (math.pi / 180))
_unary("rad2deg", lambda x: x * (180 / math.pi))
_unary("log1p", _primitive("ortt::Log1p"))
_unary("expm1", _primitive("ortt::Expm1"))
_unary("log2", lambda x: x.apply("Log") / math.log(2))
_unary("log10", lambda x: x.apply("Log") / math.log(10))
_unary("rsqrt", lambda x: x**-0.5)
_unary("square", lambda x: x**2)
_unary("silu", lambda x: x * x.apply("Sigmoid"))
_unary("mish", lambda x: x * softplus(x).apply("Tanh"))
_unary("log_sigmoid", lambda x: -softplus(-x))
_unary("relu6", lambda x: _hard_tanh(x, 0, 6))
_unary("hardsigmoid", lambda x: _hard_tanh(x + 3, 0, 6) / 6)
_unary("hardswish", lambda x: x * _hard_tanh(x + 3, 0, 6) / 6)


@lowers(*_both("add"))
def _add(c: Call, a: Value, b: Operand, alpha: Operand) -> Value:
    x, y = _numeric(c, a, b)
    return x + (y if alpha == 1 else y * alpha)


@lowers(*_both("sub"))
def _sub(c: Call, a: Operand, b: Operand, alpha: Operand) -> Value:
    x, y = _numeric(c, a, b)
    return x - (y if alpha == 1 else y * alpha)


@lowers(*_both("rsub"))
def _rsub(c: Call, a: Value, b: Operand, alpha: Operand) -> Value:
    return _sub(c, b, a, alpha)


@lowers(*_both("mul"))
def _mul(c: Call, a: Value, b: Operand) -> Value:
    if c.dtype == torch.bool:
        return c.promoted(a) & b
    x, y = _numeric(c, a, b)
    return x * y


@lowers(*_both("div", "true_divide"), "div.Tensor_mode", "div.Scalar_mode")
def _div(c: Call, a: Value, b: Operand, rounding: str | None = None) -> Value:
    x, y = _numeric(c, a, b)
    if rounding is None or not c.dtype.is_floating_point:
        return x // y if rounding == "floor" else x / y
    # With the remainder subtracted, the quotient is an integer apart from rounding error.
    rest = x.apply("Mod", y, fmod=1)
    whole = ((x - rest) / y).apply("Round") - _have_opposite_signs(rest, y)
    exact = y.equals(0).where(x / y, whole) if rounding == "floor" else _truncate(x / y)
    zero = c.graph.tensor(False, torch.bool).where(x + y, 0)
    return exact.detach().apply("ortt::WithGradientOf", zero)


@lowers("div.out")
def _div_into(c: Call, a: Value, b: Operand, out: Value) -> Value:
    """Division with `out=`, which spectral normalisation reaches through `normalize`."""
    decline_unless(out.dtype == a.dtype)
    return _div(c, a, b)


@lowers("floor_divide", "floor_divide.Scalar")
def _floor_divide(c: Call, a: Value, b: Operand) -> Value:
    return _div(c, a, b, "floor")


@lowers(*_both("remainder"))
def _remainder(c: Call, a: Value, b: Operand) -> Value:
    x, y = _numeric(c, a, b)
    if not c.dtype.is_floating_point:
        return x % y
    rest = x.apply("Mod", y, fmod=1)  # ONNX has no other remainder for floats.
    return _have_opposite_signs(rest, y).where(rest + y, rest)


def _have_opposite_signs(a: Value, b: Value) -> Value:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


@lowers(*_both("fmod"))
def _fmod(c: Call, a: Value, b: Operand) -> Value:
    x, y = _numeric(c, a, b)
    return x.apply("Mod", y, fmod=1)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "pow.Tensor")
def _pow(c: Call, a: Operand, b: Operand) -> Value:
    x, y = _numeric(c, a, b)
    return x**y


lowers("maximum", "max.other")(lambda c, a, b: c.promoted(a).maximum(b))
lowers("minimum", "min.other")(lambda c, a, b: c.promoted(a).minimum(b))
lowers("addcmul")(lambda c, x, a, b, scale: c.promoted(x) + c.promoted(a) * scale * b)
lowers("addcdiv")(lambda c, x, a, b, scale: c.promoted(x) + c.promoted(a) * scale / b)


@functools.cache
def gradient_at_zero(function: Callable[[torch.Tensor], torch.Tensor]) -> float:
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(function(x), x)[0])


def _clamp_to_unit(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(0, 1)


@lowers("clamp")
def _clamp(c: Call, x: Value, low: "Operand | None", high: "Operand | None") -> Value:
    bounds = (None if bound is None else c.promoted(bound) for bound in (low, high))
    # Releases of torch differ on whether an element that lies on a bound keeps its gradient.
    op = "Clip" if gradient_at_zero(_clamp_to_unit) else "ortt::HardTanh"
    return c.promoted(x).apply(op, *bounds)


lowers("clamp_min")(lambda c, x, low: _clamp(c, x, low, None))
lowers("clamp_max")(lambda c, x, high: _clamp(c, x, None, high))


def _comparison(name: str, compare: Callable[[Value, Value], Value]) -> None:
    @lowers(*_both(name))
    def rule(c: Call, a: Value, b: Operand) -> Value:
        other: Any = b
        if isinstance(b, Value):
            other = b.example if b.reference else torch.zeros((), dtype=b.dtype).item()
        common = torch.result_type(a.example, other)
        # A number beyond a narrow integer type must not wrap around.
        if not isinstance(b, Value) and not common.is_floating_point:
            decline_unless(
                common in (torch.int64, torch.bool)
                or torch.iinfo(common).min <= b <= torch.iinfo(common).max
            )
        return compare(a.to(common), c.graph.tensor(b, common))


_comparison("eq", lambda a, b: a.equals(b))
_comparison("ne", lambda a, b: ~a.equals(b))
_comparison("lt", lambda a, b: a < b)
_comparison("le", lambda a, b: a <= b)
_comparison("gt", lambda a, b: a > b)
_comparison("ge", lambda a, b: a >= b)


def _logic(name: str, op: str) -> None:
    @lowers(f"logical_{name}")
    def logical(c: Call, a: Value, b: Operand) -> Value:
        return a.to(torch.bool).apply(op, c.graph.tensor(b, torch.bool))

    @lowers(*_both(f"bitwise_{name}", f"__{name}__"))
    def bitwise(c: Call, a: Value, b: Operand) -> Value:
        if c.dtype == torch.bool:
            return logical(c, a, b)
        return c.promoted(a).apply(f"Bitwise{op}", c.promoted(b))


_logic("and", "And")
_logic("or", "Or")
_logic("xor", "Xor")
lowers("logical_not")(lambda c, x: ~x.to(torch.bool))
lowers("bitwise_not")(lambda c, x: ~x if x.dtype == torch.bool else -1 - x)
lowers("isnan")(lambda c, x: ~x.equals(x))
lowers("isinf")(lambda c, x: x.to(torch.float64).apply("Abs").equals(math.inf))
lowers("isfinite")(lambda c, x: x.to(torch.float64).apply("Abs") < math.inf)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(c: Call, condition: Value, yes: Operand, no: Operand) -> Value:
    return condition.to(torch.bool).where(yes, no, c.dtype)


@lowers(*_both("masked_fill"))
def _masked_fill(c: Call, x: Value, mask: Value, fill: Operand) -> Value:
    return mask.where(fill, x, c.dtype)


@lowers("gelu")
def _gelu(c: Call, x: Value, approximate: str) -> Value:
    return x.apply("Gelu", approximate=approximate)


@lowers("hardtanh")
def _hardtanh(c: Call, x: Value, low: float, high: float) -> Value:
    return _hard_tanh(x, low, high)


@lowers("leaky_relu")
def _leaky_relu(c: Call, x: Value, slope: float) -> Value:
    return (x > 0).where(x, x * slope)


@lowers("elu")
def _elu(c: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    # The branch that is not taken must stay finite, or its zero gradient would become NaN.
    negative = ((x > 0).where(0, x) * input_scale).apply("ortt::Expm1") * (alpha * scale)
    return (x > 0).where(x * scale, negative)


@lowers("softplus")
def _softplus(c: Call, x: Value, beta: float, threshold: float) -> Value:
    is_linear = x * beta > threshold
    return is_linear.where(x, is_linear.where(0, x * beta).apply("Exp").apply("ortt::Log1p") / beta)


@lowers("glu")
def _glu(c: Call, x: Value, dim: int) -> Value:
    half = x.size(dim) // 2
    return x.slice(dim, 0, half) * x.slice(dim, half).apply("Sigmoid")
