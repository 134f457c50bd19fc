"""Times whole jobs from a cold start, with capture, changing shapes and the optimizer included.

Each job runs in three new processes, one after the other: in eager, in ORTModule, and in ORTModule
with `training_outputs=["loss"]`. A process's peak memory includes its libraries and its model.
"""

import concurrent.futures
import dataclasses
import enum
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jobs
import memory
import torch
from tables import head, row

_Result = TypeVar("_Result")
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
    seconds_with_known_shapes: list[float]  # Of the same steps again.
    peak_bytes: float  # This and the loss are from the end of the first pass through the batches.
    loss: float
    loss_tolerance: float | None  # None if the job is random, as with dropout.

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds[_SETTLING_STEPS:])

    @property
    def known_step(self) -> float:
        return statistics.mean(self.seconds_with_known_shapes[_SETTLING_STEPS:])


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


def _loop(name: str, side: _Side) -> _Run:
    _prepare()
    model, batches = (jobs.JOBS | jobs.SHORT_JOBS)[name]()
    module = _wrapped(model.train(), side)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    losses = []

    def step(batch: jobs.Batch) -> float:
        started = time.perf_counter()
        loss = module(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        return time.perf_counter() - started

    random_state = torch.get_rng_state()
    seconds = list(map(step, batches))
    peak, last_loss = memory.peak_bytes(), losses[-1]
    is_random = not torch.equal(random_state, torch.get_rng_state())
    tolerance = None if is_random else max(_LOSS_TOLERANCES[p.dtype] for p in model.parameters())
    if side is _Side.EAGER:
        return _Run(seconds, 0, [], peak, last_loss, tolerance)
    again = list(map(step, batches)) if side is _Side.OURS else []
    return _Run(seconds, _capture_seconds(module), again, peak, last_loss, tolerance)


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


def _on_each_side(work: Callable[..., _Result], *arguments: object) -> list[_Result]:
    results = []
    for side in _Side:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new:
            results.append(new.submit(work, *arguments, side).result())
    return results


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
        measured[name] = _on_each_side(_loop, name)
        steps = [run.step for run in measured[name]]
        ratios.append(_speed_ups(steps))
        row(name, *(f"{figure:.2f}" for figure in (*steps, *ratios[-1])))
    _summarise(ratios, len(_Side), least=min)
    return measured


def _compare_starts(measured: dict[str, list[_Run]]) -> None:
    print()
    first_step = ("eager first s", "ortt first s", "of it capture", "extra eager steps")
    head("job", *first_step, "new ÷ known shape")
    for name, (eager, ours, _) in measured.items():
        extra = (ours.seconds[0] - eager.seconds[0]) / eager.step
        first = (eager.seconds[0], ours.seconds[0], ours.capture_seconds, extra)
        row(name, *(f"{figure:.2f}" for figure in (*first, ours.step / ours.known_step)))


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
    seconds, peaks, losses = zip(*_on_each_side(_in_trainer), strict=True)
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
