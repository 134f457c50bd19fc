"""Ctrl-C ends a long step between two kernels, and leaves the model usable."""

import os
import signal
import threading
import time

import pytest
import torch
from harness import Lambda, NearTwins, strict, variable, weight

from onnxruntime_training import Trainer

ROWS = 4096


def chain(m, x):
    for _ in range(40):
        x = (x @ m.w).tanh()
    return x


def long_model():
    return Lambda(chain, w=torch.nn.Parameter(weight(512, 512).detach() / 512**0.5))


def seconds_of(step):
    """This thread's CPU time for the step, which load from other processes does not inflate."""
    started = time.thread_time()
    step()
    return time.thread_time() - started


def assert_is_interrupted(step):
    whole = min(seconds_of(step) for _ in range(2))
    timer = threading.Timer(whole / 10, os.kill, (os.getpid(), signal.SIGINT))

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            step()
            timer.join()

    assert seconds_of(interrupted) < whole / 2


@pytest.fixture(autouse=True)
def _default_handler():
    """A process that a shell starts in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_forward_and_backward():
    twins, x = NearTwins(long_model()), variable(ROWS, 512)
    assert_is_interrupted(lambda: twins.ours(x))
    loss = twins.ours(x).sum()
    assert_is_interrupted(lambda: loss.backward(retain_graph=True))
    assert twins.step(variable(2, 512)).report.fallback_calls == 0


def test_trainer_step_changes_nothing(tmp_path):
    x = torch.randn(ROWS, 512)
    strict(long_model()).export(tmp_path / "model.onnx", x)
    trainer = Trainer(tmp_path / "model.onnx", loss="mse")
    batch = dict.fromkeys(trainer.inputs, x.numpy())
    assert_is_interrupted(lambda: trainer.step(batch))
    assert trainer.steps == 2
    trainer.step(batch)
    assert trainer.steps == 3
