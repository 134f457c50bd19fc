"""One script, run on onnxruntime-training 1.19.2 and on this package, on each other's files."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from bench_steps import Encoder
from exports import ROOT, cnn, export, mlp, ortt, stock
from torch import nn

from onnxruntime_training import api

PYTHON = ROOT / ".upstream/bin/python"
SCRIPT = Path(__file__).with_name("script.py")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 5, batch_first=True), nn.Linear(11, 3)

    def forward(self, x):
        return self.head(torch.cat([self.lstm(x)[0][:, -1], x[:, 0]], 1))


def real(*shape):
    return lambda: torch.randn(10, 4, *shape)


def classes(count):
    return lambda: torch.randint(count, (10, 4))


def shares():
    return torch.rand(10, 4, 3)


CASES = {
    "cnn": (cnn, real(3, 8, 8), classes(3), "CrossEntropyLoss", "AdamW"),
    "transformer": (
        lambda: Encoder(20, 16, 2, 2),
        lambda: torch.randint(20, (10, 4, 7)),
        classes(10),
        "CrossEntropyLoss",
        "AdamW",
    ),
    "lstm": (Recurrent, real(5, 6), classes(3), "CrossEntropyLoss", "SGD"),
    "mse": (mlp, real(6), shares, "MSELoss", "SGD"),
    "l1": (mlp, real(6), shares, "L1Loss", "AdamW"),
    "bce": (mlp, real(6), shares, "BCEWithLogitsLoss", "AdamW"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Runs every job, starting upstream's Python interpreter only once for each round."""
    root = tmp_path_factory.mktemp("on_device")

    def jobs(make):
        listed = [job for name, case in CASES.items() for job in make(root / name, *case[3:])]
        return [list(map(str, job)) for job in listed]

    def upstream(make):
        (root / "jobs.json").write_text(json.dumps(jobs(make)))
        command = [PYTHON, SCRIPT, "onnxruntime.training", root / "jobs.json"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=root)
        assert done.returncode == 0, done.stderr[-3000:]

    def ours(make):
        runpy.run_path(SCRIPT)["run"]("onnxruntime_training", jobs(make))

    def generate(f, artifacts, *kinds):
        return "generate", f / "model.onnx", f / artifacts, *kinds

    def train(f, artifacts, result, checkpoint=None):
        return (
            "train",
            f / artifacts,
            f / (checkpoint or f"{artifacts}/checkpoint"),
            f / "data.npz",
            f / result,
        )

    torch.manual_seed(0)
    for name, (module, inputs, targets, *_) in CASES.items():
        (root / name).mkdir()
        np.savez(root / name / "data.npz", x=(x := inputs()), target=targets())
        export(module(), x[0], root / name / "model.onnx", training=True, opset=16)
    upstream(
        lambda f, *kinds: [
            generate(f, "theirs", *kinds),
            train(f, "theirs", "expected"),
            train(f, "theirs", "expected_resumed", "expected.ckpt"),
        ]
    )
    ours(
        lambda f, *kinds: [
            generate(f, "ours", *kinds),
            train(f, "theirs", "on_their_files"),
            train(f, "ours", "on_our_files"),
            train(f, "ours", "we_resume_theirs", "expected.ckpt"),
        ]
    )
    upstream(lambda f, *_: [train(f, "theirs", "they_resume_ours", "on_our_files.ckpt")])
    return root


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("run", "reference"),
    [
        ("on_their_files", "expected"),
        ("on_our_files", "expected"),
        ("we_resume_theirs", "expected_resumed"),
        ("they_resume_ours", "expected_resumed"),
    ],
)
def test_script_sees_the_same(root, case, run, reference):
    actual, expected = (np.load(root / case / f"{name}.npz") for name in (run, reference))
    assert sorted(actual) == sorted(expected)
    np.testing.assert_allclose(actual["losses"], expected["losses"], rtol=1e-5)
    for key, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, 1e-3, 1e-4, err_msg=key, strict=True)
        else:
            np.testing.assert_array_equal(actual[key], value, key)


@pytest.mark.parametrize("case", CASES)
def test_exported_model_runs_in_stock_onnxruntime(root, case):
    x = np.load(root / case / "data.npz")["x"][0]
    expected = np.load(root / case / "expected.npz")["eval y"]
    np.testing.assert_allclose(
        *stock(root / case / "on_their_files.onnx", x=x), expected, 1e-3, 1e-4
    )


def test_inspect_reads_a_training_model(root):
    report = json.loads(ortt("inspect", root / "cnn/theirs/training_model.onnx", "--json"))
    assert report["unsupported"] == []
    assert [value["name"] for value in report["inputs"]] == ["x", "labels"]


@pytest.mark.parametrize("name", CASES)
def test_upstreams_nominal_checkpoint_takes_its_parameters_from_a_buffer(root, name):
    folder, data = root / name / "theirs", np.load(root / name / "data.npz")
    whole, nominal = (
        api.Module(
            folder / "training_model.onnx", api.CheckpointState.load_checkpoint(folder / file)
        )
        for file in ("checkpoint", "nominal_checkpoint")
    )
    nominal.copy_buffer_to_parameters(whole.get_contiguous_parameters(), False)
    loss, _ = nominal(data["x"][0], data["target"][0])
    assert loss == pytest.approx(np.load(root / name / "expected.npz")["losses"][0], rel=1e-5)
