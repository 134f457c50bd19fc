"""Turns torch's views and in-place changes into pure values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch_private as private
from .._errors import CaptureError
from .graph import END, Value

_aten = torch.ops.aten
_REPEATING_VIEWS = (_aten.expand.default, _aten.expand_as.default, _aten.unfold.default)


@dataclasses.dataclass(eq=False)
class Storage:
    """A tensor's memory: its current contents, and how forward has used it."""

    value: Value
    example: torch.Tensor
    input_index: int | None = None
    is_changed: bool = False
    is_changed_for_autograd: bool = False
    is_differentiated: bool = False  # An operator that needs a gradient has read or written it.
    held_by: str | None = None  # The name of a host call that keeps it, or returned a view of it.
    # Sizes that depend on data. If one of them is 1, eager may make a view where the trace has a
    # copy.
    unknown_sizes: list[Value] = dataclasses.field(default_factory=list)
    alias_of: Reference | None = None  # The argument that a Function returned as this tensor.

    def origin(self) -> Storage:
        """The storage that owns this memory in eager, after following aliases."""
        source = self.alias_of and self.alias_of.storage
        return source.origin() if source and not source.is_stale_input() else self

    def is_stale_input(self) -> bool:
        """Whether this is a changed input, which the caller's tensor shows only after the run."""
        return self.input_index is not None and self.is_changed


@dataclasses.dataclass(frozen=True)
class ViewStep:
    read: Callable[[Value], Value]
    # How torch makes the same view: the operator, its other arguments, and which of its results.
    op: Any
    arguments: tuple[Any, ...]
    index: int | None
    hides_gradient: bool


class Reference:
    """A traced tensor: a storage, or a view of another reference."""

    def __init__(
        self,
        storage: Storage,
        value: Value,
        parent: Reference | None = None,
        step: ViewStep | None = None,
    ) -> None:
        self.storage = storage
        self.view = (parent, step) if parent and step else None
        self._value = value
        self._as_of = storage.value

    @classmethod
    def fresh(
        cls, value: Value, example: torch.Tensor, input_index: int | None = None
    ) -> Reference:
        is_differentiated = value.requires_grad and input_index is None
        return cls(Storage(value, example, input_index, is_differentiated=is_differentiated), value)

    def steps(self) -> list[ViewStep]:
        return [*self.view[0].steps(), self.view[1]] if self.view else []

    def may_overlap(self) -> bool:
        """Whether it, or a view that it is made from, may show one element in several places."""
        return any(step.op in _REPEATING_VIEWS for step in self.steps())

    def read(self) -> Value:
        if self._as_of is not self.storage.value:
            self._as_of = self._value = self.storage.value
            if self.view:
                parent, step = self.view
                value = step.read(parent.read())
                self._value = value.detach() if step.hides_gradient else value
        return self._value

    def write(self, new: Value, *, is_seen_by_autograd: bool) -> None:
        storage = self.storage
        if storage.held_by:
            raise CaptureError(f"forward changes a tensor in place that {storage.held_by} may hold")
        if any(step.hides_gradient for step in self.steps()):
            if is_seen_by_autograd and new.requires_grad:
                raise CaptureError(
                    "forward writes a tensor that needs a gradient into a detached view"
                )
            is_seen_by_autograd = False
        assume_copies(storage.unknown_sizes)
        whole = self._spread(new)
        if not is_seen_by_autograd:
            old = storage.value
            whole = (
                whole.detach().apply("ortt::WithGradientOf", old)
                if old.requires_grad
                else whole.detach()
            )
        storage.value = whole
        storage.is_changed = True
        storage.is_changed_for_autograd |= is_seen_by_autograd
        storage.is_differentiated |= is_seen_by_autograd and whole.requires_grad

    def _spread(self, new: Value) -> Value:
        """The whole storage, once this view holds `new`."""
        if not self.view:
            return new
        if self.may_overlap():
            return _put(self.storage.value, self.steps(), new)
        parent, step = self.view
        old = parent.read()
        if step.op is _aten.detach.default:
            return parent._spread(new)
        if step.op is _aten.slice.Tensor:
            dim, start, end, stride = step.arguments
            bounds = (0 if start is None else start, END if end is None else end, dim, stride)
            return parent._spread(
                old.apply("ortt::SliceScatter", new, *(old.graph.integers([x]) for x in bounds))
            )
        return parent._spread(_put(old, [step], new))


def assume_copies(unknown_sizes: list[Value]) -> None:
    for size in unknown_sizes:
        (~size.equals(1)).assume("a data-dependent size of 1 makes a view of what was a copy")


def _put(whole: Value, steps: list[ViewStep], new: Value) -> Value:
    """Writes `new` into a view of `whole`, by taking the same view of the elements' positions."""
    positions = whole.graph.arange(whole.count()).reshape(whole.shape())
    for step in steps:
        positions = step.read(positions)
    return whole.flatten().apply("ortt::IndexPut", positions, new).reshape(whole.shape())


def overlaps_itself(example: torch.Tensor) -> bool:
    """Whether two of its elements may be in one place. A size from data counts as 2."""
    axes = zip(example.stride(), example.shape, strict=True)
    hints = [[2 if (hint := private.size_hint(n)) is None else hint for n in axis] for axis in axes]
    last = 0
    for stride, size in sorted(hints):
        if size > 1 and stride <= last:
            return True
        last += stride * max(size - 1, 0)
    return False


def unusual_order(example: torch.Tensor) -> list[int] | None:
    """The axes in memory order, outermost first. None if that is the usual order, or unknown."""
    sizes = [private.size_hint(size) for size in example.shape]
    hints = map(private.size_hint, example.stride())
    strides = [math.inf if hint is None else hint for hint in hints]
    long_axes = [axis for axis, size in enumerate(sizes) if size != 1]
    by_stride = sorted(long_axes, key=lambda axis: -strides[axis])
    if by_stride == long_axes or not all(strides):
        return None
    placed = iter(by_stride)
    return [axis if size == 1 else next(placed) for axis, size in enumerate(sizes)]
