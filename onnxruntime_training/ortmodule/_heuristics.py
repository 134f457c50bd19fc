"""Heuristics that limit the cost of capturing: which sizes stay dynamic, and when to trace."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping

import torch

from .._capture.arguments import Arguments
from .._capture.terms import Terms

# A trace that exceeds the first limit is made again with fixed sizes. If that exceeds the second
# limit, the capture fails.
SECONDS_WITH_FREE_SIZES = 10.0
SECONDS_WITH_FIXED_SIZES = 30.0
# What one call in pieces may spend on tracing before the rest of it runs eagerly.
SECONDS_FOR_PIECES = 3.0
# A kind of call that has come this often is not rare, however quickly eager runs it.
_MOST_DEFERRALS = 32
# A data-dependent branch that has needed more extra captures than this is left to Python.
_MOST_VARIANTS = 3


class Specialization:
    """Chooses which sizes and branches each trace may fix, from what earlier traces have shown."""

    def __init__(self, *, is_dynamic: bool) -> None:
        self.is_dynamic = is_dynamic
        self.doubted: set[str | None] = set()
        self._variants = collections.Counter[str | None]()
        self._extents: dict[object, set[torch.Size]] = collections.defaultdict(set)

    def terms(
        self, arguments: Arguments, chosen: Mapping[int, list[bool]], *, may_give_up: bool
    ) -> Terms:
        """`chosen` maps a tensor's id to its free axes, where Dynamo has already decided them."""
        axes = [
            chosen[id(t)] if self.is_dynamic and id(t) in chosen else self._free_axes(position, t)
            for position, t in enumerate(arguments.tensors)
        ]
        last = SECONDS_WITH_FIXED_SIZES if may_give_up else float("inf")
        return Terms(axes, self.doubted, SECONDS_WITH_FREE_SIZES if self.is_dynamic else last)

    def _free_axes(self, position: int, tensor: torch.Tensor) -> list[bool]:
        """An image's height and width are slow to trace, so they stay fixed until they vary."""
        if not (self.is_dynamic and tensor.dim() >= 4 and tensor.is_floating_point()):
            return [self.is_dynamic] * tensor.dim()
        extents = self._extents[position, tensor.dim()]
        extents.add(tensor.shape[2:])
        return [True, True] + [len(extents) > 1] * (tensor.dim() - 2)

    def note_variant(self, place: str | None) -> None:
        """Notes that the branch at `place` took a side for which there was no capture."""
        self._variants[place] += 1
        if self._variants[place] > _MOST_VARIANTS:
            self.doubted.add(place)


class Allowance:
    """The time that a module in pieces may spend on tracing. Time spent running refills it.

    There can be hundreds of pieces, so a call traces only some and leaves the rest to later calls.
    """

    def __init__(self) -> None:
        self.seconds_for_a_frame = SECONDS_FOR_PIECES
        self._balance = SECONDS_FOR_PIECES
        self.spent = 0.0
        self.is_waived = False

    def is_spent(self) -> bool:
        return self._balance <= 0 and not self.is_waived

    def spend(self, seconds: float) -> None:
        self._balance -= seconds
        self.spent += seconds

    @contextlib.contextmanager
    def calling(self, *, is_waived: bool) -> Iterator[None]:
        """Wraps one call. The limit is waived if a repeat of the call must run in the same way."""
        self.is_waived, before, started = is_waived, self.spent, time.perf_counter()
        try:
            yield
        finally:
            earned = time.perf_counter() - started - (self.spent - before)
            self._balance = min(self._balance + earned, SECONDS_FOR_PIECES)


@dataclasses.dataclass
class Backlog:
    """The calls of one kind that have been deferred so far, and their time in eager."""

    calls: int = 0
    seconds: float = 0


class Deferral:
    """After the first capture, a new kind of call runs eagerly until a capture would have paid.

    A capture saves about one eager forward in each step. So it is made once the eager forwards of
    that kind have taken as long as the last capture did.
    """

    def __init__(self, allowance: Allowance | None) -> None:
        """`allowance` is given for a piece, whose calls are also deferred while it is spent."""
        self._allowance = allowance
        self._price: float | None = None
        self._captures = collections.Counter[object]()
        self._backlogs: dict[object, Backlog] = {}
        self._repeats_draws = False

    def note_call(self, is_training: bool) -> None:
        """Detects gradient caching, which runs forward in training mode without gradients first."""
        self._repeats_draws |= is_training and not torch.is_grad_enabled()

    def expects_same_draws(self, is_training: bool) -> bool:
        """Whether the caller may repeat a call and expect the same dropout masks."""
        return is_training and self._repeats_draws

    def backlog_for(
        self, arguments: Arguments, is_training: bool, branch: object
    ) -> Backlog | None:
        """The backlog to add this call to if it is to run eagerly, or None to capture it now."""
        if self._allowance and self._allowance.is_waived:
            return None
        if self._allowance and self._allowance.is_spent():
            return Backlog()
        if self.expects_same_draws(is_training) or self._price is None:
            return None
        broad, exact = _kinds(arguments, is_training, branch)
        # A second capture is made at once, since it covers a changed module or image size. More
        # captures suggest that the model fixes its sizes, and then each shape has to pay for its
        # own.
        if branch is None and (self._captures[broad] == 1 or self._captures[exact]):
            return None
        if len(self._backlogs) > 64 * _MOST_DEFERRALS:
            self._backlogs.clear()
        kind = exact if self._captures[broad] and branch is None else broad
        backlog = self._backlogs.setdefault(kind, Backlog())
        if backlog.calls < _MOST_DEFERRALS and backlog.seconds < self._price:
            return backlog
        del self._backlogs[kind]
        return None

    def note_capture(self, arguments: Arguments, is_training: bool, seconds: float) -> None:
        self._price = seconds
        self._captures.update(_kinds(arguments, is_training, None))


def _kinds(arguments: Arguments, is_training: bool, branch: object) -> tuple[object, object]:
    """Two keys for a call: one by which of its sizes are 0 or 1, and one by all its sizes."""
    modes = is_training, torch.is_grad_enabled(), tuple(arguments.kwargs), branch
    shapes = tuple(tensor.shape for tensor in arguments.tensors)
    pattern = tuple(tuple(min(size, 2) for size in shape) for shape in shapes)
    return (modes, pattern), (modes, pattern, shapes)
