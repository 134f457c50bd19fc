"""Memory over long runs; forks, exits and a shortage of memory."""

import os
import subprocess
import sys
from pathlib import Path

import long_runs
import processes
import pytest

HERE = Path(__file__).parent


def run(script, name, folder):
    done = subprocess.run(
        [sys.executable, script.__file__, name],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(HERE.parent)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("name", long_runs.SCENARIOS)
def test_memory_levels_off(name, tmp_path):
    growth = int(run(long_runs, name, tmp_path))
    print(f"{name}: {growth / 1e6:.2f} MB")
    assert growth < 4e6


@pytest.mark.parametrize("name", processes.PROGRAMS)
def test_ends_cleanly(name, tmp_path):
    assert run(processes, name, tmp_path) == ""
