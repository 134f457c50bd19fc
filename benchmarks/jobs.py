"""Fine-tuning jobs on pretrained models and real text, whose batches vary as a data loader's do."""

import functools
import random
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch

Batch = dict[str, torch.Tensor]
Job = tuple[torch.nn.Module, list[Batch]]

STEPS = 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def texts(count: int, least: int, most: int) -> list[str]:
    """Passages of Python's manual, from `least` to `most` words long."""
    words, chance = " ".join(topics[key] for key in sorted(topics)).split(), random.Random(0)
    starts = [chance.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start : start + chance.randint(least, most)]) for start in starts]


def _padded(name: str, rows: int, least: int, most: int) -> list[Batch]:
    from transformers import AutoTokenizer

    tokenizer, found = AutoTokenizer.from_pretrained(name), texts(rows * STEPS, least, most)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(found[i : i + rows], **options)) for i in range(0, len(found), rows)]


def _cut(name: str, rows: int, tokens: int) -> list[Batch]:
    """Batches with no padding, since a text has at least as many tokens as words."""
    batches = _padded(name, rows, tokens, tokens)
    return [{key: t[:, :tokens].contiguous() for key, t in batch.items()} for batch in batches]


def adapted_smol(dtype: torch.dtype) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
    return get_peft_model(
        model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def _instruction_tuning(dtype: torch.dtype, *, is_short: bool = False) -> Job:
    """The first half of each text is a prompt, and has no loss."""
    batches = _cut(SMOL, 2, 40) if is_short else _padded(SMOL, 4, 20, 70)
    for batch in batches:
        mask = batch["attention_mask"]
        is_ignored = (mask == 0) | (mask.cumsum(1) <= mask.sum(1, keepdim=True) / 2)
        batch["labels"] = batch["input_ids"].masked_fill(is_ignored, -100)
    return adapted_smol(dtype), batches


def _text_classes() -> Job:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    batches = [batch | {"labels": torch.arange(8) % 2} for batch in _padded(name, 8, 6, 50)]
    return AutoModelForSequenceClassification.from_pretrained(name), batches


def _image_classes() -> Job:
    from transformers import AutoModelForImageClassification

    batch = {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.arange(4)}
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), [batch] * STEPS


JOBS: dict[str, Callable[[], Job]] = {
    "distilbert": _text_classes,
    "smollm2_lora": functools.partial(_instruction_tuning, torch.float32),
    "smollm2_lora_bf16": functools.partial(_instruction_tuning, torch.bfloat16),
    "resnet50": _image_classes,
}
# On 2 x 40 tokens there are few activations to save on, so any fixed cost in memory shows.
SHORT_JOBS: dict[str, Callable[[], Job]] = {
    "smollm2_lora_2x40": functools.partial(_instruction_tuning, torch.float32, is_short=True),
    "smollm2_lora_bf16_2x40": functools.partial(_instruction_tuning, torch.bfloat16, is_short=True),
}
