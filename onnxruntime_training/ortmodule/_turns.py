"""Makes threads take turns at a module whose capture changes its buffers.

A run reads buffers at its start and writes them at its end, so two at once would lose an update.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_LOCKS = WeakIdKeyDictionary()  # By module, since wrappers may share a part.
_NO_TURN = contextlib.nullcontext()


class Turns:
    def __init__(self) -> None:
        self._locks: list[threading.RLock] = []

    def begin(self, module: nn.Module) -> None:
        if self._locks:
            return
        own = threading.RLock()
        holders = [module, *(part for part in module.modules() if list(part.buffers(False)))]
        self._locks = sorted({_LOCKS.setdefault(holder, own) for holder in holders}, key=id)

    def take(self) -> contextlib.AbstractContextManager[None]:
        return self._holding_locks() if self._locks else _NO_TURN

    @contextlib.contextmanager
    def _holding_locks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            yield
