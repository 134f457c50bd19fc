"""Counts what one step asks of a GPU, in eager PyTorch and in ORTModule. It needs no GPU.

A step is forward, loss and backward, after a warm-up. It runs on a card of compute capability 9.0
that counts its work and does none, so these are counts and never timings.

Launches     Every kernel, memset, copy and call of cuBLAS, whoever makes it. No CUDA graph is used.
Stalls       Waits that empty the queue: a synchronization, a copy to memory that is not pinned, or
             a wait for an event with nothing queued after it.
Event waits  Waits for an event that has later work queued behind it. Work is finished only once
             the host has waited for it, and a wait for finished work is not counted.
Half         The share of the arithmetic of products, convolutions and attention whose operands
             are float16 or bfloat16. Arithmetic inside our generated kernels is not seen.
Peak         The most that torch's allocator holds beyond the weights and inputs, gradients
             included. The workspaces that torch gives to cuBLAS and cuDNN are left out.

cuDNN cannot run, so on both sides a convolution is one launch, and so is each gradient of one, and
each direction of a batch norm that torch gives to cuDNN. The real library often needs more.
Attention takes torch's flash and memory-efficient paths, never cuDNN's, and its arithmetic is
counted as if it had no causal mask. Eager is not counted if it has a recurrent layer.

torch's operators with small integer or boolean results are also computed on the host, so that a
model's checks of its masks take the branches that they would on a real card. Floats, and the
results of our own kernels, are never computed.
"""

import collections
import dataclasses
import gc

import counting_card
import torch
import workloads
from tables import head, row

NAMES = ["bert", "llama_lora", "gpt2_124m", "resnet50", "gru"]
WARM_UP_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Step(counting_card.Counts):
    peak_bytes: int

    @property
    def total_launches(self) -> int:
        return sum(self.launches.values())


def count_step(model: torch.nn.Module, workload: workloads.Workload, autocasts: bool) -> Step:
    """Counts a steady step of `model`, which is the workload's own or a wrapper of that."""
    workload.model.zero_grad()
    gc.collect()
    held_before = torch.cuda.memory_allocated()
    for _ in range(WARM_UP_STEPS + 1):
        workload.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        counting_card.take()
        with torch.autocast("cuda", torch.bfloat16, autocasts):
            loss = workload.loss(model(**workload.inputs))
        loss.backward()
        del loss
    peak_bytes = torch.cuda.max_memory_allocated() - held_before
    return Step(**vars(counting_card.take()), peak_bytes=peak_bytes)


def count(name: str, scale: float, autocasts: bool) -> tuple[Step | None, Step]:
    """Eager's step and ours. This runs in the card's worker."""
    from onnxruntime_training import ORTModule

    workload = workloads.load(name, "cuda", scale)
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in workload.model.modules())
    eager = None if is_recurrent else count_step(workload.model, workload, autocasts)
    return eager, count_step(ORTModule(workload.model, fallback="error"), workload, autocasts)


def _figures(step: Step) -> list[str]:
    return [
        f"{step.total_launches:,}",
        f"{step.stalls}",
        f"{step.event_waits}",
        f"{step.operations / 1e9:,.1f}",
        f"{step.half_operations / step.operations:.1%}" if step.operations else "",
        f"{step.peak_bytes / 1e6:,.0f}",
    ]


def _show_rows(name: str, eager: Step | None, ours: Step) -> None:
    if eager is None:
        row(name, "eager", "not counted", *[""] * 7)
        return row(name, "ortt", *_figures(ours), "", "")
    ratios = ours.total_launches / eager.total_launches, ours.peak_bytes / eager.peak_bytes
    row(name, "eager", *_figures(eager), "", "")
    return row(name, "ortt", *_figures(ours), *(f"{ratio:.2f}" for ratio in ratios))


def _show_profile(title: str, step: Step, top: int) -> None:
    print(f"\n{title}: {step.total_launches:,} launches")
    ranked = collections.Counter(step.launches).most_common()
    for kernel, launches in ranked[:top]:
        print(f"{launches:7}  {kernel}")
    if rest := ranked[top:]:
        print(f"{sum(launches for _, launches in rest):7}  of {len(rest)} other kinds")


def compare(names: list[str], scale: float, autocasts: bool, top: int) -> None:
    """Prints the table, and then each side's `top` most launched kernels."""
    counted = {}
    with counting_card.worker() as process:
        precision = "under autocast, in bfloat16" if autocasts else "in float32"
        print(f"torch {torch.__version__}. Counts for one step {precision}, on no real GPU.")
        if scale != 1:
            print(f"Widths and batches are scaled by {scale:g}.")
        print()
        figures = "launches", "stalls", "event waits", "GFLOP", "half", "peak MB"
        head("workload", "side", *figures, "launches ÷ eager", "peak ÷ eager")
        for name in names:
            counted[name] = process.submit(count, name, scale, autocasts).result()
            _show_rows(name, *counted[name])
    for name, steps in counted.items():
        for side, step in zip(("eager", "ortt"), steps, strict=True):
            if top and step:
                _show_profile(f"{name}, {side}", step, top)
