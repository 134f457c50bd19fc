"""Dynamo's private names. They take a second to import, so that waits until they are used."""

import functools
import inspect
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from .names import SharedPatch, find

# Dynamo's defaults trade away some of eager's behaviour for fewer graphs or faster guards.
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # Or a counter needs a new graph for every value.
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


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


class _Faithful(threading.local):
    depth = 0


_faithful = _Faithful()


_APPLY = "torch._dynamo.variables.misc:AutogradFunctionVariable"
_BREAK = "torch._dynamo.exc:unimplemented"


@functools.cache
def is_usable() -> bool:
    """Whether this release of Dynamo has all that keeps it to eager's behaviour."""
    paths = [_APPLY, f"{_APPLY}.call_apply", _BREAK, "torch._ops:HigherOrderOperator"]
    paths += [f"torch._dynamo.config:{name}" for name in _SETTINGS]
    return all(find(path, is_needed=False) is not None for path in paths)


@functools.cache
def _functions_as_breaks() -> SharedPatch:
    """Dynamo would trace a Function's backward during forward, and fix whatever it reads then."""
    variable, break_graph = find(_APPLY), find(_BREAK)
    original = variable.call_apply

    def call_apply(*args: Any, **kwargs: Any) -> Any:
        if _faithful.depth:
            break_graph(gb_type="A Function", context="", explanation="", hints=[])
        return original(*args, **kwargs)

    return SharedPatch(variable, call_apply=call_apply)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """Dynamo's warnings give advice on a torch.compile that the user never called."""
    return not _faithful.depth or record.levelno != logging.WARNING


def compile_faithfully(module: nn.Module, backend: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile, as near to eager as it goes. Other threads' compilations are left alone."""
    options: dict[str, Any] = {"backend": backend}
    settings: dict[str, Any] = dict(_SETTINGS)
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
    else:  # All modules share the limit on a function's traces, so each brings a share of its own.
        settings["recompile_limit"] = torch._dynamo.config.recompile_limit * next(_MODULES)
    compiled = torch.compile(module.__call__, **options)
    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(_is_for_the_user)

    def call(*args: Any, **kwargs: Any) -> Any:
        _faithful.depth += 1
        try:
            with torch._dynamo.config.patch(settings), _functions_as_breaks():
                return compiled(*args, **kwargs)
        finally:
            _faithful.depth -= 1

    return call
