"""Templates, which rebuild a traced Python structure with the tensors of a later call."""

import collections
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .. import _torch_private as private
from .._errors import CaptureError
from .snapshot import ATOMS
from .tape import SYMBOLS
from .watches import MISSING, cell_contents, plain_type


class Filling(NamedTuple):
    leaves: Sequence[Any]  # The tensors and sizes that the trace computed.
    objects: Sequence[object]  # The objects that existed before the call.


Template = Callable[[Filling], Any]


@dataclasses.dataclass
class TemplateMaker:
    """Makes templates of structures, and collects their distinct tensors and symbols as leaves."""

    find_object: Callable[[object], int | None]
    fixes_numbers: bool = False  # Traced floats and bools become constants, under a guard.
    leaves: list[Any] = dataclasses.field(default_factory=list)
    _open: set[int] = dataclasses.field(default_factory=set)

    def __call__(self, value: Any) -> Template:
        if self.fixes_numbers and isinstance(value, torch.SymFloat | torch.SymBool):
            value = float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if isinstance(value, (torch.Tensor, *SYMBOLS)):
            return self._of_leaf(value)
        if isinstance(value, (*ATOMS, type, types.ModuleType)) or value is MISSING:
            return lambda _: value
        if (index := self.find_object(value)) is not None:
            return lambda filling: filling.objects[index]
        if id(value) in self._open:
            raise CaptureError(f"forward makes a {type(value).__name__} that contains itself")
        self._open.add(id(value))
        try:
            return self._of_new_object(value)
        finally:
            self._open.remove(id(value))

    def slot_of(self, leaf: object) -> int:
        for slot, known in enumerate(self.leaves):
            if known is leaf:
                return slot
        self.leaves.append(leaf)
        return len(self.leaves) - 1

    def _of_leaf(self, leaf: Any) -> Template:
        count, slot = len(self.leaves), self.slot_of(leaf)
        is_new = slot == count and private.is_fake(leaf)
        if not (added := private.fakes().added_attributes(leaf) if is_new else None):
            return lambda filling: filling.leaves[slot]
        attributes = self(added)

        def with_attributes(filling: Filling) -> Any:
            vars(filling.leaves[slot]).update(attributes(filling))
            return filling.leaves[slot]

        return with_attributes

    def _built(self, build: Callable[[list[Any]], Any], parts: Any) -> Template:
        templates = [self(part) for part in parts]
        return lambda filling: build([template(filling) for template in templates])

    def _of_new_object(self, value: Any) -> Template:
        kind = type(value)
        if isinstance(value, tuple):
            return self._built(getattr(kind, "_make", kind), value)
        if kind in (list, set, frozenset):
            return self._built(kind, value)
        if kind is dict:
            keys = list(value)
            return self._built(lambda items: dict(zip(keys, items, strict=True)), value.values())
        if kind in (np.ndarray, bytearray):
            return lambda _: value.copy()
        if kind is slice:
            return self._built(lambda parts: slice(*parts), (value.start, value.stop, value.step))
        if kind is types.MethodType:
            return self._built(lambda parts: kind(*parts), (value.__func__, value.__self__))
        if kind is functools.partial:
            parts: tuple[Any, ...] = (value.func, value.args, value.keywords)
            return self._built(lambda p: functools.partial(p[0], *p[1], **p[2]), parts)
        if kind is types.FunctionType and value.__closure__:
            parts = (
                value.__defaults__,
                value.__kwdefaults__,
                *map(cell_contents, value.__closure__),
            )
            return self._built(functools.partial(_function_like, value), parts)
        if isinstance(value, dict | list) or dataclasses.is_dataclass(value) or holds_trace(value):
            return self._of_instance(value)
        return lambda _: value

    def _of_instance(self, value: Any) -> Template:
        kind = type(value)
        slots = {name for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
        if isinstance(value, collections.defaultdict):
            slots.add("default_factory")
        if not (slots or hasattr(value, "__dict__")) or callable(value):
            raise CaptureError(f"forward puts tensors in a {kind.__name__}, which cannot be copied")
        named = {
            name: getattr(value, name)
            for name in slots - {"__dict__", "__weakref__"}
            if hasattr(value, name)
        }
        items = (
            dict(value)
            if isinstance(value, dict)
            else list(value)
            if isinstance(value, list)
            else None
        )
        parts = (items, dict(getattr(value, "__dict__", {})), named)
        return self._built(functools.partial(_instance_of, kind), parts)


def _instance_of(kind: Any, parts: list[Any]) -> object:
    """Bypasses the class's own methods, which may check or convert what they are given."""
    items, attributes, slots = parts
    instance = kind.__new__(kind)
    if isinstance(items, list):
        list.extend(instance, items)
    elif items:
        for key, item in items.items():
            plain_type(instance).__setitem__(instance, key, item)
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    return instance


def _function_like(original: types.FunctionType, parts: list[Any]) -> types.FunctionType:
    defaults, keyword_defaults, *variables = parts
    cells = tuple(types.CellType() if v is MISSING else types.CellType(v) for v in variables)
    function = types.FunctionType(original.__code__, original.__globals__, None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def holds_trace(root: object) -> bool:
    """Whether an object refers, however indirectly, to a fake tensor or a symbolic number."""
    seen = {id(root)}
    pending = [root]
    while pending:
        value = pending.pop()
        if private.is_fake(value) or isinstance(value, SYMBOLS):
            return True
        if isinstance(value, types.FunctionType):
            parts = [value.__defaults__, *(value.__closure__ or ())]
        elif isinstance(value, (*ATOMS, type, types.ModuleType, torch.Tensor, nn.Module)):
            continue
        else:
            parts = gc.get_referents(value)
        pending += (part for part in parts if id(part) not in seen)
        seen.update(map(id, parts))
    return False
