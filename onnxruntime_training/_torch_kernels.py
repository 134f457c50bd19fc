"""torch's convolutions and fused attention, as functions that a plan calls like its own kernels.

training_ops/host/lender.cc chooses the calls and lays out their operands.
"""

import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _C
from . import _torch_private as private

_aten = torch.ops.aten
_Layout = tuple[list[int], list[int]]  # A shape and its strides.
_ALIGNMENT = 16  # The fused attention kernels read this many bytes at once.

# On the CPU our own kernels are faster. Tests add it, to run this file against real kernels.
DEVICE_TYPES = {"cuda"}
# Held while a GPU's generator is read or changed.
DRAWING = threading.Lock()


def are_used_on(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and _C.is_enabled("torch-kernels")


def attention_kernel(device: torch.device, dtype: torch.dtype, has_mask: bool) -> str | None:
    """The fused kernel that torch's settings allow, as far as that does not depend on sizes."""
    if not are_used_on(device) or dtype == torch.float64:
        return None
    if device.type == "cpu":
        return "cpu"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return None
    backends = torch.backends.cuda
    has_flash = backends.flash_sdp_enabled() and backends.is_flash_attention_available()
    if has_flash and dtype != torch.float32 and not has_mask:
        return "flash"
    return "efficient" if backends.mem_efficient_sdp_enabled() else None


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


@dataclasses.dataclass(frozen=True)
class _Attention:
    """Each forward returns the result, its statistics, and the random state that flash drew from.

    Each backward gets forward's inputs, and then the result, the statistics, the result's gradient
    and that state.
    """

    scale: float
    ratio: float
    is_causal: int
    stream: int

    def flash(self, q: Tensor, k: Tensor, v: Tensor, _: None, seed: Tensor | None) -> list[Tensor]:
        with self._drawing_from(seed, q.device):
            results = _aten._scaled_dot_product_flash_attention(
                q, k, v, self.ratio, bool(self.is_causal), scale=self.scale
            )
        return [results[0], results[1], results[6].view(torch.int64)]

    def flash_backward(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Sequence[Tensor]:
        _, _, y, statistics, dy, drawn = rest
        lengths = None, None, q.shape[2], k.shape[2]
        state = drawn.view(torch.uint64), q.new_empty((), dtype=torch.uint64)
        gradients: Sequence[Tensor] = _aten._scaled_dot_product_flash_attention_backward(
            dy, q, k, v, y, statistics, *lengths, self.ratio, bool(self.is_causal), *state,
            scale=self.scale,
        )  # fmt: skip
        return gradients

    def efficient(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None
    ) -> list[Tensor]:
        with self._drawing_from(seed, q.device):
            y, statistics, *state = _aten._scaled_dot_product_efficient_attention(
                q, k, v, _bias(mask, q, k), True, self.ratio, bool(self.is_causal), scale=self.scale
            )
        # These are on the host, and backward makes them again.
        if seed is not None and list(map(int, state)) != list(map(int, self._state(seed))):
            raise RuntimeError(
                "this torch's efficient attention does not draw as ORTModule expects"
            )
        return [y, statistics, q.new_empty(2, dtype=torch.int64)]

    def efficient_backward(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Sequence[Tensor]:
        mask, seed, y, statistics, dy, _ = rest
        gradients: Sequence[Tensor] = _aten._scaled_dot_product_efficient_attention_backward(
            dy, q, k, v, _bias(mask, q, k), y, statistics, *self._state(seed), self.ratio,
            [True, True, True, False], bool(self.is_causal), scale=self.scale,
        )  # fmt: skip
        return gradients[:3]

    def cpu(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: None) -> list[Tensor]:
        results = _aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0, bool(self.is_causal), attn_mask=_bias(mask, q, k), scale=self.scale
        )
        return [*results, q.new_zeros(2, dtype=torch.int64)]

    def cpu_backward(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Sequence[Tensor]:
        mask, _, y, statistics, dy, _ = rest
        gradients: Sequence[Tensor] = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dy, q, k, v, y, statistics, 0, bool(self.is_causal), attn_mask=_bias(mask, q, k),
            scale=self.scale,
        )  # fmt: skip
        return gradients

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


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The mask with the shape of the scores, and with rows that are contiguous and aligned."""
    if mask is None:
        return None
    keys = k.shape[2]
    mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, keys)
    if mask.stride(3) != 1 or any(stride % 8 for stride in mask.stride()[:3]):
        padded = mask.new_empty(*mask.shape[:3], -(-keys // 8) * 8)
        mask = padded[..., :keys].copy_(mask)
    return mask.expand(*q.shape[:3], keys)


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


_CONVOLUTIONS = {
    "Conv": _Convolution.forward,
    "ConvGradInput": _Convolution.input_gradient,
    "ConvGradWeight": _Convolution.weight_gradient,
}


def lend(
    name: str, settings: dict[str, Any], layouts: list[_Layout]
) -> Callable[..., list[tuple[torch.UntypedStorage, int]]]:
    is_convolution = name in _CONVOLUTIONS
    owner = _Convolution(layouts[0], **settings) if is_convolution else _Attention(**settings)
    method: Any = _CONVOLUTIONS[name] if is_convolution else getattr(_Attention, name)

    def run(*inputs: Tensor | None) -> list[tuple[torch.UntypedStorage, int]]:
        # The graph has fixed every type, and the caller's autocast must not change any.
        with private.without_autocast():
            results = method(owner, *map(_aligned, inputs))
            return [_block(x, layout) for x, layout in zip(results, layouts, strict=True)]

    return run
