"""Where a capture runs, given the providers that were asked for and where its tensors are."""

from collections.abc import Sequence

import torch

from .. import _C
from .._environment import ENVIRONMENT, with_providers
from .._errors import DeviceError


class Site:
    def __init__(self, device: torch.device, providers: Sequence[str] | None) -> None:
        """`device` has the caller's tensors, and so will have the results."""
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._providers = providers
        if self._is_cuda and providers and "cuda" not in providers:
            raise DeviceError(f"the tensors are on {device}, and the providers are {providers}")

    def environment(self) -> _C.Environment:
        if not self._is_cuda:
            return with_providers(self._providers)
        exchange = torch.Tensor.__dlpack_c_exchange_api__
        return ENVIRONMENT.on_cuda_tensors(self.device.index, exchange)

    def follow_settings(self) -> None:
        """Passes on those of torch's settings that a run obeys."""
        if self._is_cuda:
            _C.allow_tf32(torch.backends.cuda.matmul.fp32_precision == "tf32")
