"""Times whole AdamW steps on an unedited .onnx file, beside ORTModule on the same model."""

import functools
from collections.abc import Callable
from typing import Any

import jobs
import tables
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer
from turns import medians

from onnxruntime_training import ORTModule, Trainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
RATE = 1e-5
TURNS = 11
# The rows of a batch, and the fewest and most words in each.
BATCHES = {"padded": (16, 6, 50), "full": (8, 200, 200), "long, padded": (4, 50, 400)}

Step = Callable[[dict[str, torch.Tensor], torch.Tensor], float]


def module_step(wrap: Callable[[Any], Any]) -> Step:
    """The file has no dropout, so the module gets none."""
    without_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = wrap(AutoModel.from_pretrained(MODEL, add_pooling_layer=False, **without_dropout))
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE, fused=True)

    def step(batch: dict[str, torch.Tensor], target: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(**batch).last_hidden_state, target)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    return step


def file_step() -> Step:
    path = hf_hub_download(*FILE)
    trainer = Trainer(path, loss="mse", learning_rate=RATE, threads=torch.get_num_threads())
    return lambda batch, target: trainer.step(batch | {"target": target})


def compare(name: str, batch: dict[str, torch.Tensor]) -> None:
    steps = [
        module_step(lambda model: model),
        module_step(lambda model: ORTModule(model, fallback="error")),
        file_step(),
    ]
    target = torch.randn(*batch["input_ids"].shape, 384)
    losses = [step(batch, target) for step in steps]
    torch.testing.assert_close(losses[1:], losses[:1] * 2, rtol=1e-5, atol=0)
    eager, module, file = medians([functools.partial(s, batch, target) for s in steps], TURNS)
    rows, length = batch["input_ids"].shape
    figures = (f"{milliseconds:.0f}" for milliseconds in (eager, module, file))
    tables.row(f"{rows} x {length}, {name}", *figures, f"{file / module:.2f}")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tables.head("batch", "eager ms", "ORTModule ms", "file ms", "file ÷ ORTModule")
    for name, sizes in BATCHES.items():
        longest = 128 if name == "full" else 512
        options = {"padding": True, "truncation": True, "max_length": longest}
        compare(name, dict(tokenizer(jobs.texts(*sizes), **options, return_tensors="pt")))


if __name__ == "__main__":
    main()
