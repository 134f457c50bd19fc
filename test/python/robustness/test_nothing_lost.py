"""`ortt train` when it is killed, when the disk fills, and when its numbers go bad."""

import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from exports import ORTT, export, mlp, ortt

CHECKPOINT = Path("out.checkpoint.safetensors")
TRAIN = ["train", "model.onnx", "data.npz", "-q", "--threads", "1", "-o"]
RECIPE = ["--loss", "cross-entropy", "--batch-size", "8", "--accumulate", "2", "--decay", "cosine"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(mlp(200, dropout=0.2), torch.ones(2, 200), "model.onnx", training=True)
    x = torch.randn(400, 200).numpy()
    np.savez("data.npz", x=x, y=x[:, :3].argmax(1))
    return tmp_path


def updates_saved():
    """The checkpoint's step count. Running with its weights makes the command verify it first."""
    ortt("run", "model.onnx", "data.npz", "--weights", CHECKPOINT, "-o", "y.npy")
    return int(re.search(rb'"step":"(\d+)"', CHECKPOINT.read_bytes())[1])


def test_fifty_kills_change_nothing():
    recipe = [*RECIPE, "--epochs", "2000"]
    ortt(*TRAIN, "out.onnx", *recipe, "--stop-after", 1)
    moments, saved = random.Random(0), [1]
    for _ in range(50):
        # With a checkpoint after each update, most moments fall inside a save.
        command = [ORTT, *TRAIN, "out.onnx", "--resume", "--checkpoint-every", "1"]
        before = CHECKPOINT.stat().st_mtime_ns
        with subprocess.Popen(command) as process:
            while CHECKPOINT.stat().st_mtime_ns == before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        saved.append(updates_saved())
    assert saved == sorted(set(saved))
    ortt(*TRAIN, "out.onnx", "--resume", "--stop-after", saved[-1] + 5)
    ortt(*TRAIN, "whole.onnx", *recipe, "--stop-after", saved[-1] + 5)
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_full_disk_keeps_the_last_checkpoint(folder):
    ortt(*TRAIN, "whole.onnx", *RECIPE, "--epochs", 3)
    ortt(*TRAIN, "out.onnx", *RECIPE, "--epochs", 3, "--stop-after", 30)
    good = CHECKPOINT.read_bytes()
    (folder / "disk").mkdir()
    # A file system of this process's own, with room for one checkpoint and a half.
    script = f"""
        mount -t tmpfs -o size={len(good) * 3 // 2} none disk || exit 77
        cp {CHECKPOINT} disk/state && "$@" --checkpoint disk/state
        cp disk/state {CHECKPOINT} && ls disk"""
    alone = ["unshare", "--map-root-user", "--mount"]
    # CI must have the privilege. Many a developer's machine does not give it.
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if subprocess.run([*alone, "true"]).returncode:
        give_up("this machine allows no private mounts")
    command = [*alone, "sh", "-c", script, "sh", ORTT, *TRAIN, "out.onnx", "--resume"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        give_up("this machine allows no private mounts")
    assert re.fullmatch("ortt: .*state: cannot be written: No space left on device\n", done.stderr)
    assert (done.stdout, CHECKPOINT.read_bytes()) == ("state\n", good)
    ortt(*TRAIN, "out.onnx", "--resume")
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_changed_bit_is_detected_anywhere_in_a_checkpoint():
    ortt(*TRAIN, "out.onnx", *RECIPE)
    good = CHECKPOINT.read_bytes()
    header = 8 + int.from_bytes(good[:8], "little")
    choices = random.Random(0)
    for place in [*choices.sample(range(header), 40), *choices.sample(range(len(good)), 10)]:
        damaged = bytearray(good)
        damaged[place] ^= 1 << choices.randrange(8)
        CHECKPOINT.write_bytes(damaged)
        assert str(CHECKPOINT) in ortt(*TRAIN, "out.onnx", "--resume", status=1)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            "[root] y = Sqrt(h)",
            r"the loss is not finite. The first NaN comes from node 'root' \(Sqrt",
        ),
        (
            "z = Sub(h, h) [log] l = Log(z) [both] y = Mul(l, z)",
            "first NaN comes from node 'both' .* first infinity comes from node 'log'",
        ),
        (  # Where discards the NaNs in forward, but backward multiplies by them.
            "[root] r = Sqrt(h) z = Sub(h, h) c = Greater(h, z) y = Where(c, r, h)",
            "'w_grad' is not finite. The first NaN comes from node 'root' ",
        ),
        (
            "z = Sub(h, h) [root] r = Sqrt(z) y = Mul(r, z)",
            "'w_grad' is not finite. The first NaN comes from node 'root_grad'",
        ),
        (
            "[idle] r = Log(x) c = IsNaN(r) k = Where(c, h, r) [real] y = Acosh(k)",
            "first NaN comes from node 'real'",
        ),
    ],
)
def test_find_nan_names_the_node_and_keeps_the_checkpoint(nodes, message):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {{2, 3}}> {{ h = Mul(x, w) {nodes} }}"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    np.savez("data.npz", x=[[1.0, -1.0]] * 4, y=np.ones((4, 2)))
    CHECKPOINT.write_text("an earlier run's")
    arguments = [*TRAIN, "out.onnx", "--loss", "mse", "--overwrite"]
    assert re.search("the loss is|not finite", ortt(*arguments, status=1))
    assert re.search(f"after 0 updates, .*{message}", ortt(*arguments, "--find-nan", status=1))
    assert CHECKPOINT.read_text() == "an earlier run's"


def test_find_nan_leaves_a_healthy_run_as_it_is():
    ortt(*TRAIN, "out.onnx", *RECIPE, "--find-nan")
    ortt(*TRAIN, "whole.onnx", *RECIPE)
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()
