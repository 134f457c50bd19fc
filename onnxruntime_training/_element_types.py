"""The tensors that the runtime can take, and how it carries complex ones between ATen nodes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from onnx import TensorProto
from torch import nn

from . import _torch_private as private
from ._errors import CaptureError

ONNX_TYPES: dict[torch.dtype, int] = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.int16: TensorProto.INT16,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}

HALVES = (torch.float16, torch.bfloat16)

# Only torch computes with these. The graph holds them as pairs of reals.
CARRIERS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


DEVICE_TYPES = ("cpu", "cuda")

# For each of those: what autocast lowers to, if it is on.
Autocast = tuple[torch.dtype | None, ...]


def autocast_type() -> Autocast:
    return tuple(
        [
            torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None
            for d in DEVICE_TYPES
        ]
    )


@contextlib.contextmanager
def autocast_as(wanted: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype, present in zip(DEVICE_TYPES, wanted, autocast_type(), strict=True):
            if dtype != present:
                stack.enter_context(torch.autocast(device, dtype, dtype is not None))
        yield


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """The one that they are on. As in eager, a scalar on the CPU may join tensors on a GPU."""
    devices = {t.device for t in tensors if t.ndim > 0 or not t.is_cpu}
    if len(devices) > 1:
        raise CaptureError(f"forward reads tensors on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    return CARRIERS.get(dtype, dtype)


def carried(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.dtype in CARRIERS else tensor


def restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `carried`."""
    return torch.view_as_complex(tensor.contiguous()) if dtype in CARRIERS else tensor


def why_unusable(tensor: torch.Tensor) -> str | None:
    """What sort of tensor this is, if it cannot be an input of a graph."""
    with private.without_modes():
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            return f"a tensor of the subclass {type(tensor).__name__}"
        if tensor.device.type not in DEVICE_TYPES:
            return f"a tensor on the device {tensor.device}, which no provider serves"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor that is sparse, nested or lazily negated"
        is_usable = carrier_of(tensor.dtype) in ONNX_TYPES
        return None if is_usable else f"a tensor of type {tensor.dtype}"
