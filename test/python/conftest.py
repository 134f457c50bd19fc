import itertools
import math

import providers
import pytest
import stand_in
import torch

from onnxruntime_training import _C
from onnxruntime_training._environment import with_providers
from onnxruntime_training.ortmodule import _heuristics

stand_in.install()


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-tensors",
        action="store_true",
        help="give ORTModule CUDA tensors where it has a twin",
    )


def pytest_configure(config):
    if config.getoption("--cuda-tensors"):
        providers.device = "cuda"


@pytest.hookimpl(tryfirst=True)  # Before tests are chosen by their marks.
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "cuda_tensors" in marks:
            item.add_marker(pytest.mark.cuda)
        if {"gpu", "many_kernels"} <= marks:
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _pieces_at_once(monkeypatch):
    """Or what runs where would depend on the machine's speed."""
    monkeypatch.setattr(_heuristics, "SECONDS_FOR_PIECES", math.inf)


@pytest.fixture(scope="session", autouse=True)
def _nvrtc_compiles_every_kernel(request):
    """Whatever the tests have generated for OpenCL must be CUDA too."""
    yield
    if not any(item.get_closest_marker("opencl") for item in request.session.items):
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
