"""Every use of torch's private names, so that a new torch release breaks one package at most."""

import contextlib
import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .dispatch import OpOverload, intercept_operators, present_dispatch, without_modes
from .functions import (
    bare_apply,
    clear_saved_tensors,
    intercept_functions,
    interception,
    keeps_graph,
    replace_backward,
    run_function_body,
)
from .names import LACKING, SharedPatch, find, lacks

__all__ = [
    "SharedPatch",
    "bare_apply",
    "clear_saved_tensors",
    "intercept_functions",
    "intercept_operators",
    "interception",
    "keeps_graph",
    "present_dispatch",
    "replace_backward",
    "run_function_body",
    "without_modes",
]

flatten: Callable[[Any], tuple[list[Any], Any]] = find("torch.utils._pytree:tree_flatten")
set_grad_enabled: Callable[[bool], None] = find("torch._C:_set_grad_enabled")
# The function that checks a condition at once, and the one that leaves it to each run.
ASSERT, ASSERT_LATER = find("torch:_assert"), find("torch:_assert_async")
without_autocast: Callable[[], Any] = find("torch._C:_DisableAutocast")
# It takes a list of targets and a list of sources.
copy_all: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = find("torch:_foreach_copy_")
# Makes a trace take a condition on sizes as true, and check it when it runs.
assume: Callable[[Any], None] = find("torch:_check")
# A lazy tensor of zeros, such as the gradient of `sgn`, has no memory.
is_lazy_zero: Callable[[torch.Tensor], bool] = find("torch:Tensor._is_zerotensor")
is_profiling: Callable[[], bool] = find("torch.autograd:_profiler_enabled")
# The operators behind torch's public functions for these jobs.
pack_sequences = find("torch:_pack_padded_sequence")
pad_sequences = find("torch:_pad_packed_sequence")
grouped_product = find("torch:_grouped_mm")

_FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor")
_HigherOrderOperator = find("torch._ops:HigherOrderOperator")
_MODULE_CALL = getattr(find("torch.nn:Module._call_impl"), "__code__", None)
_graph_task_id = find("torch._C:_current_graph_task_id")
_has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
_TESTS_FOR_TRANSFORMS = [
    find(f"torch._C:{name}")
    for name in ("_are_functorch_transforms_active", "_len_torch_dispatch_stack", "_is_tracing")
]
_TESTS_FOR_BATCHING = [
    find(f"torch._C:_functorch.{name}") for name in ("is_legacy_batchedtensor", "is_batchedtensor")
]

# The entries of a module's __dict__ that torch reads without attribute access.
MODULE_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules"})
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}  # The registries and the hooks.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}") for name in _HOOKS)
_GLOBAL_BACKWARD_HOOKS = GLOBAL_HOOKS[2:]

# The attributes that a wrapper shares with its module, so that torch's traversals see the module's
# state.
SHARED_MODULE_STATE = (
    *sorted(MODULE_REGISTRIES),
    "_non_persistent_buffers_set",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
)
COMPILED_CALL = "_compiled_call_impl"  # The attribute that `Module.compile` sets.

# Values of `__module__`: that of torch's built-in functions, and the package of fake tensors.
EXTENSION_MODULE = "torch._C"
FAKES_PACKAGE = "torch._subclasses"


@functools.cache
def fakes() -> Any:
    """The module `symbolic`, which only a capture needs."""
    return importlib.import_module(".symbolic", __name__)


# These are read as attributes where they are used, so they are only checked for here.
_ATTRIBUTES = (
    *(
        f"torch:Tensor.{name}"
        for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")
    ),
    "torch:Tensor.__dlpack_c_exchange_api__",
    "torch:UntypedStorage._cdata",
    "torch._ops:OpOverload._can_decompose",
    "torch.autograd.forward_ad:_current_level",
    "torch.nn.parallel:DistributedDataParallel._active_ddp_module",
)


@functools.cache
def why_unsupported() -> str | None:
    """Why this release of torch allows no capture, or None if it has all that a capture needs."""
    fakes()
    for path in _ATTRIBUTES:
        find(path)
    own = vars(nn.Module())
    LACKING.extend(f"Module.{name}" for name in (*SHARED_MODULE_STATE, *_HOOKS) if name not in own)
    return lacks(*LACKING) if LACKING else None


