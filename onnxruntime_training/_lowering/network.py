"""Products, normalisation and attention."""

from collections.abc import Sequence
from typing import Any

import torch

from .._torch_kernels import attention_kernels
from .creation import dropout
from .graph import Operand, Size, Value
from .reductions import moments, safe_softmax, unbiased
from .table import Call, decline_unless, lowers

lowers("matmul", "mm", "bmm", "mv", "dot", "vdot")(lambda c, a, b: a @ b)


def affine(x: Value, weight: Value, bias: Value | None) -> Value:
    result = x @ weight.permute(range(weight.rank)[::-1])
    return result if bias is None else result + bias


@lowers("linear")
def _linear(c: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return affine(x, weight, bias)


@lowers("addmm", "baddbmm", "addmv")
def _addmm(c: Call, bias: Value, a: Value, b: Value, beta: float, alpha: Operand) -> Value:
    # With beta = 0 the bias is not read at all, so a NaN in it does not spread.
    unread = c.graph.tensor(False, torch.bool).where(bias, 0)
    return (a @ b) * alpha + (unread if beta == 0 else bias * beta)


@lowers("bilinear")
def _bilinear(c: Call, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    result = a.apply("Einsum", weight, b, equation="...i,oij,...j->...o")
    return result if bias is None else result + bias


@lowers("addr")
def _addr(c: Call, x: Value, a: Value, b: Value, beta: float, alpha: Operand) -> Value:
    decline_unless(c.dtype == x.dtype == a.dtype == b.dtype != torch.bool)
    return _addmm(c, x, a.unsqueeze(1), b.unsqueeze(0), beta, alpha)


@lowers("addbmm")
def _addbmm(c: Call, x: Value, a: Value, b: Value, beta: float, alpha: Operand) -> Value:
    inner = a.size(0) * a.size(2)
    rows = a.permute([1, 0, 2]).reshape([a.size(1), inner])
    return _addmm(c, x, rows, b.reshape([inner, b.size(2)]), beta, alpha)


@lowers("_weight_norm")
def _weight_norm(c: Call, direction: Value, length: Value, dim: int) -> Value:
    axes = [axis for axis in range(direction.rank) if axis != dim]
    decline_unless(dim >= -1)
    return direction * (length / (direction**2).reduce("ReduceSum", axes, dim != -1).apply("Sqrt"))


@lowers("linalg_cross")
def _cross(c: Call, a: Value, b: Value, dim: int) -> Value:
    def turned(x: Value, by: int) -> Value:
        return x.apply("Gather", c.graph.integers([(i + by) % 3 for i in range(3)]), axis=dim)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


lowers("linalg_det")(lambda c, x: x.apply("Det"))


def _standardized(
    x: Value,
    mean: Value | None,
    variance: Value,
    epsilon: float,
    *affine: Value | None,
    per_channel: bool = False,
) -> Value:
    """`affine` is the weight, and then the bias."""
    converted = (None if p is None else p.to(x.dtype) for p in affine)
    operands = mean, variance, x.graph.tensor(epsilon, x.dtype), *converted
    return x.apply("ortt::Standardize", *operands, per_channel=int(per_channel))


def _per_channel(x: Value, *parameters: Value | None) -> list[Any]:
    """They get the shape of the moments, so that equal sums in their gradients are merged."""
    return [None if p is None else p.reshape([1, -1, *[1] * (x.rank - 2)]) for p in parameters]


@lowers("layer_norm")
def _layer_norm(
    c: Call,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: Any,
) -> Value:
    mean, variance = moments(x, range(-len(shape), 0))
    return _standardized(x, mean, variance, epsilon, weight, bias)


@lowers("rms_norm")
def _rms_norm(
    c: Call, x: Value, shape: Sequence[Size], weight: Value | None, epsilon: float | None
) -> Value:
    power = (x**2).reduce("ReduceMean", range(-len(shape), 0), keep=True)
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    return _standardized(x, None, power, epsilon, weight)


@lowers("group_norm")
def _group_norm(
    c: Call,
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: Any,
) -> Value:
    count = c.graph.tensor(groups, torch.int64)
    mean, variance = c.graph.ops("ortt::GroupMoments", [x, count], [x.dtype] * 2)
    return _standardized(
        x, mean, variance, epsilon, *_per_channel(x, weight, bias), per_channel=True
    )


def _running_norm(batch_axes: list[int], *names: str) -> None:
    @lowers(*names)
    def rule(
        c: Call,
        x: Value,
        weight: Value | None,
        bias: Value | None,
        running_mean: Value | None,
        running_variance: Value | None,
        uses_batch: bool,
        momentum: Operand,
        epsilon: float,
        *_: Any,
    ) -> Value:
        weight, bias, mean, variance = _per_channel(x, weight, bias, running_mean, running_variance)
        if uses_batch:
            mean, variance = moments(x, [*batch_axes, *range(2, x.rank)])
            is_empty = x.count().equals(0)
            (is_empty | (x.count() > mean.count())).require(
                "Expected more than 1 value per channel when training"
            )
            for running, new in ((running_mean, mean), (running_variance, unbiased(variance, x))):
                if running is not None:
                    average = new.reduce("ReduceMean", [0]).reshape([-1])
                    moved = running * (1 - momentum) + average * momentum
                    c.overwrite(running, is_empty.where(running, moved))
        return _standardized(x, mean, variance, epsilon, weight, bias, per_channel=True)


_running_norm([0], "batch_norm", "ortt::batch_norm")
_running_norm([], "instance_norm")


@lowers("scaled_dot_product_attention")
def _attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    ratio: float,
    is_causal: bool,
    scale: "Operand | None",
    shares_heads: bool,
) -> Value:
    graph = c.graph
    if scale is None:
        scale = graph.tensor(query.size(-1), torch.float64) ** -0.5
    operands = [query, key, value]
    leading = 2 if shares_heads else 1
    batches = {str(x.example.shape[: -leading - 1]) for x in operands}
    fits = len(batches) == 1 and 2 <= query.rank <= 4 and (mask is None or mask.rank <= query.rank)
    if not fits:
        decline_unless(not shares_heads)
        return _plain_attention(c, query, key, value, mask, ratio, is_causal, scale)
    missing = range(4 - query.rank)
    seed, stream = graph.draw() if ratio else (None, 0)
    numbers = [graph.tensor(number, torch.float64) for number in (scale, ratio)]
    operands = [x.unsqueeze(*missing) for x in operands]
    settings: dict[str, Any] = {"is_causal": int(is_causal), "stream": stream}
    dtype = c.result.dtype
    kernels = attention_kernels(c.result, c.enabled_attention)
    if graph.may_borrow and kernels and _suits_torch(mask, c.result):
        if mask is not None and mask.dtype == torch.bool:
            added = mask.where(graph.tensor(0, dtype), graph.tensor(-torch.inf, dtype))
            mask = added.apply("ortt::UnlessCausal")
        inputs = [
            *(x.to(dtype) for x in operands),
            *numbers,
            None if mask is None else mask.to(dtype),
            seed,
        ]
        types = [dtype, torch.float32, torch.int64]
        result = graph.ops("ortt::TorchAttention", inputs, types, kernels=kernels, **settings)[0]
    else:
        if mask is not None and mask.dtype != torch.bool:
            mask = c.promoted(mask)
        inputs = [*operands, *numbers, mask, seed]
        result = graph.ops("ortt::Attention", inputs, [c.dtype] * 2, **settings)[0]
    return result.squeeze(*missing)


def _suits_torch(mask: Value | None, result: torch.Tensor) -> bool:
    """torch's kernels give a mask no gradient here, and need it in the type of their result."""
    if mask is None or mask.dtype == torch.bool:
        return True
    is_rounded = torch.is_autocast_enabled(result.device.type)
    return not mask.requires_grad and (is_rounded or mask.example.dtype == result.dtype)


def _plain_attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    ratio: float,
    is_causal: bool,
    scale: Operand,
) -> Value:
    """For batches that broadcast."""
    scores = query @ key.permute([*range(key.rank - 2), key.rank - 1, key.rank - 2]) * scale
    if is_causal:
        visible = c.graph.arange(key.size(-2)) <= c.graph.arange(query.size(-2)).unsqueeze(1)
        scores = visible.where(scores, -torch.inf)
    if mask is not None:
        scores = mask.where(scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return dropout(c, safe_softmax(c, scores, -1), ratio, True) @ value
