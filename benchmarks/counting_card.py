"""Starts and reads the counting card (test/counting_cuda), and lets torch run on it.

torch's own CUDA code runs as far as each launch, which the card counts and drops. Each CUDA
operator is wrapped here, to name its launches and to supply what the card cannot. The wrappers are
kernels in torch's dispatcher, so they apply on every thread and to every caller.
"""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import json
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._prims_common import suggest_memory_format
from torch.utils import _pytree as pytree
from turns import new_process

LIBRARY = Path(__file__).parents[1] / "build/test/counting_cuda/libcuda.so.1"
ENVIRONMENT = {
    "LD_PRELOAD": str(LIBRARY),
    # torch takes cuBLAS's workspaces from its allocator. Ours are cuBLAS's own and are not seen, so
    # leaving torch's in would count against eager alone.
    "CUBLAS_WORKSPACE_CONFIG": ":0:0",
    "CUBLASLT_WORKSPACE_SIZE": "0",
}
SMALL_BYTES = 2**20  # As much as the card's copies move.

_aten = torch.ops.aten
_card = ctypes.CDLL(None)
_thread = threading.local()
# These handle memory, and launch nothing.
_NATIVE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"}
_NATIVE |= {"_efficientzerotensor", "_fused_sdp_choice", "_resize_output_"}
# These have no CUDA kernel of their own. They dispatch on the device internally.
_ALSO = ["aten::copy_", "aten::convolution"]
_ATTENTION = {
    getattr(_aten, f"_scaled_dot_product_{kind}_attention{direction}")
    for kind in ("flash", "efficient")
    for direction in ("", "_backward")
}


@dataclasses.dataclass(frozen=True)
class Counts:
    launches: dict[str, int]
    stalls: int
    event_waits: int
    operations: float
    half_operations: float


@contextlib.contextmanager
def worker() -> Iterator[concurrent.futures.ProcessPoolExecutor]:
    """A process in which torch and our provider see the card."""
    if not LIBRARY.exists():
        raise SystemExit(f"{LIBRARY} is missing. `make` builds it where it finds NVIDIA's headers.")
    with new_process() as process:
        with mock.patch.dict(os.environ, ENVIRONMENT):
            started = process.submit(install)
        started.result()
        yield process


def take() -> Counts:
    """What the card has been asked to do since the last call."""
    return Counts(**json.loads(_card.counting_take()))


def _add_arithmetic(operations: int, operand: torch.Tensor) -> None:
    _card.counting_add_arithmetic(operations, operand.dtype in (torch.float16, torch.bfloat16))


