"""The private side of autograd Functions: their contexts, and a way to replace their bodies."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .names import SharedPatch, find

_Context = find("torch.autograd.function:BackwardCFunction")
_is_setup_context_defined = find("torch.autograd.function:_is_setup_context_defined")
keeps_graph: Callable[[], bool] = find("torch._C:_autograd._get_current_graph_task_keep_graph")
# Frees a context's saved tensors, unless backward was asked to keep the graph.
clear_saved_tensors: Callable[[Any], None] = find(
    "torch._C:_FunctionBase.maybe_clear_saved_tensors"
)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its checks for torch.func and `setup_context`, which slow a small step."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def replace_backward(ctx: Any, function: type[torch.autograd.Function]) -> None:
    """Gives the one call that `ctx` belongs to the backward of `function`."""
    ctx._forward_cls = function


# `apply` can be bound long before a capture, so it cannot be replaced. But on each call it looks up
# `forward` and `setup_context` on the class, and a property of the metaclass intercepts that for
# every class. A handler takes (class, ctx, args, kwargs), and replaces both methods.
FunctionHandler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class _Interception(threading.local):
    handler: FunctionHandler | None = None


interception = _Interception()


def _own(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base)).__get__(None, cls)


def _is_intercepted(cls: type) -> bool:
    if interception.handler is None:
        return False
    # torch.library wraps each custom operator's derivative in a Function, which the operator hides.
    is_generated = getattr(_own(cls, "forward"), "__module__", "").startswith("torch._library")
    # In older releases, a non-reentrant checkpoint saves its inputs in a Function that computes
    # nothing.
    is_keeper = (cls.__module__, cls.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")
    return not (is_generated or is_keeper)


def _forward_of(cls: type) -> Any:
    handler = interception.handler
    if handler is None or not _is_intercepted(cls):
        return _own(cls, "forward")

    def forward(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _Context):
            with intercept_functions(None):
                return handler(cls, args[0], args[1:], kwargs)
        return _own(cls, "forward")(*args, **kwargs)

    return forward


def _setup_context_of(cls: type) -> Any:
    return _own(torch.autograd.Function if _is_intercepted(cls) else cls, "setup_context")


_FUNCTION_PATCH = SharedPatch(
    type(torch.autograd.Function),
    forward=property(_forward_of),
    setup_context=property(_setup_context_of),
)


@contextlib.contextmanager
def intercept_functions(handler: FunctionHandler | None) -> Iterator[None]:
    """Runs `handler` in place of the body of each autograd Function that this thread applies."""
    outer, interception.handler = interception.handler, handler
    try:
        with _FUNCTION_PATCH:
            yield
    finally:
        interception.handler = outer


def run_function_body(cls: Any, ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `apply` would have run, had it not been intercepted."""
    if not _is_setup_context_defined(cls.setup_context):
        return cls.forward(ctx, *args, **kwargs)
    bound = inspect.signature(cls.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    result = cls.forward(*bound.args, **bound.kwargs)
    cls.setup_context(ctx, (*bound.args, *bound.kwargs.values()), result)
    return result
