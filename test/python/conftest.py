import itertools

import providers
import pytest
import torch

from onnxruntime_training import _C
from onnxruntime_training._environment import with_providers


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _nvrtc_compiles_every_kernel():
    """Whatever the tests have generated for OpenCL must be CUDA too."""
    yield
    if providers.why_absent("opencl") or not providers.has_nvrtc():
        return
    kernels = with_providers(["opencl"]).generated_kernels()
    for start, capability in itertools.product(range(0, len(kernels), 100), (80, 90)):
        source = "".join(kernels[start : start + 100])  # Its time grows faster than its length.
        assert _C.compile_for_cuda(source, capability).startswith(b"\x7fELF")
    print(f"NVRTC compiled {len(kernels)} kernels")


@pytest.fixture(params=["cpu", *providers.GPUS])
def provider(request, monkeypatch):
    """Each that is present. The helpers that run models use it."""
    monkeypatch.setattr(providers, "current", request.param)
    return request.param


@pytest.fixture(params=providers.GPUS)
def gpu(request, monkeypatch):
    monkeypatch.setattr(providers, "current", request.param)
    return request.param
