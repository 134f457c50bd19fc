"""A capture of a module under some conditions, and the cache that finds the one for a call."""

import dataclasses
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _C
from .._capture.arguments import Arguments, snapshot_of
from .._capture.functions import Recording
from .._capture.guards import StateGuard, TraceGuard
from .._capture.snapshot import Scope
from .._capture.template import Filling, Template
from .._capture.trace import forward_line, snapshot_of_module, trace
from .._errors import CaptureError
from .._lowering import lower
from ._bridge import Executable
from ._options import DebugOptions

_CAPACITY = 16


@dataclasses.dataclass(eq=False)
class Refusal:
    """The knowledge that calls with this key and state cannot be captured."""

    key: object
    state: StateGuard
    cause: str

    def admits(self, arguments: Arguments) -> bool:
        return True


class Capture:
    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        key: object,
        scope: Scope,
        recording: Recording | None,
        options: DebugOptions,
        number: int,
    ) -> None:
        traced = trace(module, arguments, scope, recording)
        snapshot = snapshot_of_module(module, scope)
        paths = snapshot.path_of | snapshot_of(arguments.args, arguments.kwargs).path_of
        names = [
            f"{paths.get(id(t), 'tensor').removeprefix('self.')}#{i}"
            for i, t in enumerate(traced.inputs)
        ]
        try:
            lowered = lower(traced, names)
            self.executable = Executable(lowered)
        except (CaptureError, _C.UnsupportedError) as error:
            raise CaptureError(
                str(error), None if "(at " in str(error) else forward_line(module)
            ) from error
        self.key = key
        self.state = StateGuard(snapshot)
        # After lowering, which may assume more about the sizes.
        self._guard = TraceGuard(traced, arguments, snapshot)
        self._positions = [self._guard.input_positions[index] for index in lowered.inputs]
        self.input_names = [names[index].rpartition("#")[0] for index in lowered.inputs]
        self._result: Template = traced.result
        self.is_verified = False
        if options.save_onnx:
            stem = "_".join(filter(None, (options.onnx_prefix, f"capture{number}")))
            forward, *backward = self.executable.program.graphs()
            graphs = {"lowered": lowered.model.SerializeToString(), "forward": forward}
            for stage, graph in (
                graphs | {f"backward{i}": g for i, g in enumerate(backward)}
            ).items():
                Path(options.save_path, f"{stem}_{stage}.onnx").write_bytes(graph)

    def admits(self, arguments: Arguments) -> bool:
        return self._guard.admits(arguments, self.state.snapshot)

    def bind(self, arguments: Arguments) -> tuple[list[torch.Tensor], list[object]]:
        """The program's inputs, and the objects that its templates name."""
        snapshot = self.state.snapshot
        tensors = arguments.tensors + snapshot.tensors
        return [tensors[position] for position in self._positions], self._guard.objects(
            arguments, snapshot
        )

    def result(
        self, leaves: list[Any], objects: list[object]
    ) -> tuple[Any, list[tuple[nn.Module, str, Any]]]:
        """Forward's result, and the attributes that it assigns."""
        return self._result(Filling(leaves, objects))  # type: ignore[no-any-return]


class Cache:
    """The most recently used come first."""

    def __init__(self) -> None:
        self._entries: list[Capture | Refusal] = []
        self._lock = threading.Lock()

    def find(self, key: object, arguments: Arguments) -> Capture | Refusal | None:
        entries = self._entries
        refusal = None  # It says nothing of shapes, so a capture for these ones comes before it.
        # Switching back to an earlier state, as from eval to train, needs no new snapshot.
        for check in (StateGuard.is_untouched, StateGuard.holds):
            for entry in entries:
                if entry.key == key and check(entry.state) and entry.admits(arguments):
                    if isinstance(entry, Refusal):
                        refusal = refusal or entry
                        continue
                    if entry is not entries[0]:
                        self.add(entry)
                    return entry
            if refusal:
                return refusal
        return None

    def add(self, entry: Capture | Refusal) -> None:
        with self._lock:
            self._entries = [entry, *(e for e in self._entries if e is not entry)][:_CAPACITY]

    def remove(self, entry: Capture | Refusal) -> None:
        with self._lock:
            self._entries = [e for e in self._entries if e is not entry]

    def why_unsettled(self, key: object, module: nn.Module) -> str:
        """Why call after call needs a new capture."""
        changed = "the arguments"
        for latest in self._entries[:1]:
            if isinstance(latest, Refusal):
                return latest.cause
            if latest.key == key:
                then = latest.state.snapshot
                changed = "a shape" if latest.state.holds() else then.difference(then.retaken())
        cause = f"{changed} changed too often to keep capturing the module again"
        return str(CaptureError(cause, forward_line(module)))
