"""What the runtime says that it rewrote, and which kernels it ran."""

import contextlib
import re

from onnxruntime_training import profile


class RewriteLog:
    def __init__(self, capfd):
        self._capfd, self._text = capfd, ""

    def _lines(self, name, verb):
        self._text += self._capfd.readouterr().err
        return re.findall(rf"^ortt: {name} {verb} (.*)$", self._text, re.MULTILINE)

    def count(self, name):
        return len(self._lines(name, "replaces"))

    def assert_left(self, name, reason):
        assert self.count(name) == 0
        assert any(reason in line for line in self._lines(name, "leaves")), self._text


@contextlib.contextmanager
def kernels_of(module):
    """A set that holds, after the block, the operators whose kernels ran in it."""
    operators = set()
    with profile(module) as recorded:
        yield operators
    operators.update(recorded.by_operator())
