"""Times FusedAdam beside torch's fused AdamW, and shows what a memory budget costs."""

import argparse
import re
from collections.abc import Callable

import torch
import workloads
from turns import medians

from onnxruntime_training import ORTModule
from onnxruntime_training.optim import AdamWMode, FusedAdam

TURNS = 9


def compare_optimizers(workload: workloads.Workload) -> None:
    parameters = [p for p in workload.model.parameters() if p.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    fused = torch.optim.AdamW(parameters, weight_decay=0.01, fused=True)
    adam = FusedAdam(parameters, adam_w_mode=AdamWMode.ADAMW_TORCH, weight_decay=0.01)
    theirs, ours = medians([fused.step, adam.step], TURNS)
    print(f"AdamW(fused=True) {theirs:.1f} ms, FusedAdam {ours:.1f} ms: {theirs / ours:.2f}\n")


def compare_budgets(workload: workloads.Workload) -> None:
    def stepper(budget: int | None) -> Callable[[], None]:
        model = ORTModule(workload.model, fallback="error", memory_budget=budget)

        def step() -> None:
            model.zero_grad()
            workload.loss(model(**workload.inputs)).backward()

        return step

    try:
        stepper(1)()
    except RuntimeError as error:
        if not (found := re.search(r"can take is (\d+) bytes", str(error))):
            raise
        least = int(found[1])
    budgets = [None, *(int(least * factor) for factor in (2, 1.5, 1.25, 1))]
    print("| budget MB | ms |\n| --: | --: |")
    for budget, median in zip(budgets, medians(list(map(stepper, budgets)), TURNS), strict=True):
        print(f"| {round(budget / 1e6) if budget else 'none'} | {median:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="bert", choices=workloads.WORKLOADS)
    name = parser.parse_args().workload
    compare_optimizers(workloads.load(name))
    compare_budgets(workloads.load(name))


if __name__ == "__main__":
    main()
