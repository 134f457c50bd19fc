"""Hides what torch says about a trace, since a failure is reported in our own words."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _Filter:
    """For both logging and warnings. It lets through all that other threads say."""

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
