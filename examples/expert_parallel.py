"""Trains a mixture of experts with one expert on each rank. Tokens travel by all-to-all.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from onnxruntime_training import ORTModule, report

WIDTH = 32


def exchange(rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r. Their gradients come back the same way."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.way_back = (received, sent, group)
        return exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return exchange(gradient, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group = group
        self.ranks = dist.get_world_size(group)
        torch.manual_seed(0)
        self.router = nn.Linear(WIDTH, self.ranks)
        torch.manual_seed(1 + dist.get_rank(group))
        self.expert = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, tokens: torch.Tensor) -> Any:
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        counts = F.one_hot(choice, self.ranks).sum(0)
        one_each = [1] * self.ranks
        sent = counts.tolist()
        received = AllToAll.apply(counts, one_each, one_each, self.group).tolist()

        order = choice.argsort(stable=True)
        arrived = AllToAll.apply(tokens[order], sent, received, self.group)
        returned = AllToAll.apply(self.expert(arrived), received, sent, self.group)
        return returned[order.argsort()] * weight[:, None]


def train(model: Any, steps: int) -> list[float]:
    """Learns to flip each token's signs by its first feature. Returns each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(steps):
        count = int(torch.randint(64, 256, (), generator=generator))  # Each rank has its own count.
        tokens = torch.randn(count, WIDTH, generator=generator)
        loss = F.mse_loss(model(tokens), tokens * tokens[:, :1].sign())
        optimizer.zero_grad()
        loss.backward()
        for shared in model.router.parameters():
            dist.all_reduce(shared.grad)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    model = ORTModule(Mixture(dist.group.WORLD), fallback="error")
    losses = train(model, steps)
    if dist.get_rank() == 0:
        print("loss", *(f"{loss:.3f}" for loss in losses[:: max(steps // 10, 1)]))
        print(report(model))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
