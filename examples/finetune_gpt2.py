"""Fine-tunes a pretrained language model on a text file, one line to an example.

python examples/finetune_gpt2.py my.txt --output my-model
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from onnxruntime_training import ORTModule, report

IGNORED = -100


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a name on the Hugging Face hub, or a folder",
    )
    parser.add_argument("--output", type=Path, help="a folder to save the result in")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=128, help="longer lines are split")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--eager", action="store_true", help="train in plain PyTorch, to compare")
    arguments = parser.parse_args(argv)
    if arguments.batch < 1 or arguments.max_length < 2:
        parser.error("--batch must be at least 1, and --max-length at least 2")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    arguments.lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not arguments.lines:
        parser.error(f"{arguments.text} has no text")
    return arguments


def batches(tokenizer: Any, arguments: argparse.Namespace) -> Iterator[dict[str, torch.Tensor]]:
    """Pads each batch only to its own longest line, so the length changes from step to step."""
    length = arguments.max_length
    lines = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(arguments.lines)["input_ids"]]
    pieces = [
        ids[start : start + length] for ids in lines for start in range(0, len(ids) - 1, length)
    ]
    shuffler = random.Random(0)
    endless = itertools.chain.from_iterable(
        shuffler.sample(pieces, len(pieces)) for _ in itertools.count()
    )
    while True:
        rows = [torch.tensor(ids) for ids in itertools.islice(endless, arguments.batch)]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        yield {
            "input_ids": labels.clamp(min=0),
            "attention_mask": (labels != IGNORED).long(),
            "labels": labels,
        }


def main(argv: list[str] | None = None) -> list[float]:
    """Returns each step's loss."""
    arguments = parse(argv)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    pretrained = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    for module in pretrained.modules():
        if arguments.no_dropout and isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    model = pretrained if arguments.eager else ORTModule(pretrained, fallback="error")
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=True)
    losses = []
    for step, batch in zip(
        range(1, arguments.steps + 1), batches(tokenizer, arguments), strict=False
    ):
        started = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        length, seconds = batch["labels"].shape[1], time.perf_counter() - started
        print(f"step {step:4}  length {length:4}  loss {losses[-1]:.5f}  {seconds:.2f} s")

    if not arguments.eager:
        print(report(model))
    if arguments.output:
        pretrained.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    return losses


if __name__ == "__main__":
    main()
