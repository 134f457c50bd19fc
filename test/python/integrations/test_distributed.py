"""Two ranks under torchrun. Starting them is slow, so one launch runs all of ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from integrations import ranks

ROOT = Path(__file__).parents[3]


def torchrun(script, *arguments):
    paths = [str(ROOT / folder) for folder in (".", "test/python", "examples")]
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "--local-addr=127.0.0.1",
            script,
            *arguments,
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    errors = torchrun(ranks.__file__, folder).stderr
    files = [folder / f"{rank}.json" for rank in range(2)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], errors


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_on_two_ranks(name, launched):
    by_rank, errors = launched
    outcomes = [outcomes.get(name, f"did not finish:\n{errors[-3000:]}") for outcomes in by_rank]
    assert outcomes == ["passed"] * 2, "\n".join(outcomes)


def test_expert_parallel_example():
    result = torchrun(ROOT / "examples/expert_parallel.py", "--steps", "50")
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert float(lines[0][-1]) < 0.5 * float(lines[0][1])
    assert ["calls", "in", "the", "runtime", "49"] in lines
