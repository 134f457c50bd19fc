"""The settings of one trace: its symbolic sizes, the branches it may assume, its time limit."""

import dataclasses
from collections.abc import Container, Sequence

from .._errors import CaptureError
from .selection import Selection


class TooSlowError(CaptureError):
    """Tracing passed its time limit."""


@dataclasses.dataclass(frozen=True)
class Branch:
    """A branch on data that a trace assumed to go one way."""

    place: str | None
    follows_chance: bool  # The condition depends on a random draw.


@dataclasses.dataclass(frozen=True)
class Terms:
    free_axes: Sequence[Sequence[bool]]  # For each of the call's tensors, which axes are symbolic.
    # The source lines whose branches on data must not be assumed. None means every line.
    doubted: Container[str | None] | None = None
    # The limit on this thread's CPU time. Each recorded step extends it a little.
    seconds: float = float("inf")
    is_compiling: bool = True  # What `torch.compiler.is_compiling()` returns in forward.
    selection: Selection | None = None  # The results to compute. None means all of them.
