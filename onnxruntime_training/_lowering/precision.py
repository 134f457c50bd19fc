"""Half types. As in eager, an operator computes in float32 and rounds its result."""

from typing import Any

import torch

from .. import _torch_private as private
from .._capture.tape import signature_of
from .._element_types import HALVES
from .graph import Value
from .host import map_values

# Most of eager's kernels keep a scalar operand of a half tensor in float32. These round it first.
_ROUND_NUMBERS = {"remainder", "fmod", "pow", "hardshrink", "softshrink"}
_ROUND_NUMBERS |= {"clamp", "clamp_min", "clamp_max"}
_ROUND_NUMBERS_ON_CPU = _ROUND_NUMBERS | {"add", "sub", "rsub"}
# These treat a second tensor with no axes as such a scalar.
_SCALINGS = {"mul", "div", "true_divide", "floor_divide"}
_CONVERT_FIRST = {"sum", "nansum", "prod", "cumsum", "cumprod", "softmax", "log_softmax"}


def is_autocast(op: Any, device: torch.device) -> bool:
    """Whether autocast is on, and chooses the types of the operator's inputs."""
    return torch.is_autocast_enabled(device.type) and private.has_autocast_rule(op, device.type)


def widened(op: Any, arguments: list[Any], example: Any) -> list[Any]:
    """A rule's arguments in float32. Where autocast lowers the operator, they are rounded first."""
    first = example[0] if isinstance(example, list | tuple) and example else example
    result = getattr(first, "dtype", None)
    lowers = result in HALVES and is_autocast(op, first.device)

    if result in HALVES and not lowers:
        arguments = _promoted(op, arguments, first)

    def widen(value: Value) -> Value:
        is_rounded = lowers and value.reference and value.dtype in (torch.float32, *HALVES)
        narrow = value.to(result) if result and is_rounded else value
        if narrow.dtype not in HALVES:
            return value
        return narrow.to(torch.float32).shown_as(value.example, value.reference)

    return list(map_values(arguments, widen))


def _promoted(op: Any, arguments: list[Any], result: torch.Tensor) -> list[Any]:
    """The arguments, with those of other types rounded to the result's half type as in eager."""
    name = signature_of(op).name.removesuffix("_")
    tensors = [v.example for v in arguments if isinstance(v, Value) and v.reference]
    # In place, the result can be narrower than the arithmetic.
    is_wider = any(
        t.is_floating_point() and t.dtype != result.dtype and (t.dim() or not result.dim())
        for t in tensors
    )
    is_elementwise = torch.Tag.pointwise in op.tags or name in _ROUND_NUMBERS | _SCALINGS
    if name not in _CONVERT_FIRST and (is_wider or not is_elementwise):
        return arguments
    rounds_numbers = name in (_ROUND_NUMBERS_ON_CPU if result.is_cpu else _ROUND_NUMBERS)

    def rounded(position: int, operand: Any) -> Any:
        if type(operand) in (int, float) and rounds_numbers:
            return torch.tensor(float(operand), dtype=result.dtype, device="cpu").item()
        if not isinstance(operand, Value) or operand.dtype == torch.bool:
            return operand
        is_number = not operand.reference or (name in _SCALINGS and position and not operand.rank)
        if is_number and not rounds_numbers:
            return operand
        return operand.to(result.dtype).shown_as(operand.example, operand.reference)

    return [rounded(position, operand) for position, operand in enumerate(arguments)]
