"""The CUDA driver's calls, on the stand-in for a card; and how NVIDIA's libraries are found."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exports import ROOT, cnn, export

STAND_IN = ROOT / "build/test/mock_cuda/libcuda.so.1"

pytestmark = pytest.mark.gpu


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "check",
    [
        "trainer",
        "trainer_in_small_work_groups",
        "one_wait_for_checks",
        "graphs",
        "more_jobs_than_one_launch_holds",
        "precisions",
        "products",
        "kernel_that_does_not_compile",
    ],
)
def test_without_torch(check, tmp_path):
    assert STAND_IN.exists(), "it is built where there are NVIDIA's headers"
    model = export(cnn(), torch.ones(2, 3, 8, 8), tmp_path / "cnn.onnx", training=True)
    python(Path(__file__).with_name("mock_cuda_script.py"), check, model, LD_PRELOAD=str(STAND_IN))


def test_libraries_are_found_in_nvidias_wheels_without_torch():
    maps = python(
        "-c",
        """if True:
        import sys
        from onnxruntime_training import _C, backend
        backend.supports_device("CUDA")
        assert _C.compile_for_cuda("", 90, 256)[0].startswith(b"\\x7fELF")
        assert "torch" not in sys.modules
        print(open("/proc/self/maps").read())""",
    )
    for name in ("libnvrtc.so", "libcublas.so"):
        [path] = {line.split()[-1] for line in maps.splitlines() if name in line}
        assert "site-packages/nvidia/" in path
