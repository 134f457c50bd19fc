"""A workload's floor: the time that its products and convolutions take at the peak rate."""

import math
import timeit
from typing import Any

import torch
import workloads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from onnxruntime_training import ORTModule

_SIDE = 1536


def _convolution_backward(
    gradient: list[int], _: Any, weight: list[int], *rest: Any, **__: Any
) -> int:
    """torch's own count is too high for the weights of a convolution with groups."""
    wanted = sum(rest[-1][:2])
    return int(2 * wanted * math.prod(gradient) * math.prod(weight[1:]))


def operations(name: str, scale: float = 1) -> int:
    """The operations in one eager step. Skipping zeros, or Winograd's method, needs fewer."""
    workload = workloads.load(name, scale=scale)
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with counter, sdpa_kernel(SDPBackend.MATH):
        workload.loss(workload.model(**workload.inputs)).backward()
    return counter.get_total_flops()


def peak_rate(device: str) -> float:
    """Operations a second in the best run of a large product, whether torch's or ours."""
    layer = torch.nn.Linear(_SIDE, _SIDE, bias=False, device=device)
    ours = ORTModule(layer, fallback="error")
    x = torch.randn(_SIDE, _SIDE, device=device)
    with torch.no_grad():  # Reading an element waits for a GPU.
        times = timeit.repeat(lambda: layer(x)[0, 0].item(), number=1, repeat=20)
        times += timeit.repeat(lambda: ours(x)[0, 0].item(), number=1, repeat=20)
    return 2 * _SIDE**3 / min(times)
