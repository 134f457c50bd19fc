"""Runs forward under torch.export, with the module untouched and its tensors swapped on use."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _torch_private as private
from .._errors import current_line
from . import markers
from .functions import (
    Outcome,
    Recording,
    TensorResult,
    flat_arguments,
    qualified_name,
    size_from,
)
from .observer import Observer, unsealed
from .snapshot import ATOMS
from .template import SYMBOLS, TemplateMaker

_Tensor: Any = torch.Tensor
_REFUSED: dict[Any, str] = {
    _Tensor.register_hook: "registers a hook on a tensor",
    _Tensor.register_post_accumulate_grad_hook: "registers a hook on a tensor",
    _Tensor.retain_grad: "calls retain_grad()",
    _Tensor.requires_grad_: "changes a tensor's requires_grad",
    _Tensor.requires_grad.__set__: "changes a tensor's requires_grad",
    _Tensor.detach_: "calls detach_()",
    _Tensor.backward: "runs a backward pass",
    torch.autograd.backward: "runs a backward pass",
    torch.autograd.grad: "runs a backward pass",
    _Tensor.grad.__get__: "reads a tensor's grad",
    _Tensor.grad.__set__: "sets a tensor's grad",
    _Tensor.grad_fn.__get__: "reads a tensor's grad_fn",
    _Tensor.is_leaf.__get__: "reads a tensor's is_leaf",
    _Tensor.data.__set__: "replaces a tensor's data",
    _Tensor.data_ptr: "takes a tensor's address",
    _Tensor.storage_offset: "reads a tensor's storage offset",
    _Tensor.as_strided: "calls as_strided()",
    torch.as_strided: "calls as_strided()",
    _Tensor.numpy: "converts a tensor to NumPy",
    _Tensor.__array__: "converts a tensor to NumPy",
    _Tensor.__repr__: "formats a tensor as text",
    _Tensor.__format__: "formats a tensor as text",
}


class NeedsRecordingError(Exception):
    """The trace met a Function whose results are not known yet."""


class FunctionsDisabledError(RuntimeError):
    pass


class Tracer(TorchFunctionMode):
    """Gives each torch call a placeholder for each real tensor, however that was reached."""

    def __init__(
        self,
        observer: Observer,
        find_object: Callable[[object], int | None],
        recording: Recording | None,
    ) -> None:
        super().__init__()
        self.observer = observer
        self.find_object = find_object
        self.recording = recording  # None if custom autograd support is off.
        self.placeholders: dict[int, torch.Tensor] = {}  # By the real tensor's id.
        self.used: set[int] = set()
        self.strangers: dict[int, torch.Tensor] = {}  # Real tensors with no placeholder.
        self.sites: list[markers.FunctionSite] = []
        self.reads_data = False
        self._reals: dict[int, torch.Tensor] = {}

    def bind(self, reals: list[torch.Tensor], placeholders: tuple[torch.Tensor, ...]) -> None:
        for real, placeholder in zip(reals, placeholders, strict=True):
            self.placeholders[id(real)] = placeholder
            self._reals[id(placeholder)] = real

    def swap(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if private.is_fake(value):
                return value
            if id(value) not in self.placeholders:
                return self._stand_in(value)
            self.used.add(id(value))
            return self.placeholders[id(value)]
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        if type(value) is dict:
            return {key: self.swap(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*self.swap((value.start, value.stop, value.step)))
        return value

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Lets the trace go on to find the other strangers. It is then made again with them all."""
        self.strangers[id(tensor)] = tensor
        if reason := why_unusable(tensor):
            self.observer.refuse(f"forward uses {reason}")
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.observer.paused():
            if func in _REFUSED:
                self.observer.refuse(f"forward {_REFUSED[func]}")
            args, kwargs = self.swap(tuple(args)), self.swap(kwargs or {})
            if func == _Tensor.data.__get__:
                self.reads_data = True
                return args[0].detach()
            replacement = markers.REPLACEMENTS.get(func)
            if replacement and (marked := replacement(*args, **kwargs)) is not None:
                return marked
            first = args[0] if args and id(args[0]) in self._reals else None
            version = None if first is None else private.version(first)
            result = func(*args, **kwargs)
            if first is not None and private.version(first) != version and _is_checkpointed():
                self.observer.refuse(
                    "a checkpointed block changes a buffer, which backward repeats"
                )
            # `self.buffer += 1` must leave the module with the tensor that it had.
            return self._reals.get(id(result), result)

    def apply_function(
        self, function: type, ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Stands for the body of a custom autograd Function."""
        with self.observer.paused():
            outcome = self._expect(function)
            args = tuple(map(unsealed, args))
            kwargs = {key: unsealed(value) for key, value in kwargs.items()}
            arguments = (*args, *kwargs.values())
            new = iter(self._mark(outcome, args, kwargs))
            results = [next(new) if isinstance(r, TensorResult) else r for r in outcome.results]
            for position in outcome.changed:
                arguments[position].detach().copy_(next(new).detach())
            for index, spec in enumerate(outcome.results):
                if isinstance(spec, TensorResult) and spec.is_argument is not None:
                    changed = arguments[spec.is_argument].copy_(results[index])
                    results[index] = (
                        changed if private.is_fake(changed) else changed.view_as(changed)
                    )
            ctx.mark_dirty(
                *(a for a in arguments if private.is_fake(a) and any(a is r for r in results))
            )
            pairs = zip(results, outcome.results, strict=True)
            ctx.mark_non_differentiable(
                *(r for r, s in pairs if isinstance(s, TensorResult) and not s.is_differentiable)
            )
            return tuple(results) if outcome.is_tuple else results[0]

    def _expect(self, function: type) -> Outcome:
        if self.recording is None:
            self.observer.abandon(
                FunctionsDisabledError(
                    f"the model uses the autograd Function {qualified_name(function)}, but "
                    "enable_custom_autograd_support(False) has turned support for those off"
                )
            )
        outcome = self.recording.expect(len(self.sites), function)
        if outcome is None:
            self.observer.abandon(NeedsRecordingError())
        return outcome

    def _mark(
        self, outcome: Outcome, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[torch.Tensor]:
        """Emits the marker. Its results are the Function's tensors, then the changed arguments."""
        arguments = (*args, *kwargs.values())
        maker = TemplateMaker(self.find_object)
        slots = [maker.slot_of(a) if isinstance(a, torch.Tensor) else None for a in arguments]
        template = maker((args, kwargs))
        leaves = self.swap(maker.leaves)
        if any(isinstance(leaf, torch.SymFloat | torch.SymBool) for leaf in leaves):
            self.observer.refuse(
                "a Function is passed a number that is computed from a size or a tensor"
            )
        by_kind = sorted(range(len(leaves)), key=lambda i: isinstance(leaves[i], SYMBOLS))
        order = [by_kind.index(i) for i in range(len(leaves))]
        literals = [_literal(a) for a in arguments if not isinstance(a, torch.Tensor)]
        site = markers.FunctionSite(
            len(self.sites), outcome, template, order, slots, literals, current_line()
        )
        self.sites.append(site)

        flat = self.swap(list(flat_arguments(arguments)))
        specs = outcome.tensors()
        shapes = [
            [size_from(o[0], flat) if o else None for o in origins] for origins in outcome.origins
        ]
        changed = [self.swap(arguments[position]) for position in outcome.changed]
        kinds = [
            *zip(shapes, (s.dtype for s in specs), strict=True),
            *((t.shape, t.dtype) for t in changed),
        ]

        def make_results() -> list[torch.Tensor]:
            fresh = torch.library.get_ctx().new_dynamic_size
            return [
                torch.empty([fresh() if s is None else s for s in shape], dtype=dtype)
                for shape, dtype in kinds
            ]

        markers.pending.make_results = make_results
        tensors = [leaf for leaf in leaves if not isinstance(leaf, SYMBOLS)]
        if not tensors:
            self.observer.refuse(f"{qualified_name(outcome.function)} is applied to no tensor")
        sizes = [leaf for leaf in leaves if isinstance(leaf, SYMBOLS)]
        return list(torch.ops.ortt.function(site.ordinal, tensors, sizes))


SUPPORTED_TYPES = frozenset(
    {
        torch.float32,
        torch.float64,
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.bool,
    }
)


def why_unusable(tensor: torch.Tensor) -> str | None:
    """What sort of tensor this is, if the runtime cannot take it."""
    with private.without_modes():
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            return f"a tensor of the subclass {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"a tensor on the device {tensor.device}, which no provider serves"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor that is sparse, nested or lazily negated"
        return None if tensor.dtype in SUPPORTED_TYPES else f"a tensor of type {tensor.dtype}"


def _literal(value: object) -> str:
    def is_plain(item: object) -> bool:
        if isinstance(item, tuple | list):
            return all(map(is_plain, item))
        return isinstance(item, ATOMS)

    return repr(value) if is_plain(value) else f"<{type(value).__name__}>"


def _is_checkpointed() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        if frame.f_globals.get("__name__", "").startswith("torch.export"):
            break
    return False
