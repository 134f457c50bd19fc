"""The benchmark's counting mode, on work whose counts are known."""

import os
import subprocess
import sys
from pathlib import Path

import counting_card
import pytest

pytestmark = pytest.mark.gpu


def test_known_counts() -> None:
    assert counting_card.LIBRARY.exists(), "it is built where there are NVIDIA's headers"
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment = os.environ | counting_card.ENVIRONMENT | paths
    script = Path(__file__).with_name("counting_script.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
