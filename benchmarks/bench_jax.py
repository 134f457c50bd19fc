"""Times forward plus backward in eager PyTorch, in JAX as one compiled function, and in ORTModule.

JAX is no dependency of the project. Install it in a folder of its own:

    .venv/bin/uv pip install --python .venv/bin/python --target build/jax jax
    PYTHONPATH=build/jax .venv/bin/python benchmarks/bench_jax.py
"""

import argparse
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax_models
import numpy as np
import torch
import workloads
from tables import head, row
from turns import PAUSE_SECONDS, medians

from onnxruntime_training import ORTModule

SECONDS_PER_TURN = 0.2
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4

Step = Callable[[], object]


def _arrays(tensors: Iterable[tuple[str, torch.Tensor]]) -> jax_models.Arrays:
    return {name: jax.numpy.array(tensor.detach().numpy()) for name, tensor in tensors}


def check(name: str, scale: float) -> None:
    """Raises unless JAX gives the torch model's loss and gradients, with dropout off."""
    model, inputs, loss_of = workloads.load(name, scale=scale)
    expected = loss_of(model.eval()(**inputs))
    torch.autograd.backward(expected)
    step = jax.jit(jax.value_and_grad(jax_models.MODELS[name](model)))
    loss, gradients = step(_arrays(model.named_parameters()), _arrays(inputs.items()), None)
    if not math.isclose(loss, expected.item(), rel_tol=LOSS_TOLERANCE):
        raise AssertionError(f"{name}: JAX's loss is {loss}, and eager's is {expected.item()}")
    for key, parameter in model.named_parameters():
        assert parameter.grad is not None
        error = (torch.tensor(np.array(gradients[key])) - parameter.grad).norm()
        if not error <= GRADIENT_TOLERANCE * parameter.grad.norm():
            raise AssertionError(f"{name}: JAX's gradient of {key} is off by {error:.3g}")


def torch_step(workload: workloads.Workload, wrap: Callable[[torch.nn.Module], Any]) -> Step:
    model = wrap(workload.model)

    def step() -> None:
        workload.model.zero_grad()
        torch.autograd.backward(workload.loss(model(**workload.inputs)))

    return step


def jax_step(name: str, workload: workloads.Workload, generator: str) -> Step:
    loss = jax_models.MODELS[name](workload.model)
    weights, inputs = _arrays(workload.model.named_parameters()), _arrays(workload.inputs.items())
    seeds = iter(range(2**31))

    def seeded(weights: jax_models.Arrays, inputs: jax_models.Arrays, seed: Any) -> Any:
        return loss(weights, inputs, jax.random.key(seed, impl=generator))

    compiled = jax.jit(jax.value_and_grad(seeded))
    return lambda: jax.block_until_ready(compiled(weights, inputs, next(seeds)))


def compare(name: str, scale: float, rounds: int, generator: str) -> None:
    check(name, scale)
    steps = [
        torch_step(workloads.load(name, scale=scale), lambda model: model),
        jax_step(name, workloads.load(name, scale=scale), generator),
        torch_step(workloads.load(name, scale=scale), lambda m: ORTModule(m, fallback="error")),
    ]
    for step in steps:  # The first call compiles.
        step()
    started, repeats = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS_PER_TURN:
        steps[0]()
        repeats += 1
    eager, theirs, ours = medians(steps, rounds, repeats=repeats, pause=PAUSE_SECONDS)
    row(name, *(f"{figure:.2f}" for figure in (eager, theirs, ours, eager / ours, theirs / ours)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(jax_models.MODELS))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    parser.add_argument("--scale", type=float, default=1, help="multiply width and batch by this")
    parser.add_argument(
        "--generator",
        choices=("threefry2x32", "rbg"),
        default="threefry2x32",
        help="JAX's random generator for dropout",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(jax_models.MODELS):
        parser.error(f"there is no JAX model named {', '.join(sorted(unknown))}")
    # JAX has no setting for its threads, and starts one for each core that the process may use.
    cores = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    jax.config.update("jax_platforms", "cpu")
    print(f"torch {torch.__version__}, JAX {jax.__version__}, {len(cores)} threads\n")
    head("workload", "eager ms", "JAX ms", "ortt ms", "eager ÷ ortt", "JAX ÷ ortt")
    for name in arguments.names or jax_models.MODELS:
        compare(name, arguments.scale, arguments.rounds, arguments.generator)


if __name__ == "__main__":
    main()
