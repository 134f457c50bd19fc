"""Every use of torch's private names, so that a new torch release breaks one package at most."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch._higher_order_ops import utils as _control_flow
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction, FunctionMeta
from torch.nn.modules import module as _module
from torch.nn.modules import transformer as _transformer
from torch.utils import _pytree

OpOverload = torch._ops.OpOverload
to_capsule: Callable[[torch.Tensor], Any] = torch._C._to_dlpack
from_capsule: Callable[[Any], torch.Tensor] = torch._C._from_dlpack
flatten = _pytree.tree_flatten
without_modes = torch._C.DisableTorchFunction
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

# The entries of a module's __dict__ that torch reads without attribute access.
MODULE_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules"})
_GLOBAL_BACKWARD_HOOKS = (_module._global_backward_pre_hooks, _module._global_backward_hooks)
GLOBAL_HOOKS = (
    _module._global_forward_pre_hooks,
    _module._global_forward_hooks,
    *_GLOBAL_BACKWARD_HOOKS,
)

# What a wrapper must share with its module to look like it to torch's own traversals.
SHARED_MODULE_STATE = (
    *sorted(MODULE_REGISTRIES),
    "_non_persistent_buffers_set",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def without_memory() -> contextlib.AbstractContextManager[object]:
    """Tensors that are made under this have a device, and take no memory on it."""
    return FakeTensorMode()


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to the tensor's memory. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether something other than autograd is following the computation, operator by operator."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_backward_hooks(module: nn.Module) -> bool:
    return any((module._backward_hooks, module._backward_pre_hooks, *_GLOBAL_BACKWARD_HOOKS))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_call_hooks(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    return any((*hooks, module._backward_hooks, module._backward_pre_hooks))


def is_batched(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def ddp_bucket_bytes() -> int | None:
    """The size of DistributedDataParallel's buckets, while it calls its module."""
    active = nn.parallel.DistributedDataParallel._active_ddp_module
    return None if active is None else int(active.bucket_bytes_cap)


def mark_as_parameter(tensor: Any) -> None:
    """Makes isinstance take a tensor for a Parameter."""
    tensor._is_param = True


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def size_hint(size: int | torch.SymInt) -> int | None:
    """What a traced size was in the example, or None if it depends on data."""
    hint = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else None


def fixed_size(size: int | torch.SymInt) -> int | None:
    """A traced size's value, if it can have only one."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def load_tracing() -> None:
    """Imports what export would import as it goes, and what sets up its loggers."""
    importlib.import_module("torch.export._trace")


def release_trace(fakes: Sequence[torch.Tensor]) -> None:
    """Lets a finished trace be freed once it is dropped.

    Its ShapeEnv lists the fakes, whose sizes lead back to it through C++, where the collector
    cannot follow. Caches on ShapeEnv's methods hold it too.
    """
    for environment in {fake.fake_mode.shape_env for fake in fakes if isinstance(fake, FakeTensor)}:
        if environment and environment.tracked_fakes:
            environment.tracked_fakes.clear()
        for method in vars(type(environment)).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()


def shape_guards(fakes: Sequence[torch.Tensor]) -> list[str]:
    """Each thing that a trace assumed about `fakes`, in Python, where they are `L['t0']` and so on.

    Not `produce_guards_expression`: it joins them with `and` and no parentheses, so one that holds
    an `or` makes the others void.
    """
    from torch._dynamo.source import LocalSource

    if not fakes:
        return []
    environment = fakes[0].fake_mode.shape_env  # type: ignore[attr-defined]
    sources = [LocalSource(f"t{index}") for index in range(len(fakes))]
    return list(environment.produce_guards(fakes, sources, ignore_static=False))


def compile_shape_guard(fakes: Sequence[torch.Tensor]) -> Callable[[Sequence[Any]], bool]:
    """A test of whether all that a trace assumed about `fakes` holds for other tensors."""
    if not (guards := shape_guards(fakes)):
        return lambda _: True
    code = compile(" and ".join(f"({guard})" for guard in guards), "<shape guard>", "eval")
    evaluate = type(fakes[0].fake_mode.shape_env).evaluate_guards_expression  # type: ignore[attr-defined]
    return lambda tensors: bool(evaluate(None, code, tensors))


def is_data_dependence(error: BaseException) -> bool:
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)


def data_dependence_code() -> CodeType:
    """The code that runs when a symbol is asked for a value that only data can give."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode.__init__.__code__


