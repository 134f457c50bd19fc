"""The kernels at the vector widths that this processor would not choose for itself."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import onnxruntime_training

TESTS = Path(__file__).parent
TABLES = "lowering/test_operators.py test_gradient_rules.py test_rewrites.py"

# Highway numbers its targets by bit, the best first.
SCRIPT = """
import ctypes, sys, pytest
highway = ctypes.CDLL(sys.argv[1])
allowed = 1 << int(sys.argv[2])
disable = lambda: highway._ZN3hwy14DisableTargetsEl(ctypes.c_int64(allowed - 1))
disable()
highway._ZN3hwy16SupportedTargetsEv.restype = ctypes.c_int64
assert highway._ZN3hwy16SupportedTargetsEv() % allowed == 0
disable()  # Asking has made Highway choose among all the targets again.
sys.exit(pytest.main(sys.argv[3:]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
@pytest.mark.parametrize(
    ("onednn_name", "highway_bit"), [("AVX2", 9), pytest.param("SSE41", 14, marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    "tests",
    [
        "test_thresholds.py test_fast_paths.py test_generated_code.py test_half_tensors.py",
        pytest.param(
            TABLES,
            marks=pytest.mark.long,
        ),
    ],
    ids=["thresholds", "tables"],
)
def test_operators_match_eager(tests, onednn_name, highway_bit):
    if onednn_name == "AVX2" and "avx512" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the other tests run at this width")
    [highway] = Path(onnxruntime_training.__file__).parent.glob("_libs/*hwy.so*")
    tests = [TESTS / name for name in tests.split()]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not float64", "-m", "not gpu and not long"]
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, highway, str(highway_bit), *tests, *options],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": onednn_name},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
