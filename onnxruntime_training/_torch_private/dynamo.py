"""Dynamo's private names. They take a second to import, so they are looked up on first use."""

import functools
import inspect
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx, nn

from .._signals import allow_interrupt, held_back
from . import is_higher_order
from .names import SharedPatch, find

# Dynamo's defaults trade away some of eager's behaviour for fewer graphs or faster guards.
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # Otherwise each value of a counter needs a graph.
    "optimize_ddp": False,  # A capture divides its own backward.
    "skip_nnmodule_hook_guards": False,
    "suppress_errors": True,  # The frame then runs eagerly, and raises if the fault is the user's.
    "trace_numpy": False,
}
_MODULES = itertools.count(1)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_wrapped_number(node: fx.Node) -> bool:
    """Whether a placeholder is a Python float, which Dynamo passes as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and bool(target.name() == "tag_activation_checkpoint")


class Allowance(Protocol):
    """The time that Dynamo may take."""

    def is_spent(self) -> bool:
        """While the time is spent, a frame that has no graph yet runs eagerly."""

    def spend(self, seconds: float) -> None: ...

    @property
    def seconds_for_a_frame(self) -> float:
        """A function that takes longer to trace stays eager, and its callees are tried instead."""


class _Faithful(threading.local):
    allowance: Allowance | None = None  # The allowance of the call in progress.
    deadline: float | None = None  # For the frame being traced. Its first instruction sets it.


_faithful = _Faithful()


_APPLY = "torch._dynamo.variables.misc:AutogradFunctionVariable"
_BREAK = "torch._dynamo.exc:unimplemented"
_CONVERTER = "torch._dynamo.convert_frame:ConvertFrame"
_CONVERSION = "torch._dynamo.types:ConvertFrameReturn"
_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_SKIP = "torch._dynamo.exc:SkipFrame"
_RANDOM = "torch._dynamo.variables.misc:RandomVariable"
_PATCH_TORCH = "torch._dynamo.eval_frame:TorchPatcher.patch"
_VALIDATES = "torch.distributions:Distribution._validate_args"


@functools.cache
def is_usable() -> bool:
    """Whether this release of Dynamo has all the names that we patch to keep eager's behaviour."""
    paths = [_APPLY, _BREAK, _CONVERTER, _CONVERSION, _TRANSLATOR, _SKIP, _RANDOM]
    paths += [f"{_APPLY}.call_apply", f"{_CONVERSION}.apply_to_code", f"{_TRANSLATOR}.step"]
    paths += [f"{_RANDOM}.is_supported_random_obj", _PATCH_TORCH, _VALIDATES]
    paths += [f"torch._dynamo.config:{name}" for name in _SETTINGS]
    return all(find(path, is_needed=False) is not None for path in paths)


@functools.cache
def _functions_as_breaks() -> SharedPatch:
    """Dynamo would trace a Function's backward during forward, and freeze what backward reads."""
    variable, break_graph = find(_APPLY), find(_BREAK)
    original = variable.call_apply

    def call_apply(*args: Any, **kwargs: Any) -> Any:
        if _faithful.allowance:
            break_graph(gb_type="A Function", context="", explanation="", hints=[])
        return original(*args, **kwargs)

    return SharedPatch(variable, call_apply=call_apply)


@functools.cache
def _draws_as_breaks() -> SharedPatch:
    """Dynamo would freeze the outcome of `random.shuffle`, and reset the generator on each call."""
    variable = find(_RANDOM)
    original = variable.is_supported_random_obj

    def is_supported(generator: object) -> bool:
        return not _faithful.allowance and bool(original(generator))

    return SharedPatch(variable, is_supported_random_obj=staticmethod(is_supported))


def _prepare_torch() -> None:
    """Dynamo's first use would switch off the checks of torch.distributions for good."""
    validates = find(_VALIDATES)
    find(_PATCH_TORCH)()
    torch.distributions.Distribution.set_default_validate_args(validates)


@functools.cache
def _conversions_timed() -> SharedPatch:
    converter, conversion = find(_CONVERTER), find(_CONVERSION)
    original = converter.__call__

    def convert(*args: Any, **kwargs: Any) -> Any:
        if not (allowance := _faithful.allowance):
            return original(*args, **kwargs)
        if allowance.is_spent():
            return conversion(apply_to_code=False)
        started, _faithful.deadline = time.thread_time(), None
        try:
            with held_back():
                return original(*args, **kwargs)
        finally:
            allowance.spend(time.thread_time() - started)

    return SharedPatch(converter, __call__=convert)


@functools.cache
def _steps_timed() -> SharedPatch:
    translator, skip = find(_TRANSLATOR), find(_SKIP)
    original = translator.step

    def step(self: Any) -> Any:
        if allowance := _faithful.allowance:
            allow_interrupt()
            now = time.thread_time()
            _faithful.deadline = _faithful.deadline or now + allowance.seconds_for_a_frame
            if now > _faithful.deadline:
                raise skip("it takes too long to trace")
        return original(self)

    return SharedPatch(translator, step=step)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """Dynamo's warnings give advice on a torch.compile that the user never called."""
    return not _faithful.allowance or record.levelno != logging.WARNING


def compile_faithfully(
    module: nn.Module, backend: Callable[..., Any], allowance: Allowance
) -> Callable[..., Any]:
    """torch.compile, set up to behave like eager. Other threads' compilations are not affected."""
    options: dict[str, Any] = {"backend": backend}
    settings: dict[str, Any] = dict(_SETTINGS)
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
    else:  # All modules share a function's limit on recompiles, so each module raises that limit.
        settings["recompile_limit"] = torch._dynamo.config.recompile_limit * next(_MODULES)
    _prepare_torch()
    compiled = torch.compile(module.__call__, **options)
    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(_is_for_the_user)

    def call(*args: Any, **kwargs: Any) -> Any:
        outer, _faithful.allowance = _faithful.allowance, allowance
        try:
            with (
                torch._dynamo.config.patch(settings),
                _functions_as_breaks(),
                _draws_as_breaks(),
                _conversions_timed(),
                _steps_timed(),
            ):
                return compiled(*args, **kwargs)
        finally:
            _faithful.allowance = outer

    return call
