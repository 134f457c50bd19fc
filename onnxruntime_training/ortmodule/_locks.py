"""Locks that let one thread at a time run a module whose capture changes its buffers.

A run reads buffers at its start and writes them at its end, so two at once would lose an update.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_LOCKS = WeakIdKeyDictionary()  # By module, since two wrappers may share a submodule.
_UNLOCKED = contextlib.nullcontext()


class BufferLocks:
    """Locks nothing until `create` is called."""

    def __init__(self) -> None:
        self._locks: list[threading.RLock] = []

    def create(self, module: nn.Module) -> None:
        if self._locks:
            return
        own = threading.RLock()
        holders = [module, *(part for part in module.modules() if list(part.buffers(False)))]
        self._locks = sorted({_LOCKS.setdefault(holder, own) for holder in holders}, key=id)

    def held(self) -> contextlib.AbstractContextManager[None]:
        return self._holding_locks() if self._locks else _UNLOCKED

    @contextlib.contextmanager
    def _holding_locks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            yield
