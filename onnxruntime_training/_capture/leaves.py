"""Tensors that forward makes require a gradient, as transformers does so that checkpoints work.

Nobody can read such a gradient, so it is dropped.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _torch_private as private
from .observer import Observer

CHANGES_REQUIRES_GRAD = "forward changes a tensor's requires_grad"

# Adding this changes no number, not even a zero's sign, but the sum needs a gradient.
ANCHOR = torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


class _Copy(NamedTuple):
    """Stands for a leaf that is a view of an input, which must not be written to."""

    leaf: torch.Tensor
    version: int
    tensor: torch.Tensor


class NewLeaves:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._leaves: list[torch.Tensor] = []
        self._copies: dict[int, _Copy] = {}  # By the leaf's id.

    def add(self, leaf: torch.Tensor, anchor: torch.Tensor | None, *, is_of_input: bool) -> None:
        """`anchor` is ANCHOR's placeholder, or None in a call without gradients."""
        self._leaves.append(leaf)
        if anchor is None:
            return
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            if is_of_input:
                self._copies[id(leaf)] = _Copy(leaf, private.version(leaf), leaf + anchor)
            else:
                leaf.add_(anchor)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the trace uses for the tensor."""
        return copy.tensor if (copy := self._copies.get(id(tensor))) else tensor

    def check(self, results: Sequence[object]) -> None:
        """Refuses a call whose caller could tell these from eager's leaves."""
        if not set(map(id, results)).isdisjoint(map(id, self._leaves)):
            self._observer.refuse(f"{CHANGES_REQUIRES_GRAD}, and lets the caller see its gradient")
        fakes = [x for x in results if isinstance(x, torch.Tensor) and private.is_fake(x)]
        for leaf, version, copy in self._copies.values():
            is_changed = private.version(leaf) != version or private.version(copy)
            if is_changed or any(private.share_storage(copy, fake) for fake in fakes):
                self._observer.refuse(f"{CHANGES_REQUIRES_GRAD}, and changes or returns its memory")
