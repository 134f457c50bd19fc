"""Passes tensors to and from the extension module, without copying them."""

from typing import Any

import torch

from . import _torch_private as private
from ._element_types import TORCH_TYPES


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor from user code, which may be lazy or sparse, with its elements in memory."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrapped(tensor)
    if private.is_lazy_zero(tensor):
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return dense.resolve_neg()


def _unwrapped(tensor: Any) -> torch.Tensor:
    if hasattr(tensor, "trigger_wait"):  # The result of an asynchronous collective.
        return tensor.trigger_wait()  # type: ignore[no-any-return]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RuntimeError(
            f"ORTModule cannot read a gradient or a result of the class {type(tensor).__name__}, "
            "whose operators are its own"
        )
    return tensor  # type: ignore[no-any-return]


def tensor_of(result: Any) -> torch.Tensor:
    """`result` is a DLPack capsule, or a place in a storage that the runtime had torch allocate."""
    if type(result) is not tuple:
        return private.from_capsule(result)
    storage, element_type, offset, shape, strides = result
    blank = torch.empty(0, dtype=TORCH_TYPES[element_type], device=storage.device)
    return blank.set_(storage, offset, shape, strides)
