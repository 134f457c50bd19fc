"""Trains small copies of other libraries' architectures, over changing shapes, beside eager.

python test/python/zoo/zoo.py [--page docs/models.md] [NAME...]

It fails if any is wrong, crashes or starts slowly, or if too few are one graph.
"""

import argparse
import concurrent.futures
import copy
import dataclasses
import multiprocessing
import random
import re
import resource
import sys
import time
import traceback
import warnings
from pathlib import Path

import from_graph_library
import from_transformers
import from_vision_libraries
import numpy as np
import torch
import transformers
from torch.utils import _pytree as pytree
from zoo_entry import SIZES

from onnxruntime_training import ORTModule, report

FAMILIES = (from_transformers, from_vision_libraries, from_graph_library)
ZOO = {entry.name: entry for family in FAMILIES for entry in family.ARCHITECTURES}
MOST_SECONDS, MOST_BYTES, LEAST_SHARE = 10, 6 << 30, 0.9
# A result may differ by this fraction of its norm, plus a multiple of the change in eager's result
# when the weights are perturbed by one rounding error. Each perturbed copy is a twin.
RELATIVE_ERROR, TIMES_EAGERS_ERROR, MOST_TWINS = 1e-4, 10, 32
_CHANCES = re.compile(r"^p$|drop|jitter|^mask_\w+_prob$")


@dataclasses.dataclass
class Outcome:
    name: str
    fault: str = ""
    seconds: float = 0  # Of its slowest call.
    captures: int = 0
    aten_ops: tuple[str, ...] = ()
    obstacle: str = ""  # Why it is not one graph.


def batches(architecture):
    made = [architecture.batch(rows, length) for rows, length in SIZES]
    return [((), batch) if isinstance(batch, dict) else (batch, {}) for batch in made]


def loss_of(result):
    if isinstance(result, dict) and "loss" in result:
        return result["loss"]
    tensors = [x for x in pytree.tree_leaves(result) if torch.is_tensor(x) and x.requires_grad]
    return sum((x + 0.5).sin().mean() for x in tensors)


def step(model, batch):
    random.seed(0)
    np.random.seed(0)
    model.zero_grad()
    args, kwargs = copy.deepcopy(batch)
    loss = loss_of(model(*args, **kwargs))
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: x.clone() for name, x in model.named_buffers() if "running" in name}
    return {"loss": loss.detach(), **gradients, **buffers}


def train(model, steps, outcome):
    """Trains with the library's default settings, including dropout, and ORTModule's defaults."""
    wrapped = ORTModule(model)
    for batch in steps:
        started = time.perf_counter()
        assert step(wrapped, batch)["loss"].isfinite()
        outcome.seconds = max(outcome.seconds, time.perf_counter() - started)
    counts = report(wrapped)
    outcome.obstacle = "".join(counts.fallback_reasons[:1])


def without_chance(model):
    for module in model.modules():
        for owner in (module, getattr(module, "config", module)):
            for name, value in list(vars(owner).items()):
                if isinstance(value, float) and _CHANCES.search(name):
                    setattr(owner, name, 0.0)
    return model


def nudged(model):
    for parameter in (twin := copy.deepcopy(model)).parameters():
        parameter.data *= 1 + torch.finfo(torch.float32).eps * torch.randn_like(parameter)
    return twin


def assert_near(actual, expected, model, batch):
    """Compares with eager, allowing for how far perturbed twins of the model differ from it.

    A ReLU whose input is within rounding of zero flips in few twins, so many may be needed.
    """
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    assert all(actual[key].layout == truth.layout for key, truth in expected.items())
    errors = {key: (actual[key] - truth).norm() for key, truth in expected.items()}
    for twin in range(MOST_TWINS):
        # Twins that sum in eager's order repeat much of its rounding, so half use other kernels.
        with torch.backends.mkldnn.flags(enabled=twin % 2 == 0):
            other = step(nudged(model), batch)
        for key, truth in expected.items():
            spread = (other[key] - truth).norm()
            if errors.get(key, 0) <= RELATIVE_ERROR * truth.norm() + TIMES_EAGERS_ERROR * spread:
                errors.pop(key, None)
        if not errors:
            return
    shares = {key: float(error / expected[key].norm()) for key, error in errors.items()}
    raise AssertionError(f"off by these shares of their norms: {shares}")


def compare(model, steps, outcome):
    """Every shape is captured here, so none is right only because it ran eagerly."""
    eager = copy.deepcopy(model)
    wrapped = ORTModule(model, fallback="warn" if outcome.obstacle else "error")
    for batch in steps:
        before = copy.deepcopy(eager)
        assert_near(step(wrapped, batch), step(eager, batch), before, batch)
    counts = report(wrapped)
    outcome.captures, outcome.aten_ops = counts.captures, tuple(counts.aten_ops)


def visit(name):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    outcome = Outcome(name)
    try:
        model, steps = ZOO[name].build().train(), batches(ZOO[name])
        train(copy.deepcopy(model), steps, outcome)
        compare(without_chance(model), steps, outcome)
    except Exception:
        outcome.fault = traceback.format_exc(limit=-3)
    if outcome.seconds > MOST_SECONDS:
        outcome.fault += f"a call took {outcome.seconds:.1f} s"
    return outcome


def in_a_new_process(name):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(visit, name).result()
        except concurrent.futures.BrokenExecutor:
            return Outcome(name, "the process crashed")


def row(outcome):
    entry = ZOO[outcome.name]
    calls = ", ".join(f"`{op.split('.')[1]}`" for op in outcome.aten_ops)
    cause = re.sub(r"\(at .*site-packages/(.*):\d+\)", r"(in `\1`)", outcome.obstacle)
    how = f"Not one graph: {cause}" if cause else f"One graph{calls and f', calling {calls}'}"
    cells = [entry.name, entry.library, entry.task, f"{outcome.seconds:.1f}", outcome.captures, how]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ZOO), metavar="NAME")
    parser.add_argument("--page", type=Path, help="replace the rows of the last table in this file")
    arguments = parser.parse_args()
    outcomes = []
    for name in arguments.names:
        outcomes.append(outcome := in_a_new_process(name))
        print(row(outcome), outcome.fault and f"\nFAILED {name}: {outcome.fault}", flush=True)
    whole = sum(not (outcome.obstacle or outcome.fault) for outcome in outcomes)
    print(f"{whole} of {len(outcomes)} are one graph.")
    if any(outcome.fault for outcome in outcomes) or whole < LEAST_SHARE * len(outcomes):
        sys.exit(1)
    if page := arguments.page:
        head, rule, _ = page.read_text().rpartition("---|\n")
        page.write_text(head + rule + "".join(f"{row(outcome)}\n" for outcome in outcomes))


if __name__ == "__main__":
    main()
