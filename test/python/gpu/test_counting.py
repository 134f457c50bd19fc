"""The benchmark's counting mode, and what it counts."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import counting_card
import pytest

from onnxruntime_training import _C
from onnxruntime_training._nvidia import load_from_wheels

pytestmark = pytest.mark.gpu


def run_on_card(script, *arguments):
    assert counting_card.LIBRARY.exists(), "it is built where there are NVIDIA's headers"
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment = os.environ | counting_card.ENVIRONMENT | paths
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def spilling(kernels, lanes):
    _, report = _C.compile_for_cuda("".join(kernels), 90, lanes)
    spills = dict(re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", report))
    return [text for text in kernels if spills[re.match(r"KERNEL (\w+)", text)[1]] != "0"]


def test_known_counts():
    run_on_card("counting_script.py")


@pytest.mark.parametrize(
    "names",
    [
        ["bert", "gru"],
        pytest.param(["llama_lora", "gpt2_124m", "resnet50"], marks=pytest.mark.long),
    ],
    ids=" ".join,
)
def test_workloads_keep_their_counts_and_spill_no_register(names, tmp_path):
    run_on_card("counted_workloads_script.py", tmp_path / "kernels.json", *names)
    kernels = json.loads((tmp_path / "kernels.json").read_text())
    load_from_wheels()
    # As in the driver, a kernel that lacks registers gets work-groups of half the size.
    heavy = spilling(kernels, 256)
    assert len(heavy) < len(kernels) / 4
    assert not spilling(heavy, 128)
