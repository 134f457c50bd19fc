"""Programs whose faults would hang or end the process that runs them: processes.py NAME"""

import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from exports import export, mlp
from harness import Twins, around, stateless, strict, variable
from long_runs import Twice

from onnxruntime_training import Trainer


def workers_forked_after_a_step():
    """The workers use the module too, as a data set that computes features does."""
    twins = Twins(mlp(300), atol=1e-4, rtol=1e-4).step(variable(2000, 300))
    pending = twins.ours(variable(2000, 300))
    rows = torch.randn(4, 2000, 300)

    def features(batch):
        return twins.ours(batch[0]).detach()

    loader = torch.utils.data.DataLoader(
        rows, collate_fn=features, num_workers=2, multiprocessing_context="fork"
    )
    for actual, x in zip(loader, rows, strict=True):
        torch.testing.assert_close(actual, twins.eager(x).detach(), atol=1e-4, rtol=1e-4)
        twins.step(x)
    pending.sum().backward()


def trainer_in_a_forked_child():
    trainer = Trainer(export(mlp(300), torch.ones(2, 300), "model.onnx"), loss="mse", threads=2)
    batch = {"x": np.ones((2000, 300), np.float32), "target": np.ones((2000, 3), np.float32)}
    trainer.step(batch)
    expected = trainer.evaluate(batch)[0]
    if not (child := os.fork()):
        os._exit(trainer.step(batch) != pytest.approx(expected, rel=1e-5))
    assert os.waitpid(child, 0)[1] == 0


def exit_with_contexts_alive():
    model = strict(around(Twice.apply))
    pending = [model(variable(3, 4)) for _ in range(3)]
    pending[1].sum().backward(retain_graph=True)
    pending.append(pending)
    sys.kept = model.module.kept = pending


def out_of_memory():
    module = torch.nn.Sequential(stateless(lambda x: (x[:, None] * x).softmax(1)[:, :6]), mlp())
    twins = Twins(module).step(variable(9))
    trainer = Trainer(export(module, torch.ones(9), "model.onnx"), loss="mse")
    small, large = ({"x": np.ones(n), "target": np.ones((n, 3))} for n in (9, 40_000))
    trainer.step(small)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
    weights = trainer.weights()
    for _ in range(3):
        with pytest.raises(MemoryError, match="out of memory") as raised:
            twins.ours(variable(40_000))
        # What Accelerate's and Lightning's batch-size finders look for.
        assert isinstance(raised.value, RuntimeError)
        assert "DefaultCPUAllocator: can't allocate memory" in raised.value.args[0]
        with pytest.raises(MemoryError, match="out of memory"):
            trainer.step(large)
    np.testing.assert_equal(trainer.weights(), weights)
    trainer.step(small)
    assert (trainer.steps, twins.step(variable(50)).report.fallback_calls) == (2, 0)


PROGRAMS = {
    f.__name__: f
    for f in (
        workers_forked_after_a_step,
        trainer_in_a_forked_child,
        exit_with_contexts_alive,
        out_of_memory,
    )
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]]()
