"""What one trace may do: which sizes stay free, which branches it assumes, and for how long."""

import dataclasses
from collections.abc import Container, Sequence

from .._errors import CaptureError


class TooSlowError(CaptureError):
    """Tracing passed its time limit."""


@dataclasses.dataclass(frozen=True)
class Branch:
    """A branch on data that a trace assumed to go one way."""

    place: str | None
    follows_chance: bool  # A random draw has a say in it.


@dataclasses.dataclass(frozen=True)
class Terms:
    free_axes: Sequence[Sequence[bool]]  # For each of the call's tensors.
    # The places where a branch on data may not be assumed to go as it went. None means all.
    doubted: Container[str | None] | None = None
    seconds: float = float("inf")  # Of this thread's processor time, apart from a share per step.
    is_compiling: bool = True  # What `torch.compiler.is_compiling()` tells forward.
