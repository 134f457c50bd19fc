"""The compiled code that forward may use. Any other may hide state or effects from a trace."""

import functools
import re
import sys
import types
from typing import Any

_HARMLESS_PACKAGES = frozenset(
    {
        *("torch", "numpy", "optree", "builtins", "types", "typing", "abc", "ast", "opcode", "sys"),
        *("math", "cmath", "decimal", "statistics", "operator", "functools", "itertools"),
        *("collections", "heapq", "bisect", "array", "weakref", "contextvars", "thread", "gc"),
        *("re", "sre", "string", "unicodedata", "codecs", "json", "struct", "binascii", "zlib"),
        *("hashlib", "blake2", "datetime", "warnings", "tokenize"),
    }
)
# Their functions that read or change something outside the program's objects.
_EXCEPTIONS = frozenset(
    {
        *("print", "input", "breakpoint", "now", "today", "utcnow", "fromfile", "tofile"),
        *("start_new_thread", "start_joinable_thread", "initial_seed"),
    }
)
# What these parts of torch do is for their caller, unlike the bookkeeping of the rest.
_TORCH_HELPERS = re.compile(r"torch(\.(backends|hub|random|serialization|utils\.tensorboard)\b.*)?")
_GETTER = re.compile(r"_?(get|is|are)_\w+")


class _Plain:
    pass


def _is_harmless(module_name: object) -> bool:
    return str(module_name).partition(".")[0].lstrip("_") in _HARMLESS_PACKAGES


def is_pure(function: Any) -> bool:
    """For a function or a bound method that is written in C."""
    name, owner = function.__name__, function.__self__
    if home := function.__module__ or (isinstance(owner, types.ModuleType) and owner.__name__):
        return name == "fspath" or (name not in _EXCEPTIONS and _is_harmless(home))
    return _is_pure_method(owner if isinstance(owner, type) else type(owner), name)


@functools.lru_cache(maxsize=1024)
def _is_pure_method(kind: type, name: str) -> bool:
    # A class in Python may override the method, and call the built-in one through super().
    homes = [base.__module__ for base in kind.__mro__ if name in vars(base)]
    return name not in _EXCEPTIONS and (not homes or _is_harmless(homes[-1]))


def reads_a_setting(function: Any) -> bool:
    """Whether it may be one of torch's functions such as `get_num_threads`."""
    return function.__module__ in ("torch", "torch._C") and bool(
        _GETTER.fullmatch(function.__name__)
    )


@functools.cache
def acts_for_its_caller(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "test"
    return is_standard or package == "numpy" or bool(_TORCH_HELPERS.fullmatch(str(module_name)))


def slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def has_only_attributes(kind: type) -> bool:
    """Whether its instances are no larger than their attributes explain."""
    room = _Plain.__basicsize__ + tuple.__itemsize__ * len(slots_of(kind))
    is_in_python = any({"__dict__", "__slots__"} & vars(base).keys() for base in kind.__mro__)
    return kind is types.SimpleNamespace or (is_in_python and kind.__basicsize__ <= room)


def hides_state(kind: type) -> bool:
    """Whether its instances may change in ways that no snapshot shows."""
    is_known = any(_is_harmless(base.__module__) for base in kind.__mro__[:-1] or [object])
    return not (is_known or has_only_attributes(kind))