def assume(condition: Any) -> None:
    """Makes a trace take a condition on sizes as true, and check it when it runs."""
    torch._check(condition)


def mode_of(fakes: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """The mode under which operators take the examples of a trace."""
    return fakes[0].fake_mode  # type: ignore[no-any-return]


def trace_composite(op: OpOverload, call: Callable[..., Any], examples: list[Any]) -> Any:
    """The graph of `call(body, *examples)`, where `body` is what autograd itself runs for `op`.

    None if the operator has a derivative of its own instead.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = detect_fake_mode(examples)
    if mode is None or op.namespace != "aten" or not op._can_decompose():
        return None

    def body(*args: Any, **kwargs: Any) -> Any:
        with without_modes():  # Or the trace would show the operator itself again.
            return op.decompose(*args, **kwargs)

    with mode, enable_python_dispatcher():
        return make_fx(lambda *inputs: call(body, *inputs), pre_dispatch=True)(*examples)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its checks for torch.func and `setup_context`, which a small step feels."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def clear_saved_tensors(ctx: Any) -> None:
    """Unless the graph is to be kept."""
    ctx.maybe_clear_saved_tensors()


def replace_backward(ctx: Any, function: type[torch.autograd.Function]) -> None:
    """Makes the backward of one call, whose context is given, that of `function` instead."""
    ctx._forward_cls = function


class SharedPatch:
    """Attributes that are set on a class or a module while at least one thread needs them."""

    def __init__(self, owner: object, **attributes: object) -> None:
        self._owner = owner
        self._attributes = attributes
        self._replaced: dict[str, object] = {}
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                own = vars(self._owner)
                self._replaced = {name: own[name] for name in self._attributes if name in own}
                for name, value in self._attributes.items():
                    setattr(self._owner, name, value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for name in self._attributes:
                    if name in self._replaced:
                        setattr(self._owner, name, self._replaced[name])
                    else:
                        delattr(self._owner, name)


detect_causal_mask = _transformer._detect_is_causal_mask


def patch_causal_mask_detection(stand_in: Callable[..., Any]) -> SharedPatch:
    return SharedPatch(_transformer, _detect_is_causal_mask=stand_in)


# torch.cond and its kin hand their branches to this, which traces them with Dynamo.
run_control_flow: Callable[..., Any] = _control_flow._hop_compile_and_call


def patch_control_flow(stand_in: Callable[..., Any]) -> SharedPatch:
    return SharedPatch(_control_flow, _hop_compile_and_call=stand_in)


def is_cond(function: Callable[..., Any]) -> bool:
    return function.__name__ == "_cond_op_wrapper"


# `apply` is C code that can be bound long before a capture, so it cannot be replaced. But on each
# call it asks the class for `forward` and `setup_context`, and a property of the metaclass answers
# for every class. A handler takes (class, ctx, args, kwargs), and stands for both methods.
FunctionHandler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class _Interception(threading.local):
    handler: FunctionHandler | None = None


interception = _Interception()


def _own(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base)).__get__(None, cls)


def _is_intercepted(cls: type) -> bool:
    # torch.library wraps each custom operator's derivative in a Function, which the operator hides.
    is_generated = getattr(_own(cls, "forward"), "__module__", "").startswith("torch._library")
    return interception.handler is not None and not is_generated


def _forward_of(cls: type) -> Any:
    handler = interception.handler
    if handler is None or not _is_intercepted(cls):
        return _own(cls, "forward")

    def forward(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], BackwardCFunction):
            with intercept_functions(None):
                return handler(cls, args[0], args[1:], kwargs)
        return _own(cls, "forward")(*args, **kwargs)

    return forward


def _setup_context_of(cls: type) -> Any:
    return _own(torch.autograd.Function if _is_intercepted(cls) else cls, "setup_context")


_FUNCTION_PATCH = SharedPatch(
    FunctionMeta, forward=property(_forward_of), setup_context=property(_setup_context_of)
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
    function = torch.autograd.function
    if not function._is_setup_context_defined(cls.setup_context):
        return cls.forward(ctx, *args, **kwargs)
    args, kwargs = function._bind_default_args(cls.forward, args, kwargs)
    result = cls.forward(*args, **kwargs)
    cls.setup_context(ctx, (*args, *kwargs.values()), result)
    return result
