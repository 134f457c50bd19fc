"""Exports a torch module, trains it in a C++ program that has no Python, and loads the result.

python examples/torch_to_cpp.py

The program is the `ortt` command. digits_cpp shows how to write one of your own.
"""

import argparse
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from onnxruntime_training import ORTModule

ORTT = Path(sysconfig.get_path("scripts"), "ortt")


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three interleaved arms, and the arm of each."""
    arm, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 2 * torch.pi * arm / 3 + 5 * radius + 0.2 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def accuracy(model: nn.Module, points: torch.Tensor, arms: torch.Tensor) -> float:
    return float((model(points).argmax(1) == arms).float().mean())


def main(argv: list[str] | None = None) -> float:
    """Returns the trained module's accuracy on new points."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", default="10")
    epochs = parser.parse_args(argv).epochs
    torch.manual_seed(0)
    (points, arms), held_out = spirals(2048), spirals(512)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    )
    print(f"accuracy in torch, before: {accuracy(model, *held_out):.1%}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ORTModule(model).export(folder / "model.onnx", points[:32])
        np.savez(folder / "data.npz", input=points.numpy(), labels=arms.numpy())
        options = ["--loss", "cross-entropy", "--lr", "0.01", "--epochs", epochs]
        files = ["model.onnx", "data.npz", "-o", "weights.safetensors"]
        subprocess.run([ORTT, "train", *files, *options], cwd=folder, check=True)
        model.load_state_dict(load_file(folder / "weights.safetensors"))

    result = accuracy(model, *held_out)
    print(f"accuracy in torch, after: {result:.1%}")
    return result


if __name__ == "__main__":
    main()
