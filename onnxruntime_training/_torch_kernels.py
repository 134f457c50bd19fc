"""torch's convolutions and fused attention, as functions that a plan calls like its own kernels.

training_ops/host/lender.cc chooses the calls and lays out their operands.
"""

import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C
from . import _torch_private as private
from ._torch_private import attention as fused

_aten = torch.ops.aten
_Layout = tuple[list[int], list[int]]  # A shape and its strides.
_ALIGNMENT = 16  # The fused attention kernels read this many bytes at once.

# On the CPU our own kernels are faster. Tests add it, to run this file against real kernels.
DEVICE_TYPES = {"cuda"}
# Held while a GPU's generator is read or changed.
DRAWING = threading.Lock()


def are_used_on(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and _C.is_enabled("torch-kernels")


def enabled_attention() -> tuple[bool, bool]:
    """Whether torch's settings, such as `sdpa_kernel`, allow flash and efficient attention."""
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()


def attention_kernels(result: Tensor, enabled: tuple[bool, bool]) -> list[str]:
    """The fused kernels that suit a result's device and type. Planning checks the sizes."""
    if not are_used_on(result.device) or result.dtype == torch.float64:
        return []
    if result.is_cpu:
        return ["cpu"]
    if torch.cuda.get_device_capability(result.device) < (8, 0):
        return []
    has_flash = result.dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()
    return ["flash"] * (enabled[0] and has_flash) + ["efficient"] * enabled[1]


def seed_from(*numbers: int) -> int:
    """A seed that has no pattern in common with those from nearby numbers."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


@dataclasses.dataclass(frozen=True)
class _Convolution:
    result: _Layout
    strides: list[int]
    pads: list[int]
    dilations: list[int]
    groups: int

    def forward(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [_aten.convolution(x, weight, None, *self._options(False, [0] * len(self.pads)))]

    def input_gradient(self, dy: Tensor, weight: Tensor) -> list[Tensor]:
        """convolution_backward would want the input, to learn its order of axes."""
        sizes = self.result[0][2:], dy.shape[2:], weight.shape[2:]
        unread = [
            size + 2 * pad - (count - 1) * stride - (taps - 1) * dilation - 1
            for size, count, taps, stride, pad, dilation in zip(
                *sizes, self.strides, self.pads, self.dilations, strict=True
            )
        ]
        return [_aten.convolution(dy, weight, None, *self._options(True, unread))]

    def weight_gradient(self, dy: Tensor, x: Tensor) -> list[Tensor]:
        blank = x.new_empty_strided(*self.result)
        options = self._options(False, [0] * len(self.pads))
        return [_aten.convolution_backward(dy, x, blank, None, *options, [False, True, False])[1]]

    def _options(self, is_transposed: bool, output_padding: list[int]) -> tuple[Any, ...]:
        return self.strides, self.pads, self.dilations, is_transposed, output_padding, self.groups


class _Operands(NamedTuple):
    """Those of attention. Only backward has the last four."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    seed: Tensor | None
    y: Any = None
    statistics: Any = None
    dy: Any = None
    drawn: Any = None  # The random state that flash drew from.

    def bias(self) -> Tensor | None:
        """The mask with the shape of the scores, and with rows that are contiguous and aligned."""
        if self.mask is None:
            return None
        keys = self.k.shape[2]
        mask = self.mask[(None,) * (4 - self.mask.dim())].expand(-1, -1, -1, keys)
        if mask.stride(3) != 1 or any(stride % 8 for stride in mask.stride()[:3]):
            padded = mask.new_empty(*mask.shape[:3], -(-keys // 8) * 8)
            mask = padded[..., :keys].copy_(mask)
        return mask.expand(*self.q.shape[:3], keys)


@dataclasses.dataclass(frozen=True)
class _Attention:
    """Each forward returns `y`, `statistics` and `drawn`, and each backward three gradients."""

    scale: float
    ratio: float
    is_causal: int
    stream: int

    def flash(self, x: _Operands) -> Any:
        with self._drawing_from(x.seed, x.q.device):
            y, statistics, *_, drawn, _, _ = fused.flash(
                x.q, x.k, x.v, *self._options(), scale=self.scale
            )
        return y, statistics, drawn.view(torch.int64)

    def flash_backward(self, x: _Operands) -> Any:
        tensors = x.dy, x.q, x.k, x.v, x.y, x.statistics
        lengths = None, None, x.q.shape[2], x.k.shape[2]
        state = x.drawn.view(torch.uint64), x.q.new_empty((), dtype=torch.uint64)
        return fused.flash_backward(*tensors, *lengths, *self._options(), *state, scale=self.scale)

    def efficient(self, x: _Operands) -> Any:
        with self._drawing_from(x.seed, x.q.device):
            y, statistics, *state = fused.efficient(
                x.q, x.k, x.v, x.bias(), True, *self._options(), scale=self.scale
            )
        # This kernel's random state is on the host, and backward makes it again.
        if x.seed is not None and list(map(int, state)) != list(map(int, self._state(x.seed))):
            raise RuntimeError(
                "this torch's efficient attention does not draw as ORTModule expects"
            )
        return y, statistics, x.q.new_empty(2, dtype=torch.int64)

    def efficient_backward(self, x: _Operands) -> Any:
        tensors = x.dy, x.q, x.k, x.v, x.bias(), x.y, x.statistics, *self._state(x.seed)
        return fused.efficient_backward(
            *tensors, self.ratio, [True, True, True, False], bool(self.is_causal), scale=self.scale
        )[:3]

    def cpu(self, x: _Operands) -> Any:
        y, statistics = fused.on_cpu(
            x.q, x.k, x.v, *self._options(), attn_mask=x.bias(), scale=self.scale
        )
        return y, statistics, x.q.new_zeros(2, dtype=torch.int64)

    def cpu_backward(self, x: _Operands) -> Any:
        tensors = x.dy, x.q, x.k, x.v, x.y, x.statistics
        return fused.on_cpu_backward(
            *tensors, *self._options(), attn_mask=x.bias(), scale=self.scale
        )

    def _options(self) -> tuple[float, bool]:
        return self.ratio, bool(self.is_causal)

    def _state(self, seed: Tensor | None) -> list[Tensor]:
        """The seed and the offset of this node's draw."""
        own = 0 if seed is None else seed_from(int(seed), self.stream)
        return [torch.tensor(number, dtype=torch.int64, device="cpu") for number in (own, 0)]

    @contextlib.contextmanager
    def _drawing_from(self, seed: Tensor | None, device: torch.device) -> Iterator[None]:
        """The mask must follow from the call's seed, since a memory budget may repeat this step."""
        if seed is None:
            yield
            return
        generator = torch.cuda.default_generators[device.index]
        with DRAWING:
            state = generator.get_state()
            generator.manual_seed(seed_from(int(seed), self.stream))
            try:
                yield
            finally:
                generator.set_state(state)


def _aligned(x: Tensor | None) -> Tensor | None:
    return x.clone() if x is not None and x.is_cuda and x.data_ptr() % _ALIGNMENT else x


def _block(x: Tensor, layout: _Layout) -> tuple[torch.UntypedStorage, int]:
    """A storage that holds only `x`, laid out as the plan expects."""
    shape, strides = layout
    if list(x.shape) != shape:
        raise RuntimeError(f"a kernel of torch's gave the shape {list(x.shape)} instead of {shape}")
    storage = x.untyped_storage()
    fits = all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
    if not fits or storage.nbytes() != x.nbytes:
        storage = x.new_empty_strided(shape, strides).copy_(x).untyped_storage()
    return storage, storage.data_ptr()


def _kernel(name: str, settings: dict[str, Any], result: _Layout) -> Callable[..., Any]:
    """An attention kernel is named after its method."""
    if not name.startswith("Conv"):
        method = getattr(_Attention(**settings), name)
        return lambda *operands: method(_Operands(*operands))
    convolution = _Convolution(result, **settings)
    directions: dict[str, Callable[..., Any]] = {
        "Conv": convolution.forward,
        "ConvGradInput": convolution.input_gradient,
        "ConvGradWeight": convolution.weight_gradient,
    }
    return directions[name]


def lend(
    name: str, settings: dict[str, Any], layouts: list[_Layout]
) -> Callable[..., list[tuple[torch.UntypedStorage, int]]]:
    kernel = _kernel(name, settings, layouts[0])

    def run(*inputs: Tensor | None) -> list[tuple[torch.UntypedStorage, int]]:
        # The graph has fixed every type, and the caller's autocast must not change any.
        with private.without_autocast():
            results = kernel(*map(_aligned, inputs))
            return [_block(x, layout) for x, layout in zip(results, layouts, strict=True)]

    return run
