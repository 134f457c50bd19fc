"""The tensors that the runtime can take, and how it carries complex ones between ATen nodes."""

import torch
from onnx import TensorProto
from torch import nn

from . import _torch_private as private
from ._device_types import DEVICE_TYPES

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

TORCH_TYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}

HALVES = (torch.float16, torch.bfloat16)

# Only torch computes with complex tensors. The graph carries them as pairs of reals.
CARRIERS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    return CARRIERS.get(dtype, dtype)


def carried(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.dtype in CARRIERS else tensor


def restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `carried`."""
    return torch.view_as_complex(tensor.contiguous()) if dtype in CARRIERS else tensor


def why_unusable(tensor: torch.Tensor) -> str | None:
    """A description of the tensor if it cannot be an input of a graph, and otherwise None."""
    with private.without_modes():
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            return f"a tensor of the subclass {type(tensor).__name__}"
        if tensor.device.type not in DEVICE_TYPES:
            return f"a tensor on the device {tensor.device}, which no provider serves"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor that is sparse, nested or lazily negated"
        if private.is_lazy_zero(tensor):
            return "a tensor of zeros that has no memory"
        is_usable = carrier_of(tensor.dtype) in ONNX_TYPES
        return None if is_usable else f"a tensor of type {tensor.dtype}"
