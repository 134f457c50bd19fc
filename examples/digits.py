"""Trains a small network, with a custom autograd function, on scikit-learn's handwritten digits.

The data is the UCI collection by E. Alpaydin and C. Kaynak.
"""

import copy
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from onnxruntime_training import ORTModule, report

EPOCHS = 12
BATCH = 64


class Quantize(torch.autograd.Function):
    """Rounds to a grid. Its derivative is zero, so backward passes the gradient on as it is."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, step: float) -> torch.Tensor:
        return (x / step).round() * step

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 64), nn.ReLU()),
        )
        self.head = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> Any:
        return self.head(Quantize.apply(self.features(images), 1 / 8))


def load() -> list[torch.Tensor]:
    digits = load_digits()
    images = digits.images[:, None].astype("float32") / 16
    parts = train_test_split(images, digits.target, random_state=0, stratify=digits.target)
    return [torch.from_numpy(part) for part in parts]


def step(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    model.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    return loss.item()


def median_step_ms(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    times = []
    for _ in range(100):
        started = time.perf_counter()
        step(model.train(), images[:BATCH], labels[:BATCH])
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def main() -> float:
    """Returns the accuracy on the held-out digits."""
    torch.manual_seed(0)
    images, held_images, labels, held_labels = load()
    model = ORTModule(Network(), fallback="error")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(1, EPOCHS + 1):
        model.train()
        losses = []
        for batch in torch.randperm(len(images)).split(BATCH):
            losses.append(step(model, images[batch], labels[batch]))
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            accuracy = float((model.eval()(held_images).argmax(1) == held_labels).float().mean())
        print(
            f"epoch {epoch:2}/{EPOCHS}  loss {statistics.mean(losses):.4f}  held out {accuracy:.1%}"
        )

    ours = median_step_ms(model, images, labels)
    eager = median_step_ms(copy.deepcopy(model.module), images, labels)
    print(f"\nforward and backward: {ours:.2f} ms, against {eager:.2f} ms in eager PyTorch\n")
    print(report(model))
    return accuracy


if __name__ == "__main__":
    main()
