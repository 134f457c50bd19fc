"""Runs on the counting card, and asserts the counts of small pieces of work."""

import ctypes

import bench_counts
import torch
import torch.nn.functional as F
import workloads
from counting_card import install, take
from torch import nn

from onnxruntime_training import ORTModule


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def check_step() -> None:
    model = nn.Linear(256, 128, bias=False, device="cuda")
    workload = workloads.Workload(model, {"input": torch.ones(64, 256, device="cuda")}, torch.sum)
    eager = bench_counts.count_step(model, workload, autocasts=False)
    assert eager.launches["aten::mm: cuBLAS"] == 2
    assert eager.total_launches == 5  # Also the sum, its gradient, and a dense copy of that.
    assert (eager.stalls, eager.event_waits) == (0, 0)
    assert (eager.operations, eager.half_operations) == (2 * 2 * 64 * 256 * 128, 0)
    assert model.weight.nbytes <= eager.peak_bytes < 2 * model.weight.nbytes
    ours = bench_counts.count_step(ORTModule(model, fallback="error"), workload, autocasts=True)
    assert ours.operations == ours.half_operations == eager.operations
    assert not any(name.startswith("aten::mm") for name in ours.launches)


def check_convolution() -> None:
    x = ones(2, 4, 8, 8).detach().to(memory_format=torch.channels_last)
    weight, gradient = ones(6, 2, 3, 3), ones(2, 6, 6, 6)
    take()
    y = F.conv2d(x, weight, groups=2)
    torch.autograd.grad(y, weight, gradient)
    counts = take()
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert counts.launches == {
        "aten::convolution: cuDNN": 1,
        "aten::convolution_backward: cuDNN": 1,
    }
    assert counts.half_operations == 2 * 2 * y.numel() * 2 * 3 * 3


def check_attention() -> None:
    x = ones(2, 3, 16, 8)
    for mask, kind in (None, "flash"), (ones(16, 16).detach(), "efficient"):
        take()
        torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, mask), x, x)
        counts = take()
        assert f"aten::_scaled_dot_product_{kind}_attention_backward: kernel" in counts.launches
        assert counts.half_operations == (2 + 5) * 2 * x.numel() * 16  # Backward has five products.


def check_integers() -> None:
    take()
    steps = (torch.arange(5, device="cuda") * 2).diff()
    assert (steps == 2).all() and not (steps > 2).any()
    assert take().stalls == 2
    assert (steps.cumsum(0) > 4).nonzero().tolist() == [[2], [3]]


def check_waits() -> None:
    x, early, late = ones(4), torch.cuda.Event(), torch.cuda.Event()
    take()
    early.record()
    x.neg()
    late.record()
    assert not early.query()
    for wait, expected in (early, (0, 1)), (late, (1, 0)), (early, (0, 0)), (torch.cuda, (0, 0)):
        wait.synchronize()
        counts = take()
        assert (counts.stalls, counts.event_waits) == expected


def check_copies_by_the_driver() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    flag, size = torch.empty(1, dtype=torch.int32, device="cuda"), ctypes.c_size_t
    address = ctypes.c_void_p(flag.data_ptr())
    pinned = ctypes.POINTER(ctypes.c_int32)()
    driver.cuMemHostAlloc(ctypes.byref(pinned), size(4), 0)
    for host, stalls in (pinned, 0), (ctypes.pointer(ctypes.c_int32()), 1):
        take()
        driver.cuMemsetD32Async(address, 7, size(1), None)
        driver.cuMemcpyDtoHAsync_v2(host, address, size(4), None)
        counts = take()
        assert counts.launches == {"memset": 1, "copy to host": 1}
        assert (host[0], counts.stalls) == (7, stalls)


if __name__ == "__main__":
    install()
    check_step()
    check_convolution()
    check_attention()
    check_integers()
    check_waits()
    check_copies_by_the_driver()
