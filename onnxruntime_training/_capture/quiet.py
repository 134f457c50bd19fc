"""Silences torch's logs and warnings during a trace, since we report any failure ourselves."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _Filter:
    """A filter for both logging and warnings, which drops only the tracing thread's messages."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def filter(self, _record: logging.LogRecord) -> bool:
        return threading.get_ident() != self.thread

    def match(self, module_name: str) -> bool:
        return threading.get_ident() == self.thread and module_name.startswith("torch")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
    loggers, own = list(map(logging.getLogger, names)), _Filter()
    rules: Any = warnings.filters
    rules.insert(0, rule := ("ignore", None, Warning, own, 0))
    for logger in loggers:
        logger.addFilter(own)
    try:
        yield
    finally:
        own.thread = None  # `catch_warnings` may have copied the rule.
        for logger in loggers:
            logger.removeFilter(own)
        if rule in rules:
            rules.remove(rule)
