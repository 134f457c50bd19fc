"""Times whole jobs from a cold start, with capture, changing shapes and the optimizer included.

Eager and ORTModule each run a job in a new process, one after the other.
"""

import concurrent.futures
import dataclasses
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jobs
import torch
from tables import head, row

_Result = TypeVar("_Result")

TRAINER = "smollm2_trainer"
NAMES = [*jobs.JOBS, TRAINER]
_SETTLING_STEPS = 2
_TRAINER_STEPS, _TRAINER_ROWS = 30, 4


@dataclasses.dataclass
class _Run:
    seconds: list[float]  # Of each step.
    capture_seconds: float
    seconds_with_known_shapes: list[float]  # Of the same steps again.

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


def _wrapped(model: torch.nn.Module, is_ours: bool) -> Any:
    from onnxruntime_training import ORTModule

    return ORTModule(model) if is_ours else model


def _capture_seconds(module: Any) -> float:
    from onnxruntime_training import report

    counts = report(module)
    if counts.fallback_reasons or not counts.runtime_calls:
        raise AssertionError(f"the job did not run as one graph:\n{counts}")
    return float(counts.capture_seconds)


def _loop(name: str, is_ours: bool) -> _Run:
    _prepare()
    model, batches = jobs.JOBS[name]()
    module = _wrapped(model.train(), is_ours)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    seconds = []
    for batch in batches * (1 + is_ours):
        started = time.perf_counter()
        loss = module(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    capture = _capture_seconds(module) if is_ours else 0
    return _Run(seconds[: len(batches)], capture, seconds[len(batches) :])


def _in_trainer(is_ours: bool) -> tuple[float, float]:
    """The seconds from loading the model to the end of evaluation, and the evaluation's loss."""
    import transformers as hf

    _prepare()
    started = time.perf_counter()
    tokenizer = hf.AutoTokenizer.from_pretrained(jobs.SMOL)
    trained = _TRAINER_STEPS * _TRAINER_ROWS
    examples = list(map(tokenizer, jobs.texts(trained + 2 * _TRAINER_ROWS + 1, 20, 70)))
    module = _wrapped(jobs.adapted_smol(torch.float32), is_ours)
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
    if is_ours:
        _capture_seconds(module)
    return time.perf_counter() - started, loss


def _both(work: Callable[..., _Result], *arguments: object) -> list[_Result]:
    results = []
    for is_ours in (False, True):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new:
            results.append(new.submit(work, *arguments, is_ours).result())
    return results


def compare(names: list[str]) -> None:
    if loops := [name for name in names if name != TRAINER]:
        print()
        head(
            *("job", "eager first s", "ortt first s", "of it capture", "extra eager steps"),
            *("eager step s", "ortt step s", "eager ÷ ortt", "new ÷ known shape"),
        )
    for name in loops:
        eager, ours = _both(_loop, name)
        extra = (ours.seconds[0] - eager.seconds[0]) / eager.step
        first = (eager.seconds[0], ours.seconds[0], ours.capture_seconds, extra)
        later = (eager.step, ours.step, eager.step / ours.step, ours.step / ours.known_step)
        row(name, *(f"{figure:.2f}" for figure in (*first, *later)))
    if TRAINER in names:
        print()
        head("job", "eager s", "ortt s", "eager ÷ ortt", "eager's loss", "ortt's loss")
        (eager_seconds, eager_loss), (seconds, loss) = _both(_in_trainer)
        figures = (f"{eager_seconds:.1f}", f"{seconds:.1f}", f"{eager_seconds / seconds:.2f}")
        row(TRAINER, *figures, f"{eager_loss:.4f}", f"{loss:.4f}")
