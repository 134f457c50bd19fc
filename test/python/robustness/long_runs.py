"""Repeats one scenario, and prints how much the process grew in the second half: long_runs.py NAME

Each needs a process of its own, where no earlier work has left free memory to hide a leak in.
"""

import contextlib
import ctypes
import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch
from exports import export, mlp
from harness import around, strict

from onnxruntime_training import Trainer, report


class Twice(torch.autograd.Function):
    fails_in = None

    @staticmethod
    def forward(ctx, x):
        if Twice.fails_in == "forward":
            raise KeyError("forward")
        ctx.ballast = torch.ones(20_000)
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        if Twice.fails_in == "backward":
            raise KeyError("backward")
        return 2 * gradient


def steps():
    model, x = strict(mlp(dropout=0.1)), torch.randn(32, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(_):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return 10_000, step


def trainer_steps():
    path = export(mlp(dropout=0.1), torch.ones(2, 6), "model.onnx", training=True)
    trainer = Trainer(path, loss="mse", max_gradient_norm=1)
    return 10_000, lambda _: trainer.step({"x": np.ones((32, 6)), "target": np.ones((32, 3))})


def image_sizes():
    model = strict(torch.nn.Conv2d(8, 8, 7, groups=8))
    # Each height gets its own plans. The tallest comes first, so that tensors need no more room.
    return 40, lambda index: model(torch.ones(1, 8, 224 - index, 224)).sum().backward()


def shapes():
    model = strict(torch.nn.Sequential(torch.nn.Conv1d(4, 8, 3), torch.nn.GELU()))
    # oneDNN's cache is full after 600 shapes.
    lengths = np.random.default_rng(0).permutation(1500) + 8

    def step(index):
        model(torch.randn(3, 4, lengths[index])).sum().backward()
        assert report(model).captures == 1

    return len(lengths), step


def forwards_alone():
    model, x = strict(around(Twice.apply)), torch.randn(5000, 4)
    return 1000, lambda _: model(x)


def exceptions():
    model, x = strict(around(Twice.apply)), torch.randn(5000, 4)
    model(x)

    def step(index):
        Twice.fails_in = ("forward", "backward")[index % 2]
        with contextlib.suppress(KeyError):
            model(x).sum().backward()
            raise AssertionError("nothing was raised")
        assert report(model).captures == 1

    return 1000, step


def modules():
    return 200, lambda _: strict(torch.nn.Linear(300, 300))(torch.ones(2, 300)).sum().backward()


SCENARIOS = {
    f.__name__: f
    for f in (steps, trainer_steps, image_sizes, shapes, forwards_alone, exceptions, modules)
}


def resident_bytes():
    """The resident size after collecting garbage and releasing malloc's free pages."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


if __name__ == "__main__":
    count, step = SCENARIOS[sys.argv[1]]()
    sizes = []
    for quarter in np.split(np.arange(count), 4):
        for index in quarter.tolist():
            step(index)
        sizes.append(resident_bytes())
    print(sizes[3] - sizes[1])
