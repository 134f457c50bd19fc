"""Kernels stay within what a device allows."""

import os
import re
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
    """Each parameter's gradient is a sum. A local array for each needs 60 KB, and CUDA has 48."""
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
    assert max(len(re.findall(r"double total\d+", kernel)) for kernel in kernels) > 1
    assert all(kernel.count("LOCAL ") <= 1 + 7 * ("Batch" in kernel) for kernel in kernels)
    # Under `cuda` the stand-in may replace NVRTC, so compile with the real one only here.
    if gpu == "opencl":
        assert _C.compile_for_cuda("".join(kernels), 80, 256)[0]


@pytest.mark.gpu
@pytest.mark.opencl
@pytest.mark.long
def test_device_with_small_work_groups():
    """PoCL is limited to a work-group size that is below our default and is not a power of two."""
    tests = Path(__file__).with_name("test_kernels.py")
    options = ["-q", "-p", "no:cacheprovider", "-m", "opencl and not long"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", tests, *options],
        env=os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "96"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
