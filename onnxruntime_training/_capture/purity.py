"""The compiled code that forward may use. Any other may hide state or effects from a trace."""

import functools
import re
import struct
import sys
import types
from typing import Any

from .. import _torch_private as private

_HARMLESS_PACKAGES = frozenset(
    {
        *("torch", "numpy", "optree", "builtins", "types", "typing", "abc", "ast", "opcode", "sys"),
        *("math", "cmath", "decimal", "statistics", "operator", "functools", "itertools"),
        *("collections", "heapq", "bisect", "array", "weakref", "contextvars", "thread", "gc"),
        *("re", "sre", "string", "unicodedata", "codecs", "json", "struct", "binascii"),
        *("datetime", "warnings", "tokenize"),
    }
)
# These packages' functions are harmless too, but their objects change as they are used.
_STREAM_PACKAGES = frozenset({"hashlib", "blake2", "zlib"})
# The functions of the packages above that read or change something outside Python's objects.
_EXCEPTIONS = frozenset(
    {
        *("print", "input", "breakpoint", "now", "today", "utcnow", "fromfile", "tofile"),
        *("start_new_thread", "start_joinable_thread", "initial_seed", "locked"),
    }
)
_PATH_FUNCTIONS = frozenset({"fspath", "_path_normpath", "_path_splitroot_ex"})
# A call that these parts of torch make counts as their caller's. The rest of torch makes calls only
# for its own bookkeeping.
_TORCH_HELPERS = re.compile(r"torch(\.(backends|hub|random|serialization|utils\.tensorboard)\b.*)?")
_GETTER = re.compile(r"_?(get|is|are)_\w+")


class _Plain:
    pass


def package_of(module_name: object) -> str:
    """A compiled module such as `_json` counts with the package that it serves."""
    return str(module_name).partition(".")[0].lstrip("_")


def _only_computes(module_name: object, function_name: str) -> bool:
    package = package_of(module_name)
    is_listed = package in _HARMLESS_PACKAGES or package in _STREAM_PACKAGES
    return is_listed and function_name not in _EXCEPTIONS


def is_pure(function: Any) -> bool:
    """Whether a function or a bound method that is written in C has no hidden state or effects."""
    name, owner = function.__name__, function.__self__
    if home := function.__module__ or (isinstance(owner, types.ModuleType) and owner.__name__):
        return name in _PATH_FUNCTIONS or _only_computes(home, name)
    return _is_pure_method(owner if isinstance(owner, type) else type(owner), name)


def is_compiled(value: object) -> bool:
    return isinstance(value, types.BuiltinFunctionType)


@functools.lru_cache(maxsize=1024)
def _is_pure_method(kind: type, name: str) -> bool:
    # A class in Python may override the method, and call the built-in one through super().
    homes = [base.__module__ for base in kind.__mro__ if name in vars(base)]
    return _only_computes(homes[-1] if homes else "builtins", name)


def reads_a_setting(function: Any) -> bool:
    """Whether it may be one of torch's functions such as `get_num_threads`."""
    return function.__module__ in ("torch", private.EXTENSION_MODULE) and bool(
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
    """Whether instances have room only for their attributes, and so for no hidden C fields."""
    room = _Plain.__basicsize__ + struct.calcsize("P") * len(slots_of(kind))
    is_in_python = any({"__dict__", "__slots__"} & vars(base).keys() for base in kind.__mro__)
    return kind is types.SimpleNamespace or (is_in_python and kind.__basicsize__ <= room)


def hides_state(kind: type) -> bool:
    """Whether its instances may change in ways that no snapshot shows."""
    packages = {package_of(base.__module__) for base in kind.__mro__[:-1] or [object]}
    return packages.isdisjoint(_HARMLESS_PACKAGES) and not has_only_attributes(kind)