def is_fake(value: object) -> bool:
    return isinstance(value, _FakeTensor)


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to the tensor's memory. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return storage_id(a) == storage_id(b)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def running_module() -> nn.Module | None:
    """The innermost module whose call is on the stack."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def is_higher_order(function: object) -> bool:
    return isinstance(function, _HigherOrderOperator)


def is_in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def is_transformed() -> bool:
    """Whether a transform or a tracer other than autograd is intercepting each operator."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or any(map(operator.call, _TESTS_FOR_TRANSFORMS))


def has_backward_hooks(module: nn.Module) -> bool:
    return any((module._backward_hooks, module._backward_pre_hooks, *_GLOBAL_BACKWARD_HOOKS))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_call_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_batched(tensor: torch.Tensor) -> bool:
    return any(test(tensor) for test in _TESTS_FOR_BATCHING)


def ddp_bucket_bytes() -> int | None:
    """The size of DistributedDataParallel's buckets, while it calls its module."""
    active = nn.parallel.DistributedDataParallel._active_ddp_module
    return None if active is None else int(active.bucket_bytes_cap)


def mark_as_parameter(tensor: Any) -> None:
    """Makes isinstance take a tensor for a Parameter."""
    tensor._is_param = True


def override_module_methods(
    wrapper: type[nn.Module],
    *,
    delegated: Callable[[str], Callable[..., Any]],
    replicate: Callable[[Any], Any],
) -> None:
    """Overrides the private methods that torch calls on the modules of a wrapper class.

    `delegated` makes the method of a given name, and DataParallel calls `replicate`.
    """
    for name in ("_apply", "_load_from_state_dict"):
        setattr(wrapper, name, delegated(name))
    wrapper._replicate_for_data_parallel = replicate  # type: ignore[method-assign]


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def schema_of(op: OpOverload) -> Any:
    return op._schema


def operator_name(function: object) -> str | None:
    """Such as "aten::add.Tensor", or None for anything but an overload of an operator."""
    return function.name() if isinstance(function, OpOverload) else None


def is_composite(op: OpOverload) -> bool:
    """Whether the operator decomposes before autograd, and so has no derivative of its own."""
    return op.namespace == "aten" and bool(op._can_decompose())


def expression_of(number: Any) -> Any:
    """A traced number in sympy, as it was first written. An int stands for itself."""
    return number if type(number) is int else number.node._expr


def simplest_form(number: Any) -> Any:
    """A traced number in sympy, given all that the trace has found to be equal."""
    return number.node.expr


def size_hint(size: int | torch.SymInt) -> int | None:
    """What a traced size was in the example, or None if it depends on data."""
    hint = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else None


def has_hint(number: Any) -> bool:
    """Whether a traced number has an example value. One that depends on data has none."""
    return number.node.hint is not None


def fixed_size(size: int | torch.SymInt) -> int | None:
    """A traced size's value, if it can have only one."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return bool(_has_kernel(op.name(), key))


detect_causal_mask = find("torch.nn.modules.transformer:_detect_is_causal_mask")


def patch_causal_mask_detection(stand_in: Callable[..., Any]) -> SharedPatch:
    return SharedPatch(nn.modules.transformer, _detect_is_causal_mask=stand_in)


def patch_cond(is_active: Callable[[], bool], stand_in: Callable[..., Any]) -> list[SharedPatch]:
    """Gives torch.cond's arguments to `stand_in`, where torch would give its branches to Dynamo."""
    utilities = find("torch._higher_order_ops.utils:")

    def is_ours(function: Callable[..., Any]) -> bool:
        return is_active() and function.__name__ == "_cond_op_wrapper"

    if compile_and_call := getattr(utilities, "_hop_compile_and_call", None):

        def call(function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
            return (
                stand_in(*args) if is_ours(function) else compile_and_call(function, args, kwargs)
            )

        return [SharedPatch(utilities, _hop_compile_and_call=call)]

    # An older torch.cond calls torch.compile, inside a context that disables our tracer.
    environment, compile_ = (
        find("torch._higher_order_ops.utils:setup_compilation_env"),
        torch.compile,
    )

    def set_up() -> Any:
        is_cond = is_active() and sys._getframe(1).f_code is torch.cond.__code__
        return contextlib.nullcontext(stand_in) if is_cond else environment()

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return stand_in if kwargs.get("backend") is stand_in else compile_(*args, **kwargs)

    return [
        SharedPatch(utilities, setup_compilation_env=set_up),
        SharedPatch(torch, compile=compiled),
    ]
