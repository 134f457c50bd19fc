"""Tensors on which forward sets requires_grad, as transformers does so that checkpoints work.

The caller cannot read the gradient of such a tensor, so it is dropped.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _torch_private as private
from .observer import Observer

CHANGES_REQUIRES_GRAD = "forward changes a tensor's requires_grad"

# Adding -0.0 changes no value, not even a zero's sign, but makes the sum require a gradient.
ANCHOR = torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


class _Copy(NamedTuple):
    """Replaces a new leaf that is a view of an input, since the input must not be written to."""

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
        """The copy that replaces the tensor, if there is one, or else the tensor itself."""
        return copy.tensor if (copy := self._copies.get(id(tensor))) else tensor

    def check(self, results: Sequence[object]) -> None:
        """Refuses a call whose caller could notice that these tensors are not real leaves."""
        if not set(map(id, results)).isdisjoint(map(id, self._leaves)):
            self._observer.refuse(f"{CHANGES_REQUIRES_GRAD}, and lets the caller see its gradient")
        fakes = [x for x in results if isinstance(x, torch.Tensor) and private.is_fake(x)]
        for leaf, version, copy in self._copies.values():
            is_changed = private.version(leaf) != version or private.version(copy)
            if is_changed or any(private.share_storage(copy, fake) for fake in fakes):
                self._observer.refuse(f"{CHANGES_REQUIRES_GRAD}, and changes or returns its memory")
