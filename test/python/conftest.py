import concurrent.futures
import math
import os

import providers
import pytest
import stand_in
import torch
from rewrite_log import RewriteLog

from onnxruntime_training import _C
from onnxruntime_training._environment import with_providers
from onnxruntime_training.ortmodule import _heuristics

stand_in.install()
os.environ["ORTT_DEBUG"] = "verify"  # Each graph is checked after each pass.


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
    """Lifts the time limit on tracing pieces, so that results do not depend on machine speed."""
    monkeypatch.setattr(_heuristics, "SECONDS_FOR_PIECES", math.inf)


@pytest.fixture(scope="session", autouse=True)
def _nvrtc_compiles_every_kernel(request):
    """Checks that every kernel that the tests generated for OpenCL also compiles as CUDA."""
    yield
    if not any(item.get_closest_marker("opencl") for item in request.session.items):
        return
    kernels = with_providers(["opencl"]).generated_kernels()
    # Compile in batches, since NVRTC's time grows faster than the source's length.
    sources = ["".join(kernels[start : start + 50]) for start in range(0, len(kernels), 50)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for code, _ in pool.map(lambda source: _C.compile_for_cuda(source, 80, 256), sources):
            assert code.startswith(b"\x7fELF")
    print(f"NVRTC compiled {len(kernels)} kernels")


@pytest.fixture(params=["cpu", *providers.GPUS])
def provider(request, monkeypatch):
    """Runs the test on each provider. The helpers that run models use the current one."""
    monkeypatch.setattr(providers, "current", request.param)
    return request.param


@pytest.fixture(params=providers.GPUS)
def gpu(request, monkeypatch):
    monkeypatch.setattr(providers, "current", request.param)
    return request.param


@pytest.fixture
def rewrites(monkeypatch, capfd):
    monkeypatch.setenv("ORTT_DEBUG", "log,verify")
    return RewriteLog(capfd)
