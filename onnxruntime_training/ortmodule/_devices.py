"""Where a capture runs, given the providers that were asked for and where its tensors are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import _C, _torch_kernels
from .._element_types import TORCH_TYPES
from .._environment import ENVIRONMENT, with_providers
from .._errors import DeviceError
from .._nvidia import load_from_wheels

_Result = TypeVar("_Result")

_PHILOX_STEP = 4  # A CUDA generator's offset is a multiple of this.


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Has the class and the wording by which batch-size finders recognise torch's own errors."""

    @classmethod
    def of(cls, cause: BaseException) -> "OutOfMemoryError":
        if isinstance(cause, torch.OutOfMemoryError):
            return cls(str(cause))
        if "CUDA" in str(cause):
            return cls(f"CUDA out of memory. {cause}")
        return cls(f"{cause}. In torch's words, DefaultCPUAllocator: can't allocate memory")


class DeviceContext:
    """The device that a capture runs on, with its providers and its random generator."""

    def __init__(self, device: torch.device, providers: Sequence[str] | None) -> None:
        """`device` is the GPU that holds some of the caller's tensors, or else the CPU."""
        self.device = device
        self.is_cuda = device.type == "cuda"
        self._providers = providers
        if self.is_cuda and providers and "cuda" not in providers:
            raise DeviceError(f"the tensors are on {device}, and the providers are {providers}")

    def environment(self) -> _C.Environment:
        own = self._own_environment()
        is_borrowing = _torch_kernels.are_used_on(self.device)
        return own.borrowing(_torch_kernels.lend, _view) if is_borrowing else own

    def _own_environment(self) -> _C.Environment:
        if not self.is_cuda:
            return with_providers(self._providers)
        load_from_wheels()
        allocate = functools.partial(_allocate, self.device)
        return ENVIRONMENT.on_cuda_tensors(self.device.index, allocate, _view)

    def run(self, graph: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls `graph`, which plans or runs a program, under torch's current settings."""
        if self.is_cuda:
            if is_capturing_cuda_graph():
                raise RuntimeError(
                    "a CUDA graph cannot capture the backward of an ORTModule call that ran "
                    "outside it"
                )
            _C.allow_tf32(torch.backends.cuda.matmul.fp32_precision == "tf32")
        try:
            return graph(*arguments)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise OutOfMemoryError.of(error) from error

    def draw_seed(self) -> torch.Tensor:
        """A scalar on the CPU, from the generator that eager would use on this device."""
        if not self.is_cuda:
            return torch.empty((), dtype=torch.int64, device="cpu").random_()
        # That generator's state is on the host, so this needs no kernel and no wait.
        generator = torch.cuda.default_generators[self.device.index]
        with _torch_kernels.DRAWING:
            state = generator.initial_seed(), generator.get_offset()
            generator.set_offset(state[1] + _PHILOX_STEP)
        return torch.tensor(_torch_kernels.seed_from(*state), dtype=torch.int64, device="cpu")


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _allocate(device: torch.device, size: int) -> tuple[torch.UntypedStorage, int]:
    storage = torch.UntypedStorage(size, device=device)
    return storage, storage.data_ptr()


def _view(
    storage: torch.UntypedStorage,
    element_type: int,
    offset: int,
    shape: list[int],
    strides: list[int],
) -> torch.Tensor:
    blank = torch.empty(0, dtype=TORCH_TYPES[element_type], device=storage.device)
    return blank.set_(storage, offset, shape, strides)
