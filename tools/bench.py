"""Times forward plus backward in eager PyTorch, torch.compile and ORTModule.

Each runs in a process of its own, so that its memory and its first call are its own. They take
turns, so that a change in the machine's speed falls on all three alike.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agreement
import torch
import workloads

from onnxruntime_training import _C, ORTModule
from onnxruntime_training.ortmodule._module import runner_of

WRAPPERS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "ortt": lambda model: ORTModule(model, fallback="error"),
}
WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.2
# Idle OpenMP threads spin for a while, and must not slow the next process's turn.
PAUSE_SECONDS = 0.05


class Subject:
    """One workload under one wrapper. There is one in each worker process."""

    current: "Subject"

    def __init__(self, name: str, wrapper: str) -> None:
        self.workload = workloads.load(name)
        self.model = WRAPPERS[wrapper](self.workload.model)
        self.resident_before = _status_bytes("VmRSS")

    def step(self) -> float:
        self.workload.model.zero_grad()
        started = time.perf_counter()
        self.workload.loss(self.model(**self.workload.inputs)).backward()
        return time.perf_counter() - started


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _start(name: str, wrapper: str, cache: str) -> float:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    Subject.current = subject = Subject(name, wrapper)
    first = subject.step()
    for _ in range(WARM_UP_STEPS):
        subject.step()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the count of peak resident memory.
    return first


def _take_turn() -> list[float]:
    times = [Subject.current.step()]
    while sum(times) < SECONDS_PER_TURN:
        times.append(Subject.current.step())
    return times


def _peak_bytes() -> int:
    return _status_bytes("VmHWM") - Subject.current.resident_before


@dataclasses.dataclass
class Measurement:
    first_call: float
    steps: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.steps)


def _process() -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(name: str, wrappers: list[str], rounds: int) -> dict[str, Measurement]:
    with _process() as checker:
        checker.submit(agreement.check, name).result()
    processes = {wrapper: _process() for wrapper in wrappers}
    with tempfile.TemporaryDirectory() as cache:
        results = {
            w: Measurement(p.submit(_start, name, w, cache).result()) for w, p in processes.items()
        }
        for _ in range(rounds):
            for wrapper, process in processes.items():
                time.sleep(PAUSE_SECONDS)
                results[wrapper].steps += process.submit(_take_turn).result()
        for wrapper, process in processes.items():
            results[wrapper].peak_bytes = process.submit(_peak_bytes).result()
            process.shutdown()
    return results


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare(names: list[str], wrappers: list[str], rounds: int) -> None:
    rivals = wrappers[:-1]
    every = " / ".join(wrappers)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    headings = ["workload", *(f"{w} ms" for w in wrappers), *(f"{w} ÷ ortt" for w in rivals)]
    headings += [f"first call s: {every}", f"peak MB: {every}"]
    _row(*headings)
    _row("---", *["--:"] * (len(headings) - 1))
    ratios = []
    for name in names:
        results = measure(name, wrappers, rounds)
        ratios.append([results[rival].median / results["ortt"].median for rival in rivals])
        _row(
            name,
            *(
                f"{m.median * 1e3:.{2 if m.median < 0.01 else 1 if m.median < 0.1 else 0}f}"
                for m in results.values()
            ),
            *(f"{ratio:.2f}" for ratio in ratios[-1]),
            " / ".join(f"{m.first_call:.1f}" for m in results.values()),
            " / ".join(f"{m.peak_bytes / 1e6:.0f}" for m in results.values()),
        )
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    _row("geometric mean", *[""] * len(wrappers), *means, "", "")


def profile(name: str, steps: int, top: int) -> None:
    """Prints where a step's time goes, by operator and by node."""
    subject = Subject(name, "ortt")
    for _ in range(WARM_UP_STEPS):
        subject.step()
    runner_of(subject.model).profile = recorded = _C.Profile()
    total = sum(subject.step() for _ in range(steps))
    by_op: dict[str, float] = collections.defaultdict(float)
    by_node: dict[str, float] = collections.defaultdict(float)
    for op, description, seconds, _ in recorded.events():
        by_op[op] += seconds
        by_node[description] += seconds
    by_op["outside kernels"] = total - sum(by_op.values())
    print(f"\n{name}: {total / steps * 1e3:.2f} ms a step")
    for table in (by_op, by_node):
        print()
        for label, seconds in sorted(table.items(), key=lambda item: -item[1])[:top]:
            print(f"{seconds / steps * 1e3:9.3f} ms {seconds / total:6.1%}  {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(workloads.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--profile", action="store_true", help="show ORTModule's time by node")
    parser.add_argument("--top", type=int, default=15, help="rows in each table of a profile")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(workloads.WORKLOADS):
        parser.error(f"there is no workload named {', '.join(sorted(unknown))}")
    names = arguments.names or list(workloads.WORKLOADS)
    if arguments.profile:
        for name in names:
            profile(name, arguments.rounds, arguments.top)
    else:
        skipped = {"compile"} if arguments.no_compile else set()
        compare(names, [w for w in WRAPPERS if w not in skipped], arguments.rounds)


if __name__ == "__main__":
    main()
