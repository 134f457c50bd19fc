"""Tensors on their way to and from the extension module. Nothing is copied."""

from typing import Any

import torch

from .. import _torch_private as private
from .._element_types import TORCH_TYPES


def capsule_of(tensor: torch.Tensor) -> Any:
    """For a tensor from code that is not ours, which may be lazy or sparse."""
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return private.to_capsule(dense.resolve_neg())


def tensor_of(result: Any) -> torch.Tensor:
    """`result` is a DLPack capsule, or a place in a storage that the runtime had torch allocate."""
    if type(result) is not tuple:
        return private.from_capsule(result)
    storage, element_type, offset, shape, strides = result
    blank = torch.empty(0, dtype=TORCH_TYPES[element_type], device=storage.device)
    return blank.set_(storage, offset, shape, strides)
