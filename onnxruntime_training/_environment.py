"""The process's one set of operators and providers."""

from . import _C

ENVIRONMENT = _C.Environment()