def _from_cudnn(shape: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The result of one launch. It has its channels last if either operand has."""
    _card.counting_launch(b"cuDNN")
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    layout = formats.pop() if formats and len(shape) > 1 else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _add_convolution(
    x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, is_transposed: bool
) -> None:
    _add_arithmetic(2 * (x if is_transposed else y).numel() * math.prod(weight.shape[1:]), x)


def _add_attention(args: tuple[Any, ...], *, is_backward: bool) -> None:
    """Forward has two products. Backward repeats the first, and has two gradients of each."""
    query, key, value = args[is_backward:][:3]
    depth, width = query.shape[3], value.shape[3]
    per_score = 3 * depth + 2 * width if is_backward else depth + width
    _add_arithmetic(2 * math.prod(query.shape[:3]) * key.shape[2] * per_score, query)


def _convolution(x: torch.Tensor, weight: torch.Tensor, _: Any, *options: Any) -> torch.Tensor:
    operands = (torch.empty(t.shape, device="meta") for t in (x, weight))
    y = _from_cudnn(_aten.convolution(*operands, None, *options).shape, x, weight)
    _add_convolution(x, weight, y, is_transposed=options[3])
    return y


def _convolution_backward(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, _: Any, *options: Any
) -> tuple[torch.Tensor | None, ...]:
    wanted = options[-1]
    for _ in range(sum(wanted[:2])):
        _add_convolution(x, weight, gradient, is_transposed=options[3])
    shapes = x.shape, weight.shape, gradient.shape[1:2]
    return tuple(
        _from_cudnn(shape, x, weight) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    mean, deviation = torch.empty_like(weight), torch.empty_like(weight)
    return _from_cudnn(x.shape, x, weight), mean, deviation, x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(
    x: torch.Tensor, _: Any, weight: torch.Tensor, *__: Any
) -> tuple[torch.Tensor, ...]:
    return _from_cudnn(x.shape, x, weight), torch.empty_like(weight), torch.empty_like(weight)


_INSTEAD_OF_CUDNN: dict[Any, Callable[..., Any]] = {
    _aten.convolution.default: _convolution,
    _aten.convolution_backward.default: _convolution_backward,
    _aten.cudnn_batch_norm.default: _batch_norm,
    _aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
}


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return view.resize_(value.shape)
    storage = value.untyped_storage()
    address = _card.mock_reach(storage.data_ptr(), storage.nbytes())
    shared = torch._C._construct_storage_from_data_pointer(address, view.device, storage.nbytes())
    return view.set_(shared, value.storage_offset(), value.shape, value.stride())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _compute_small_integers(op: Any, args: Any, kwargs: Any, results: Any) -> None:
    """Writes true values into small integer and boolean results, since models branch on them."""
    outputs = _tensors(results)
    if not outputs or any(t.is_floating_point() or t.is_complex() for t in outputs):
        return
    if any(t.nbytes > SMALL_BYTES for t in _tensors((args, kwargs, outputs))):
        return
    args, kwargs = pytree.tree_map(_on_host, (args, kwargs))
    # The CPU may lack the operator, or refuse an index derived from floats that were not computed.
    with contextlib.suppress(RuntimeError, IndexError):
        for output, truth in zip(outputs, _tensors(op(*args, **kwargs)), strict=True):
            if output.shape != truth.shape:  # As from nonzero, whose size a kernel finds.
                output.resize_(truth.shape)
            _on_host(output).copy_(truth)


def _with_tensors_for_numbers(op: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    """The 2 in `x + 2` reaches a wrapper as a number, but the kernel takes a tensor on the CPU."""
    for value, parameter in zip(args, op._schema.arguments, strict=False):
        if isinstance(value, int | float | complex) and parameter.type == torch.TensorType.get():
            dtype = torch.result_type(_tensors(args)[0], value)
            yield torch.tensor(value, device="cpu").to(dtype)
        else:
            yield value


@contextlib.contextmanager
def _naming_launches(name: str) -> Iterator[None]:
    """The outermost operator on a thread gives its name to the launches within it."""
    outer = getattr(_thread, "caller", "")
    _thread.caller = outer or name
    _card.counting_set_caller(_thread.caller.encode())
    try:
        yield
    finally:
        _thread.caller = outer
        _card.counting_set_caller(outer.encode())


def _run(op: Any, kernel: Any, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    with _naming_launches(op._schema.name):
        if op in _INSTEAD_OF_CUDNN:
            return _INSTEAD_OF_CUDNN[op](*args, **kwargs)
        results = kernel.call_boxed(keys, *_with_tensors_for_numbers(op, args), **kwargs)
    if op.overloadpacket in _ATTENTION:
        _add_attention(args, is_backward="backward" in op.__name__)
    _compute_small_integers(op, args, kwargs, results)
    return results


@functools.cache  # The cache keeps the library, and with it the wrappers.
def _wrap_operators() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO]:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten" and packet not in _NATIVE:
            op = getattr(getattr(_aten, packet), overload or "default")
            if not op.is_view:
                wrapper = functools.partial(_run, op, torch.library.get_kernel(op, "CUDA"))
                library.impl(op, wrapper, "CUDA", with_keyset=True, allow_override=True)
    return library


def install() -> None:
    """Prepares torch, in a process that was started with ENVIRONMENT."""
    del os.environ["LD_PRELOAD"]  # Other programs that this process starts need no card.
    _card.mock_reach.argtypes = ctypes.c_uint64, ctypes.c_size_t
    _card.counting_add_arithmetic.argtypes = ctypes.c_double, ctypes.c_bool
    _card.mock_reach.restype, _card.counting_take.restype = ctypes.c_void_p, ctypes.c_char_p
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        _wrap_operators()
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._use_cudnn_rnn_flatten_weight = lambda: False
