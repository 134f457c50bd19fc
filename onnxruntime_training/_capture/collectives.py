"""Makes torch.distributed's collectives into Functions, which run exactly once in each call.

The other ranks wait for each collective, so a trace must not run one, and a call that is restarted
must not repeat one.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import distributed
from torch.overrides import TorchFunctionMode

from .. import _torch_private as private

# Each writes its first argument, which is a tensor or a list of them, and nothing else.
_NAMES = frozenset(
    {
        *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce"),
        *("all_to_all", "all_to_all_single", "broadcast", "reduce"),
        *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor", "scatter"),
    }
)
COLLECTIVES = frozenset(getattr(distributed, n) for n in _NAMES if hasattr(distributed, n))


def communicates_otherwise(code: CodeType, module_name: object) -> bool:
    """Whether this is a function such as `barrier` or `send`, which only Python can call."""
    name = code.co_qualname
    is_public = module_name == "torch.distributed.distributed_c10d" and hasattr(distributed, name)
    return is_public and name not in _NAMES and not name.startswith(("get_", "is_", "_"))


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        *targets, (function, is_list, rest, options) = arguments
        results = [target.clone() for target in targets]
        function(results if is_list else results[0], *rest, **options)
        return tuple(results)


def can_apply(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    leaves, _ = private.flatten((args, kwargs))
    needs_gradient = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
    return not (kwargs.get("async_op") or (needs_gradient and torch.is_grad_enabled()))


def apply(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    is_list = not isinstance(args[0], torch.Tensor)
    targets = args[0] if is_list else args[:1]
    results = Collective.apply(*targets, (function, is_list, args[1:], kwargs))
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


class AsFunctions(TorchFunctionMode):
    """Wraps collectives as Functions in an eager call too, so that it matches its trace.

    A collective inside another Function's body is not wrapped.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in COLLECTIVES and private.interception.handler and can_apply(args, kwargs):
            return apply(func, args, kwargs)
        return func(*args, **kwargs)
