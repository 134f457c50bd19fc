"""ORTModule on torch's own CUDA tensors, streams and memory."""

import agreement
import pytest
import torch
import workloads
from exports import mlp
from harness import around

from onnxruntime_training import ORTModule, report

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device"),
]


def step(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.float().square().sum(), list(module.parameters()))


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_agrees_with_eager(name):
    counts = report(agreement.compare(name, workloads.load(name, "cuda")))
    assert "cpu" not in counts.nodes_by_provider


def test_runs_in_order_on_the_current_stream_with_torchs_memory():
    layers = mlp().cuda()
    module, x = ORTModule(layers, fallback="error"), torch.zeros(1 << 16, 6, device="cuda")
    step(module, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        x.normal_()
        before = torch.cuda.memory_allocated()
        actual = step(module, x)
        assert torch.cuda.memory_allocated() >= before + actual[0].nbytes
        torch.testing.assert_close(actual, step(layers, x), rtol=1e-3, atol=1e-2)


def test_function_gets_device_tensors():
    seen = []

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.device)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.device)
            return gradient * 3

    layers, x = around(Note.apply).cuda(), torch.randn(5, 4, device="cuda")
    module = ORTModule(layers, fallback="error")
    step(module, x)
    torch.testing.assert_close(step(module, x), step(layers, x))
    assert (report(module).runtime_calls, set(seen)) == (1, {x.device})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    layers, x = mlp().cuda(), torch.randn(5, 6, device="cuda")
    with torch.autocast("cuda", dtype):
        actual, expected = step(ORTModule(layers, fallback="error"), x), step(layers, x)
    slack = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)


def test_tf32_follows_torchs_setting(monkeypatch):
    layer, x = torch.nn.Linear(1024, 1024).cuda(), torch.randn(1024, 1024, device="cuda")
    module = ORTModule(layer, fallback="error")
    exact = x.double() @ layer.weight.double().T + layer.bias
    errors = []
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors.append((module(x) - exact).norm() / exact.norm())
    assert errors[0] < 1e-5
    assert (errors[1] > 1e-5) == (torch.cuda.get_device_capability() >= (8, 0))
