"""Times whole jobs from a cold start, with capture, changing shapes and the optimizer included.

Each job runs in three new processes: in eager, in ORTModule, and in ORTModule with
`training_outputs=["loss"]`. They take each step in turn, so that a change in the machine's speed
affects all three alike. A process's peak memory includes its libraries and its model.
"""

import contextlib
import dataclasses
import enum
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jobs
import memory
import torch
from tables import head, row
from turns import PAUSE_SECONDS, new_process

_Summary = Callable[[Sequence[float]], float]

TRAINER = "smollm2_trainer"
NAMES = [*jobs.JOBS, TRAINER]
SHORT_NAMES = list(jobs.SHORT_JOBS)
_SETTLING_STEPS = 2
_TRAINER_STEPS, _TRAINER_ROWS = 30, 4
# How far the last loss may be from eager's, as a share of it, after rounding has moved each update.
_LOSS_TOLERANCES = {torch.float32: 5e-3, torch.bfloat16: 3e-2}
_SPEED_UPS = ("eager ÷ ortt", "eager ÷ loss only")
_SHARES = ("memory: ortt ÷ eager", "loss only ÷ eager")


class _Side(enum.Enum):
    EAGER = "eager"
    OURS = "ortt"
    LOSS_ONLY = "loss only"


@dataclasses.dataclass
class _Run:
    seconds: list[float]  # Of each step.
    capture_seconds: float
    peak_bytes: float
    loss: float
    loss_tolerance: float | None  # None if the job is random, as with dropout.

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds[_SETTLING_STEPS:])


def _prepare() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)


def _wrapped(model: torch.nn.Module, side: _Side) -> Any:
    if side is _Side.EAGER:
        return model
    from onnxruntime_training import ORTModule

    return ORTModule(model, training_outputs=["loss"] if side is _Side.LOSS_ONLY else None)


def _capture_seconds(module: Any) -> float:
    from onnxruntime_training import report

    counts = report(module)
    if counts.fallback_reasons or not counts.runtime_calls:
        raise AssertionError(f"the job did not run as one graph:\n{counts}")
    return float(counts.capture_seconds)


class _Loop:
    """One job on one side. There is one in each worker process."""

    current: "_Loop"

    def __init__(self, name: str, side: _Side) -> None:
        _prepare()
        self._model, self._batches = (jobs.JOBS | jobs.SHORT_JOBS)[name]()
        self._module = _wrapped(self._model.train(), side)
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        self._random_state = torch.get_rng_state()
        self._seconds: list[float] = []
        self._loss = math.nan

    def step(self) -> None:
        started = time.perf_counter()
        loss = self._module(**self._batches[len(self._seconds)]).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._loss = loss.item()
        self._seconds.append(time.perf_counter() - started)

    def summary(self) -> _Run:
        is_random = not torch.equal(self._random_state, torch.get_rng_state())
        tolerance = max(_LOSS_TOLERANCES[p.dtype] for p in self._model.parameters())
        capture = 0 if self._module is self._model else _capture_seconds(self._module)
        return _Run(
            self._seconds,
            capture,
            memory.peak_bytes(),
            self._loss,
            None if is_random else tolerance,
        )


def _start(name: str, side: _Side) -> None:
    _Loop.current = _Loop(name, side)


def _step() -> None:
    _Loop.current.step()


def _summary() -> _Run:
    return _Loop.current.summary()


def _run_job(name: str) -> list[_Run]:
    with contextlib.ExitStack() as stack:
        processes = {side: stack.enter_context(new_process()) for side in _Side}
        for started in [process.submit(_start, name, side) for side, process in processes.items()]:
            started.result()
        for _ in range(jobs.STEPS):
            for process in processes.values():
                time.sleep(PAUSE_SECONDS)
                process.submit(_step).result()
        return [process.submit(_summary).result() for process in processes.values()]


def _in_trainer(side: _Side) -> tuple[float, float, float]:
    """The seconds from loading the model to the end of evaluation, the peak bytes, and its loss."""
    import transformers as hf

    _prepare()
    started = time.perf_counter()
    tokenizer = hf.AutoTokenizer.from_pretrained(jobs.SMOL)
    trained = _TRAINER_STEPS * _TRAINER_ROWS
    examples = list(map(tokenizer, jobs.texts(trained + 2 * _TRAINER_ROWS + 1, 20, 70)))
    module = _wrapped(jobs.adapted_smol(torch.float32), side)
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=_TRAINER_ROWS,
            per_device_eval_batch_size=_TRAINER_ROWS,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = hf.Trainer(module, settings, collator, examples[:trained], examples[trained:])
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    if side is not _Side.EAGER:
        _capture_seconds(module)
    return time.perf_counter() - started, memory.peak_bytes(), loss


