"""Times forward plus backward in eager PyTorch, torch.compile and ORTModule.

Each runs in its own process, so that its memory and its first call are measured separately. They
take turns, so that a change in the machine's speed affects all three alike. Whole fine-tuning jobs
are timed afterwards. With --count nothing is timed, and no GPU is needed: bench_counts.py counts
what a step asks of one.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bench_jobs
import memory
import torch
import workloads
from tables import head, row
from turns import PAUSE_SECONDS, new_process


def _in_runtime(model: torch.nn.Module) -> Any:
    # Every worker imports this file again. So our package, and the files that need it, are
    # imported only where they are used, or they would add to the peak memory of an eager job.
    from onnxruntime_training import ORTModule

    return ORTModule(model, fallback="error")


WRAPPERS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "tuned": lambda model: model,
    "ortt": _in_runtime,
}
WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.2
LARGE_CHECK_SCALE = 1 / 8
WITH_TOKENS = {"bert", "gpt2", "gpt2_124m", "llama_lora"}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


@dataclasses.dataclass(frozen=True)
class Setting:
    rounds: int
    device: str
    varies_length: bool
    scale: float
    is_quick: bool
    autocasts: bool


class Subject:
    """One workload under one wrapper. There is one in each worker process."""

    current: "Subject"

    def __init__(self, name: str, wrapper: str, setting: Setting) -> None:
        if wrapper == "tuned":  # Eager, with a malloc that keeps its pages.
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        self.workload = workloads.load(name, setting.device, setting.scale)
        inputs = self.workload.inputs
        self.batches = (_shorter_each_time if setting.varies_length else itertools.repeat)(inputs)
        self.model = WRAPPERS[wrapper](self.workload.model)
        self._is_cuda = setting.device == "cuda"
        autocast = torch.autocast(setting.device, torch.bfloat16)
        self._precision = autocast if setting.autocasts else contextlib.nullcontext()
        self._held_before = (
            torch.cuda.memory_allocated() if self._is_cuda else memory.resident_bytes()
        )

    def restart_peak(self) -> None:
        if self._is_cuda:
            return torch.cuda.reset_peak_memory_stats()
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # Some sandboxes keep no peak.
            self._held_before = math.nan

    def peak_bytes(self) -> float:
        peak = torch.cuda.max_memory_allocated() if self._is_cuda else memory.peak_bytes()
        return peak - self._held_before

    def step(self) -> float:
        self.workload.model.zero_grad()
        inputs = next(self.batches)
        started = time.perf_counter()
        with self._precision:
            loss = self.workload.loss(self.model(**inputs))
        loss.backward()
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - started


def _shorter_each_time(inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for length in itertools.cycle(range(inputs["input_ids"].shape[1], 1, -1)):
        yield {k: t[:, :length].contiguous() if t.dim() == 2 else t for k, t in inputs.items()}


def _start(name: str, wrapper: str, cache: str, setting: Setting) -> float:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    Subject.current = subject = Subject(name, wrapper, setting)
    first = subject.step()
    for _ in range(0 if setting.is_quick else WARM_UP_STEPS):
        subject.step()
    subject.restart_peak()
    return first


def _take_turn() -> list[float]:
    times = [Subject.current.step()]
    while sum(times) < SECONDS_PER_TURN:
        times.append(Subject.current.step())
    return times


def _peak_bytes() -> float:
    return Subject.current.peak_bytes()


@dataclasses.dataclass
class Measurement:
    first_call: float
    steps: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.steps)


def measure(name: str, wrappers: list[str], setting: Setting) -> dict[str, Measurement]:
    processes = {wrapper: new_process() for wrapper in wrappers}
    with tempfile.TemporaryDirectory() as cache:
        results = {
            w: Measurement(p.submit(_start, name, w, cache, setting).result())
            for w, p in processes.items()
        }
        for _ in range(setting.rounds):
            for wrapper, process in processes.items():
                time.sleep(PAUSE_SECONDS)
                results[wrapper].steps += process.submit(_take_turn).result()
        for wrapper, process in processes.items():
            results[wrapper].peak_bytes = process.submit(_peak_bytes).result()
            process.shutdown()
    return results


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def _ratios(results: dict[str, Measurement]) -> dict[str, float]:
    ours = results["ortt"]
    ratios = {w: m.median / ours.median for w, m in results.items() if m is not ours}
    if "compile" in ratios:
        ratios["best"] = min(ratios["eager"], ratios["compile"])
    return {f"{rival} ÷ ortt": ratio for rival, ratio in ratios.items()}


def compare(names: list[str], wrappers: list[str], setting: Setting) -> None:
    import agreement
    import floors

    is_cuda = setting.device == "cuda"
    hardware = torch.cuda.get_device_name() if is_cuda else f"{torch.get_num_threads()} threads"
    with new_process() as process:
        peak = process.submit(floors.peak_rate, setting.device).result()
    print(f"torch {torch.__version__}, {hardware}")
    if setting.scale != 1:
        print(f"Widths and batches are scaled by {setting.scale:g}.")
    if setting.autocasts:
        print("Steps run under autocast, in bfloat16.")
    print(f"The fastest product runs at {peak / 1e9:.0f} GFLOP/s.\n")
    measured: dict[str, dict[str, Measurement]] = {}
    for name in names:
        floor = None
        if not setting.is_quick:
            # The check and the floor each take a step on the CPU, and both are for float32.
            is_large = name in workloads.LARGE
            checked_scale = min(setting.scale, LARGE_CHECK_SCALE) if is_large else setting.scale
            with new_process() as checker:
                checker.submit(agreement.check, name, setting.device, checked_scale).result()
                if not (is_large or setting.autocasts):
                    floor = checker.submit(floors.operations, name, setting.scale).result() / peak
        results = measured[name] = measure(name, wrappers, setting)
        if len(measured) == 1:
            head(
                "workload",
                "floor ms",
                *(f"{wrapper} ms" for wrapper in wrappers),
                *_ratios(results),
            )
        row(
            name,
            "" if floor is None or setting.varies_length else _milliseconds(floor),
            *(_milliseconds(m.median) for m in results.values()),
            *(f"{ratio:.2f}" for ratio in _ratios(results).values()),
        )
    columns = zip(*(_ratios(results).values() for results in measured.values()), strict=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in columns)
    row("geometric mean", "", *[""] * len(wrappers), *means)

    print()
    head("workload", *(f"{w} {unit}" for unit in ("first call s", "peak MB") for w in wrappers))
    for name, results in measured.items():
        row(
            name,
            *(f"{m.first_call:.1f}" for m in results.values()),
            *(f"{m.peak_bytes / 1e6:.0f}" for m in results.values()),
        )


def show_profile(name: str, setting: Setting, top: int, traces: Path | None) -> None:
    from onnxruntime_training import profile

    subject = Subject(name, "ortt", setting)
    for _ in range(WARM_UP_STEPS):
        subject.step()
    with profile(subject.model) as recorded:
        total = sum(subject.step() for _ in range(setting.rounds))
    if traces:
        traces.mkdir(parents=True, exist_ok=True)
        recorded.export_chrome_trace(traces / f"{name}.json")
    outside = 1 - sum(recorded.by_operator().values()) / total
    print(f"\n{name}: {total / setting.rounds * 1e3:.2f} ms a step, {outside:.1%} outside kernels")
    for totals in (recorded.by_operator(), recorded.by_layer()):
        print()
        for label, seconds in list(totals.items())[:top]:
            print(f"{seconds / setting.rounds * 1e3:9.3f} ms {seconds / total:6.1%}  {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = [*workloads.WORKLOADS, *workloads.LARGE]
    known = [*steps, *bench_jobs.NAMES, *bench_jobs.SHORT_NAMES]
    parser.add_argument("names", nargs="*", metavar="workload or job", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--count", action="store_true", help="count a GPU's launches, waits and memory, without one"
    )
    parser.add_argument(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        help="run steps in bfloat16, which is the default only with --count",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--quick", action="store_true", help="one warm-up step, no check or floor")
    parser.add_argument("--tuned", action="store_true", help="add eager with a tuned malloc")
    parser.add_argument("--vary-length", action="store_true", help="drop a token on each step")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiply each workload's width and batch by this"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FOLDER", help="save profiles as Chrome traces"
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="show ORTModule's time by layer, or launches by kernel",
    )
    parser.add_argument("--top", type=int, default=15, help="rows in each table of a profile")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no workload named {', '.join(sorted(unknown))}")
    if not 0 < arguments.scale < math.inf:
        parser.error("the scale must be a positive number")
    autocasts = arguments.count if arguments.autocast is None else arguments.autocast
    if autocasts and "moe" in arguments.names:
        parser.error("moe passes its tokens through NumPy, which has no bfloat16")
    if arguments.count:
        import bench_counts

        if set(arguments.names) - set(steps) or arguments.vary_length or arguments.trace:
            parser.error("only workloads are counted, at one length and without a trace")
        top = arguments.top if arguments.profile else 0
        bench_counts.compare(arguments.names or bench_counts.NAMES, arguments.scale, autocasts, top)
        return
    is_profiled = arguments.profile or arguments.trace
    is_plain = arguments.device == "cpu" and arguments.scale == 1 and not (is_profiled or autocasts)
    usual = [name for name in workloads.WORKLOADS if not (autocasts and name == "moe")]
    chosen = arguments.names or [*usual, *(bench_jobs.NAMES if is_plain else [])]
    names = [name for name in chosen if name in steps]
    jobs = [name for name in chosen if name not in names]
    if jobs and not is_plain:
        parser.error("the jobs run on the CPU, in float32 at their own size, with no profile")
    if arguments.vary_length and (others := set(names) - WITH_TOKENS):
        parser.error(f"there are no tokens in {', '.join(sorted(others))}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    setting = Setting(
        arguments.rounds,
        arguments.device,
        arguments.vary_length,
        arguments.scale,
        arguments.quick,
        autocasts,
    )
    if is_profiled:
        for name in names:
            show_profile(name, setting, arguments.top, arguments.trace)
    elif names:
        is_wanted = {"compile": not arguments.no_compile, "tuned": arguments.tuned}
        wrappers = [wrapper for wrapper in WRAPPERS if is_wanted.get(wrapper, True)]
        compare(names, wrappers, setting)
    bench_jobs.compare(jobs)


if __name__ == "__main__":
    main()
