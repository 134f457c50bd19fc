"""Products on OpenCL, on both sides of the size at which CLBlast changes to padded matrices."""

import ctypes

import providers
import pytest
import torch
from harness import NearTwins, Twins, stateless, variable
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.parametrize("gpu", providers.GPUS[:1], indirect=True)

_ALL_DEVICES = ctypes.c_uint64(0xFFFFFFFF)
_LIKE_A_DESKTOP = 896


def opencl_devices():
    opencl, count = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_uint()
    platforms, devices = ((ctypes.c_void_p * 16)() for _ in range(2))
    opencl.clGetPlatformIDs(16, platforms, ctypes.byref(count))
    for platform in platforms[: count.value]:
        opencl.clGetDeviceIDs(
            ctypes.c_void_p(platform), _ALL_DEVICES, 16, devices, ctypes.byref(count)
        )
        yield from map(ctypes.c_void_p, devices[: count.value])


def set_threshold(size):
    """Products with at least `size` cubed multiplications are padded."""
    override = ctypes.CDLL("libclblast.so.1").CLBlastOverrideParameters
    name, value = ctypes.c_char_p(b"XGEMM_MIN_INDIRECT_SIZE"), ctypes.c_size_t(size)
    for device in opencl_devices():
        for bits in (32, 64):
            count = ctypes.c_size_t(1)
            status = override(
                device, b"GemmRoutine", bits, count, ctypes.byref(name), ctypes.byref(value)
            )
            assert status == 0


@pytest.fixture
def like_a_phone(gpu):
    set_threshold(64)
    yield
    set_threshold(_LIKE_A_DESKTOP)  # CLBlast's C interface cannot read the old value.


@pytest.mark.long
def test_wide_layers_at_a_large_batch(gpu):
    twins = NearTwins(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))))
    twins.step(variable(1024, 1024)).step(variable(8, 1024))
    assert twins.report.nodes_by_provider.keys() == {gpu}


# Below the threshold, at it, with a size that needs padding, and with none that does.
SIZES = [(64, 63, 64), (64, 64, 64), (70, 128, 64), (128, 128, 128)]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_matrices_at_offsets_and_in_strided_batches(like_a_phone, gpu, dtype):
    def products(a, b):
        inner = (a[1] @ b[2]).tanh()  # This temporary lies at an offset in the buffer.
        return [a @ b, a[1:] @ b[:2], a[::2] @ b[1:], a[2] @ b, (b.mT @ a.mT).mT, inner @ inner.mT]

    twins = Twins(stateless(products), rtol=1e-4, atol=5e-3 if dtype == torch.float32 else 1e-9)
    for m, k, n in SIZES:
        twins.step(variable(3, m, k, dtype=dtype), variable(3, k, n, dtype=dtype))
        assert twins.report.nodes_by_provider.keys() == {gpu}


def test_attention_and_convolution(like_a_phone, gpu):
    def layers(q, k, image, weight):
        return F.scaled_dot_product_attention(q, k, k.sin()), F.conv2d(image, weight, groups=2)

    twins = NearTwins(stateless(layers))
    for length in (63, 64, 128):
        heads = [variable(2, 2, length, 64) for _ in range(2)]
        twins.step(*heads, variable(2, 32, length // 8 + 1, 9), variable(128, 16, 2, 2))
        assert twins.report.nodes_by_provider.keys() == {gpu}
