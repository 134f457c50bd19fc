"""Half types. As in eager, an operator computes in float32 and rounds its result."""

import dataclasses
from typing import Any

import torch

from .. import _torch_private as private
from .._element_types import HALVES
from .graph import Value
from .host import map_values


def is_autocast(op: Any, device: torch.device) -> bool:
    """Whether autocast is on, and chooses the types of the operator's inputs."""
    return torch.is_autocast_enabled(device.type) and private.has_autocast_rule(op, device.type)


def widened(op: Any, arguments: list[Any], example: Any) -> list[Any]:
    """A rule's arguments in float32. Where autocast lowers the operator, they are rounded first."""
    first = example[0] if isinstance(example, list | tuple) and example else example
    result = getattr(first, "dtype", None)
    lowers = result in HALVES and is_autocast(op, first.device)

    def widen(value: Value) -> Value:
        is_rounded = lowers and value.reference and value.dtype in (torch.float32, *HALVES)
        narrow = value.to(result) if result and is_rounded else value
        if narrow.dtype not in HALVES:
            return value
        return dataclasses.replace(
            narrow.to(torch.float32), example=value.example, reference=value.reference
        )

    return list(map_values(arguments, widen))
