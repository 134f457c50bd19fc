"""Fine-tunes a pretrained language model on a text file, with LoRA and Hugging Face's Trainer.

python examples/lora.py my.txt --output my-adapter
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from onnxruntime_training import ORTModule, report


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="the tokens in an example")
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--eager", action="store_true", help="train in plain PyTorch, to compare")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.batch, arguments.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        arguments.contents = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    return arguments


def main(argv: list[str] | None = None) -> float:
    """Returns the mean training loss."""
    arguments = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(arguments.contents, verbose=False)["input_ids"])
    rows = [row for row in ids.split(arguments.length) if len(row) == arguments.length]
    if len(rows) < arguments.batch:
        raise SystemExit(f"{arguments.text} has {len(ids)} tokens, too few for one batch")

    torch.manual_seed(0)
    pretrained = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for module in pretrained.modules():
        if arguments.no_dropout and isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model = get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
    if not arguments.eager:
        model = ORTModule(model, fallback="error")  # The only change to the script.

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            learning_rate=1e-3,
            logging_steps=10,
            save_strategy="no",
            dataloader_drop_last=True,
            use_cpu=True,
        )
        examples = [{"input_ids": row, "labels": row} for row in rows]
        started = time.perf_counter()
        result = Trainer(model, settings, train_dataset=examples).train()
        seconds = time.perf_counter() - started

    tokens = arguments.steps * arguments.batch * arguments.length
    print(f"{tokens / seconds:.0f} tokens a second over the whole loop, which took {seconds:.1f} s")
    if not arguments.eager:
        print(report(model))
    if arguments.output:
        model.save_pretrained(arguments.output)
    return float(result.training_loss)


if __name__ == "__main__":
    main()
