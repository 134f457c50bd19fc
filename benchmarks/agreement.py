"""Checks a workload's loss and gradients against eager PyTorch, with dropout off."""

import copy

import torch
import workloads
from torch import nn

from onnxruntime_training import ORTModule, report

# float32 sums round differently in each order, so both float32 results are measured against eager
# in float64. Ours may be off by this share of a tensor's norm, plus a multiple of eager's error.
# The second term covers a gradient that should be zero, and so holds only rounding error.
RELATIVE_ERROR = 1e-5
TIMES_EAGERS_ERROR = 10


def _step(
    model: nn.Module, workload: workloads.Workload, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    device = next(model.parameters()).device
    inputs = {
        name: x.to(device, dtype if x.is_floating_point() else x.dtype)
        for name, x in workload.inputs.items()
    }
    model.zero_grad()
    loss = workload.loss(model(**inputs))
    loss.backward()
    gradients = {
        name: p.grad.cpu().double() for name, p in model.named_parameters() if p.grad is not None
    }
    return {"loss": loss.detach().cpu().double(), **gradients}


def check(name: str, device: str, scale: float = 1) -> None:
    compare(name, workloads.load(name, device, scale))


def compare(
    name: str, workload: workloads.Workload, providers: list[str] | None = None
) -> ORTModule:
    """Raises unless the workload runs wholly in the runtime, and agrees with eager on the CPU."""
    for module in workload.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    exact = _step(copy.deepcopy(workload.model).cpu().double(), workload, torch.float64)
    eager = _step(copy.deepcopy(workload.model).cpu(), workload, torch.float32)
    wrapped = ORTModule(workload.model, providers=providers, fallback="error")
    _step(wrapped, workload, torch.float32)  # A model with Functions takes its first step eagerly.
    ours = _step(wrapped, workload, torch.float32)

    counts = report(wrapped)
    if counts.aten_ops or not counts.runtime_calls:
        raise AssertionError(f"{name} did not run wholly in the runtime:\n{counts}")
    if ours.keys() != exact.keys():
        raise AssertionError(
            f"{name}: only one side has gradients for {ours.keys() ^ exact.keys()}"
        )
    for key, truth in exact.items():
        error = (ours[key] - truth).norm()
        allowed = RELATIVE_ERROR * truth.norm() + TIMES_EAGERS_ERROR * (eager[key] - truth).norm()
        if not error <= allowed:
            raise AssertionError(
                f"{name}: {key} is off by {error:.3g}, and {allowed:.3g} is allowed"
            )
    return wrapped
