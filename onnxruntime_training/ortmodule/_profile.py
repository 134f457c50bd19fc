"""Where the time of a module's graphs goes, for `report`, `profile` and torch's profiler."""

import collections
import json
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _C
from .. import _torch_private as private

_Result = TypeVar("_Result")

_LAYER = re.compile(r"node '(.*)/[^/]*' \(")
_NO_LAYER = "(no layer)"
_ROWS = 15


class Event(NamedTuple):
    operator: str
    description: str
    seconds: float
    start: float  # On the clock of time.monotonic().
    thread: int

    @property
    def layer(self) -> str:
        found = _LAYER.search(self.description)
        return found[1] if found else _NO_LAYER


class Profile:
    """The kernels that ran, forward and backward. Printing it gives the slowest in two tables."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def by_operator(self) -> dict[str, float]:
        """The seconds in each of the runtime's operators, from the slowest."""
        return self._totals(lambda event: event.operator)

    def by_layer(self) -> dict[str, float]:
        """The same by the innermost module, as `named_modules` names it."""
        return self._totals(lambda event: event.layer)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for Perfetto or chrome://tracing."""
        events = [
            {"name": e.operator, "ph": "X", "ts": e.start * 1e6, "dur": e.seconds * 1e6}
            | {
                "pid": os.getpid(),
                "tid": e.thread,
                "args": {"layer": e.layer, "node": e.description},
            }
            for e in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def __str__(self) -> str:
        if not self._events:
            return "No call ran in the runtime."
        return f"{_table('operator', self.by_operator())}\n\n{_table('layer', self.by_layer())}"

    def _totals(self, key: Callable[[Event], str]) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for event in self._events:
            totals[key(event)] += event.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _table(heading: str, totals: dict[str, float]) -> str:
    rows, whole = list(totals.items()), sum(totals.values())
    if len(rest := rows[_ROWS:]) > 1:
        rows[_ROWS:] = [(f"{len(rest)} others", sum(seconds for _, seconds in rest))]
    lines = [f"{seconds * 1e3:10.3f} {seconds / whole:7.1%}  {name}" for name, seconds in rows]
    return "\n".join([f"{'ms':>10} {'share':>7}  {heading}", *lines])


class Meter:
    """Times the runs of one wrapper's graphs, those of its pieces included."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.profiles: list[Profile] = []  # The profiles that are recording.

    def run(self, graph: Callable[..., _Result], *arguments: Any) -> _Result:
        """Times `graph`, passing it `arguments` and then a kernel profile, or None."""
        annotate = _annotate if private.is_profiling() else None
        kernels = _C.Profile(annotate, bool(self.profiles)) if annotate or self.profiles else None
        started = time.perf_counter()
        try:
            return graph(*arguments, kernels)
        finally:
            self.seconds += time.perf_counter() - started
            if kernels:
                events = [Event(*event, threading.get_native_id()) for event in kernels.events()]
                for profile in self.profiles:
                    profile._events += events


def _annotate(operator: str, description: str) -> Callable[[], object]:
    """Opens a range in torch's profiler, and returns the function that closes it."""
    scope = torch.profiler.record_function(f"ortt::{operator.removeprefix('ortt::')}", description)
    scope.__enter__()
    return lambda: scope.__exit__(None, None, None)
