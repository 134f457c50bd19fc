"""Caches the layouts of each operator's results, keyed by the layouts of its operands.

torch takes up to milliseconds to work out symbolic sizes, and a model's layers repeat. The guards
that the first call added still hold, so a later call only needs new fake tensors of the same
layout.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private as private
from .tape import SYMBOLS, Slot, slots_in

if TYPE_CHECKING:
    from .._torch_private.symbolic import Fakes, Layout

_DETACH = torch.ops.aten.detach.default


@dataclasses.dataclass(frozen=True)
class _Result:
    layout: Layout
    kind: int
    requires_grad: bool
    is_view: bool  # Whether it is a view of the first operand.


# The cache entry of an operator that returns its first operand unchanged.
UNCHANGED: list[_Result] = []


class Precedents:
    def __init__(self, fakes: Fakes) -> None:
        self.fakes = fakes
        self._kinds: dict[object, int] = {}
        self._known: dict[object, tuple[type | None, list[_Result]]] = {}

    def describe(self, argument: Any) -> object:
        """A key that is equal for arguments that differ only in their tensors' contents."""
        kind = type(argument)
        if kind is Slot:
            return self._kind_of(argument), argument.example.requires_grad
        if kind is list:
            return tuple([self.describe(item) for item in argument])
        return kind, private.expression_of(argument) if kind in SYMBOLS else argument

    def _kind_of(self, slot: Slot) -> int:
        if slot.kind is None:
            x = slot.example
            sizes = (*x.shape, *x.stride()) if x.layout == torch.strided else (id(slot),)
            flags = x.dtype, x.device, x.is_conj(), x.is_neg(), x.is_inference()
            description = flags, tuple(map(private.expression_of, sizes))
            slot.kind = self._kinds.setdefault(description, len(self._kinds))
        return slot.kind

    def repeat(self, key: object, first: Any) -> tuple[Any, Any] | None:
        """New results and slots from the cache, or None on a miss. `first` is the first operand."""
        if (known := self._known.get(key)) is None:
            return None
        container, results = known
        if results is UNCHANGED:
            return first.example, None
        slots = [Slot(self._make(result, first), None, result.kind) for result in results]
        if container is None:
            return slots[0].example, slots[0]
        return container(slot.example for slot in slots), slots

    def _make(self, result: _Result, first: Any) -> torch.Tensor:
        if result.is_view:
            return self.fakes.view(first.example, result.layout)
        fake = self.fakes.new(result.layout)
        return self.fakes.as_result(fake) if result.requires_grad else fake

    def note_unchanged(self, key: object) -> None:
        self._known[key] = None, UNCHANGED

    def note(self, key: object, op: Any, arguments: list[Any], results: Any, slots: Any) -> None:
        """Caches the results if they are all new tensors, or a single plain view."""
        is_single = isinstance(results, torch.Tensor)
        listed = [slots] if is_single else slots
        if not isinstance(listed, list) or not all(map(_is_plain, listed)):
            return
        made = {private.storage_id(slot.example) for slot in listed}
        given = {private.storage_id(slot.example) for slot in slots_in(arguments)}
        is_view = not made.isdisjoint(given)
        if is_view and not (is_single and op is not _DETACH and _is_view(results, arguments[0])):
            return
        if len(made) == len(listed):
            self._known[key] = (
                None if is_single else type(results),
                [self._result(slot, is_view=is_view) for slot in listed],
            )

    def _result(self, slot: Slot, *, is_view: bool) -> _Result:
        layout = private.fakes().Layout(slot.example)
        return _Result(layout, self._kind_of(slot), slot.example.requires_grad, is_view)


def _is_plain(slot: Any) -> bool:
    if not isinstance(slot, Slot):
        return False
    x = slot.example
    is_special = x.is_conj() or x.is_neg() or private.fakes().has_known_contents(x)
    return x.layout == torch.strided and not is_special


def _is_view(result: torch.Tensor, source: Any) -> bool:
    return (
        isinstance(source, Slot)
        and _is_plain(source)
        and private.share_storage(result, source.example)
        and (result.dtype, result.requires_grad)
        == (source.example.dtype, source.example.requires_grad)
    )
