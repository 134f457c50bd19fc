"""Hands a thread's operator calls to Python, before autocast, autograd or a decomposition."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .names import SharedPatch, find

OpOverload: Any = find("torch._ops:OpOverload")
without_modes: Callable[[], Any] = find("torch._C:DisableTorchFunction")
without_python_dispatcher: Callable[[], Any] = find("torch._C:_DisablePythonDispatcher")

_PRE_DISPATCH = find("torch._C:DispatchKey.PreDispatch")
_PYTHON = find("torch._C:DispatchKey.Python")
_with_python_dispatcher = find("torch._C:_EnablePythonDispatcher")
_Include = find("torch._C:_IncludeDispatchKeyGuard")
_SetExcluded = find("torch._C:_SetExcludeDispatchKeyGuard")
_Force = find("torch._C:_ForceDispatchKeyGuard")
_included = find("torch._C:_dispatch_tls_local_include_set")
_excluded = find("torch._C:_dispatch_tls_local_exclude_set")
_is_excluded = find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_usual_kernel = find("torch._ops:OpOverload._get_dispatch")

# Takes (operator, args, kwargs), and gives the operator's results.
OperatorHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class _Current(threading.local):
    handler: OperatorHandler | None = None


_current = _Current()


def _kernel(op: Any, key: Any) -> Any:
    """torch's Python dispatcher calls this for each operator, as it never caches PreDispatch."""
    # With Python excluded, torch is filling in a real tensor, as for torch.tensor([1, 2]).
    if key == _PRE_DISPATCH and _current.handler and not _is_excluded(_PYTHON):
        return functools.partial(_handle, op)
    return _usual_kernel(op, key)


def _handle(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _SetExcluded(_PRE_DISPATCH, True), without_modes():
        return _current.handler(op, args, kwargs)  # type: ignore[misc]


_PATCH = SharedPatch(OpOverload, _get_dispatch=_kernel)


@contextlib.contextmanager
def intercept_operators(handler: OperatorHandler) -> Iterator[None]:
    """The operators that the handler itself calls run as usual, unless it enters this again."""
    outer, _current.handler = _current.handler, handler
    try:
        with _PATCH, _with_python_dispatcher(), _Include(_PRE_DISPATCH):  # noqa: SIM117
            with _SetExcluded(_PRE_DISPATCH, False):
                yield
    finally:
        _current.handler = outer


def present_dispatch() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A factory of contexts that restore the current dispatch keys, at any depth inside a trace."""
    keys = _included(), _excluded()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with _Force(*keys), _SetExcluded(_PYTHON, True), without_modes():
            yield

    return restored
