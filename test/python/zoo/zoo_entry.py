"""What the zoo knows of an architecture, and the makers of batches that its families share."""

import dataclasses
from collections.abc import Callable

import torch

VOCABULARY = 128
# The rows and the length of each step's batch.
SIZES = [(3, 12), (4, 9), (2, 17), (5, 12)]


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str
    library: str
    task: str
    build: Callable[[], torch.nn.Module]
    # Makes forward's arguments from a number of rows and a length.
    batch: Callable[[int, int], dict | tuple]


def mask(rows, length):
    """The first row is full, and each later one is a token shorter."""
    return (torch.arange(length) < length - torch.arange(rows)[:, None]).long()


def tokens(rows, length):
    ids = torch.randint(8, VOCABULARY, (rows, length)) * mask(rows, length)
    return {"input_ids": ids, "attention_mask": mask(rows, length)}


def token_labels(rows, length, classes=VOCABULARY):
    return torch.randint(1, classes, (rows, length)).masked_fill(mask(rows, length) == 0, -100)


def images(rows, side=64, channels=3):
    return torch.randn(rows, channels, side, side)