def _headings(unit: str) -> list[str]:
    return [f"{side.value} {unit}" for side in _Side]


def _speed_ups(seconds: Sequence[float]) -> list[float]:
    return [seconds[0] / ours for ours in seconds[1:]]


def _shares(peaks: Sequence[float]) -> list[float]:
    return [ours / peaks[0] for ours in peaks[1:]]


def _summarise(ratios: list[list[float]], blanks: int, **summaries: _Summary) -> None:
    for label, summary in {"geometric mean": statistics.geometric_mean, **summaries}.items():
        columns = zip(*ratios, strict=True)
        row(label, *[""] * blanks, *(f"{summary(column):.2f}" for column in columns))


def _compare_speed(names: list[str]) -> dict[str, list[_Run]]:
    """Runs the jobs, and prints each one's row as it ends."""
    print()
    head("job", *_headings("step s"), *_SPEED_UPS)
    measured, ratios = {}, []
    for name in names:
        measured[name] = _run_job(name)
        steps = [run.step for run in measured[name]]
        ratios.append(_speed_ups(steps))
        row(name, *(f"{figure:.2f}" for figure in (*steps, *ratios[-1])))
    _summarise(ratios, len(_Side), least=min)
    return measured


def _compare_starts(measured: dict[str, list[_Run]]) -> None:
    print()
    head("job", "eager first s", "ortt first s", "of it capture", "extra eager steps")
    for name, (eager, ours, _) in measured.items():
        extra = (ours.seconds[0] - eager.seconds[0]) / eager.step
        first = (eager.seconds[0], ours.seconds[0], ours.capture_seconds, extra)
        row(name, *(f"{figure:.2f}" for figure in first))


def _compare_memory(measured: dict[str, list[_Run]]) -> None:
    print()
    head("job", *_headings("peak MB"), *_SHARES)
    ratios = []
    for name, runs in measured.items():
        peaks = [run.peak_bytes for run in runs]
        ratios.append(_shares(peaks))
        row(name, *(f"{peak / 1e6:.0f}" for peak in peaks), *(f"{r:.2f}" for r in ratios[-1]))
    _summarise(ratios, len(_Side), least=min, most=max)


def _compare_losses(measured: dict[str, list[_Run]]) -> list[str]:
    """Returns the jobs that have no randomness, and yet end with another loss than eager's."""
    print()
    head("job", *_headings("last loss"), "agree")
    differing = []
    for name, runs in measured.items():
        eager, verdict = runs[0], "random"
        if (tolerance := eager.loss_tolerance) is not None:
            agree = all(math.isclose(run.loss, eager.loss, rel_tol=tolerance) for run in runs)
            verdict = "yes" if agree else "NO"
            differing += [] if agree else [name]
        row(name, *(f"{run.loss:.5f}" for run in runs), verdict)
    return differing


def _compare_in_trainer() -> None:
    print()
    head("job", *_headings("s"), *_SPEED_UPS, *_SHARES, *_headings("loss"))
    results = []
    for side in _Side:
        with new_process() as process:
            results.append(process.submit(_in_trainer, side).result())
    seconds, peaks, losses = zip(*results, strict=True)
    row(
        TRAINER,
        *(f"{figure:.1f}" for figure in seconds),
        *(f"{ratio:.2f}" for ratio in (*_speed_ups(seconds), *_shares(peaks))),
        *(f"{loss:.4f}" for loss in losses),
    )


def compare(names: list[str]) -> None:
    differing = []
    for group in (jobs.JOBS, jobs.SHORT_JOBS):  # Each has its own means.
        if chosen := [name for name in names if name in group]:
            measured = _compare_speed(chosen)
            _compare_starts(measured)
            _compare_memory(measured)
            differing += _compare_losses(measured)
    if TRAINER in names:
        _compare_in_trainer()
    if differing:
        raise AssertionError(f"the last loss is not eager's in {', '.join(differing)}")
