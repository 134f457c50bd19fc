"""Kernels stay within what a device allows."""

import os
import subprocess
import sys
from pathlib import Path

import providers
import pytest
import torch
from harness import Lambda, Twins, variable
from torch import nn

from onnxruntime_training import _C


def test_many_sums_in_one_kernel_fit_local_memory(gpu):
    """Each parameter's gradient is a sum. An array for each would take 60 of CUDA's 48 KB."""
    known = set(providers.environment().generated_kernels())
    shifts = nn.ParameterList(torch.randn(5, dtype=torch.float64) for _ in range(30))

    def forward(m, x):
        for shift in m.shifts:
            x = (x + shift).sin()
        return x

    twins = Twins(Lambda(forward, shifts=shifts))
    for rows in (7, 300):
        twins.step(variable(rows, 5, dtype=torch.float64))
        assert twins.report.nodes_by_provider.keys() == {gpu}
    kernels = set(providers.environment().generated_kernels()) - known
    assert max(kernel.count("#define COMBINE") for kernel in kernels) > 1
    assert all(kernel.count("LOCAL ") <= 1 for kernel in kernels)
    if gpu == "opencl":  # The stand-in for a card also stands in for NVRTC.
        assert _C.compile_for_cuda("".join(kernels), 80)


@pytest.mark.gpu
@pytest.mark.opencl
@pytest.mark.long
def test_device_with_small_work_groups():
    """PoCL plays a device whose limit is below our usual size, and is no power of two."""
    tests = Path(__file__).with_name("test_kernels.py")
    options = ["-q", "-p", "no:cacheprovider", "-m", "opencl and not long"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", tests, *options],
        env=os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "96"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
