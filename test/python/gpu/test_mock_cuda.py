"""The CUDA driver's calls, against a mock of NVIDIA's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exports import ROOT, cnn, export

MOCK = ROOT / "build/test/mock_cuda"


@pytest.mark.gpu
@pytest.mark.skipif(not (MOCK / "libcuda.so.1").exists(), reason="it needs the toolkit's headers")
def test_trainer_products_and_tenancy(tmp_path):
    model = export(cnn(), torch.ones(2, 3, 8, 8), tmp_path / "cnn.onnx", training=True)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("mock_cuda_script.py"), model],
        env=os.environ | {"LD_LIBRARY_PATH": str(MOCK), "MOCK_CUDA_FOLDER": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
