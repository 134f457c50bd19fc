"""Lets torch compute on the stand-in for a CUDA card, where the process has preloaded that.

The stand-in (test/mock_cuda) gives torch a device, with torch's real allocator, streams and
autograd threads, and it runs our kernels. It cannot run torch's, so each is replaced here by the
CPU's kernel for the same operator, on the same memory. An operator that has no CPU kernel raises,
apart from the fused attention that stand_in_attention.py supplies.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
import warnings

import stand_in_attention
import torch
from torch.utils import _pytree as pytree

CARD = ctypes.CDLL(None)
IS_ACTIVE = hasattr(CARD, "mock_reach")

# These handle memory, and launch nothing.
_NATIVE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"}
_NATIVE |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice", "_resize_output_"}
# These have no CUDA kernel of their own. They dispatch on the device internally.
_ALSO = ["aten::copy_", "aten::convolution"]
# Only the CUDA kernels of these operators convert between float16 and float32, so the CPU's need a
# cast. Autograd casts a gradient itself.
_aten = torch.ops.aten
_CAN_WIDEN = {_aten._softmax.default, _aten._log_softmax.default}
_CAN_NARROW = {_aten._softmax_backward_data.default, _aten._log_softmax_backward_data.default}
_LIBRARIES = []


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return view.resize_(value.shape)
    storage = value.untyped_storage()
    address = CARD.mock_reach(storage.data_ptr(), storage.nbytes())
    shared = torch._C._construct_storage_from_data_pointer(address, view.device, storage.nbytes())
    view.set_(shared, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(view, value.is_conj())
    torch._C._set_neg(view, value.is_neg())
    return view


@contextlib.contextmanager
def _drawing_from(generator):
    """Seeds the CPU's generator from a CUDA one, and advances that."""
    with torch.random.fork_rng(devices=[]):
        if not torch.cuda.is_current_stream_capturing():
            offset = generator.get_offset()
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
            generator.set_offset(offset + 4)
        yield


def _run_on_host(op, *args, **kwargs):
    is_fused = op in stand_in_attention.KERNELS
    if not is_fused and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        op.name(), "CPU"
    ):
        raise NotImplementedError(f"the stand-in for a CUDA card cannot run {op}")
    given, structure = pytree.tree_flatten((args, kwargs))
    views = list(map(_on_host, given))
    originals = {id(view): original for view, original in zip(views, given, strict=True)}
    generator = kwargs.get("generator") or torch.cuda.default_generators[0]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    args, kwargs = structure.unflatten(views)
    if op in _CAN_WIDEN and args[2]:
        args = args[0].float(), args[1], False
    if op in _CAN_NARROW:
        args = *args[:3], args[0].dtype
    with _drawing_from(generator) if is_random and not is_fused else contextlib.nullcontext():
        results = stand_in_attention.KERNELS.get(op, op)(*args, **kwargs)

    def on_device(result):
        if getattr(result, "stays_on_host", False):
            return result
        tensor = originals.get(id(result))
        if tensor is not None and tensor.shape == result.shape:
            return tensor
        if tensor is None:
            shape, strides = result.shape, result.stride()
            tensor = torch.empty_strided(shape, strides, dtype=result.dtype, device="cuda")
        _on_host(tensor.resize_(result.shape) if tensor.shape != result.shape else tensor).copy_(
            result
        )
        return tensor

    return pytree.tree_map_only(torch.Tensor, on_device, results)


def _replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    _LIBRARIES.append(library)
    for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO]:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten" and packet not in _NATIVE:
            op = getattr(getattr(_aten, packet), overload or "default")
            if not op.is_view:
                library.impl(op, functools.partial(_run_on_host, op), "CUDA")


def used_only(stream):
    """Whether our kernels and copies have all been on this stream, since this was last asked."""
    return CARD.mock_used_only_stream(ctypes.c_void_p(stream.cuda_stream))


def calls(*names):
    """How often the mock has run each of these since it was last asked. None on a real card."""
    return [CARD.mock_calls(name.encode()) for name in names] if IS_ACTIVE else None


@functools.cache
def install():
    if not IS_ACTIVE:
        return
    CARD.mock_reach.argtypes = ctypes.c_uint64, ctypes.c_size_t
    CARD.mock_reach.restype, CARD.mock_used_only_stream.restype = ctypes.c_void_p, ctypes.c_bool
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        _replace_kernels()
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._use_cudnn_rnn_flatten_weight = lambda: False
    torch.cuda._sleep = lambda _: CARD.mock_keep_busy(
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    )


# `python stand_in.py MODULE [ARGUMENT...]` runs a module's main(), and its workers, on the card.
if __name__ in ("__main__", "__mp_main__"):
    install()
if __name__ == "__main__":
    importlib.import_module(sys.argv.pop(1)).main()
