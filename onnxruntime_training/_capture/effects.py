"""A trace's changes to Python state: undoes them, and finds those that later calls can repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch_private as private
from .._errors import CaptureError, NeedsPythonError
from .observer import Observer
from .snapshot import Snapshot
from .template import holds_trace
from .watches import ContainerWatch, Watch


class SideEffectError(NeedsPythonError):
    """Forward changes Python state, so the next call may well need another trace."""


class Assignment(NamedTuple):
    """Tensors, a size or a flag that forward stores on a module. Each call stores it again."""

    module: nn.Module
    name: str
    value: object


class Effects:
    """Sorts forward's changes to Python state into Assignments and lazy initialisation.

    Any change but an Assignment must be lazy initialisation, such as filling in a config. It is
    kept if a second trace shows that it happens only once.
    """

    def __init__(self, observer: Observer, argument_state: Snapshot) -> None:
        # To raise if the initialisation turns out to happen on every call.
        self.set_up_error: SideEffectError | None = None
        # The contents of each container after initialisation, without any traced values.
        self._set_up: dict[ContainerWatch, Any] = {}
        self._observer = observer
        self._state = observer.state
        self._argument_state = argument_state
        self._modes = _modes()

    def assignments(self) -> list[Assignment]:
        """Returns the Assignments. Raises for a change that can be neither repeated nor kept."""
        if _modes() != self._modes:
            raise CaptureError("forward leaves grad mode or the default dtype changed")
        assignments = []
        changes = self._changes()
        for watch, key, value in changes:
            if isinstance(watch, ContainerWatch) and watch in self._state.watches:
                traced = [k for w, k, v in changes if w is watch and holds_trace(v)]
                self._set_up[watch] = watch.contents(except_for=traced)
                if isinstance(watch.owner, nn.Module) and _is_assignment(watch, watch.owner, value):
                    assignments.append(Assignment(watch.owner, str(key), value))
                    continue
            place = self._observer.assigned_at.get((id(watch.owner), key))
            error = SideEffectError(f"forward changes {watch.describe(key)}", place)
            if holds_trace(value) or watch not in self._set_up:
                raise error
            self.set_up_error = self.set_up_error or error
        return assignments

    def undo(self) -> None:
        for watch in dict.fromkeys(watch for watch, *_ in self._changes()):
            watch.restore()
        for value in self._state.objects:
            if hasattr(type(value), "cache_clear") and holds_trace(value):
                value.cache_clear()  # type: ignore[attr-defined]
        if _modes() != self._modes:
            torch.set_grad_enabled(self._modes[0])
            torch.set_default_dtype(self._modes[1])

    def redo_set_up(self) -> None:
        for watch, contents in self._set_up.items():
            watch.fill(contents)

    def _changes(self) -> list[tuple[Watch, object, object]]:
        return [*self._state.changes(), *self._argument_state.changes()]


def _modes() -> tuple[bool, torch.dtype]:
    return torch.is_grad_enabled(), torch.get_default_dtype()


def _is_assignment(watch: ContainerWatch, module: nn.Module, value: object) -> bool:
    is_attribute = watch.container is vars(module) or watch.container is private.buffers_of(module)
    items = value if type(value) in (list, tuple) and isinstance(value, Sequence) else []
    are_tensors = bool(items) and all(isinstance(item, torch.Tensor) for item in items)
    return is_attribute and (are_tensors or isinstance(value, torch.Tensor | torch.SymInt | bool))
