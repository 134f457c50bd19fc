"""Hugging Face's Trainer and Accelerate do with a wrapped model what they do with a bare one."""

import copy
import inspect

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from harness import strict
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from onnxruntime_training import report

VOCABULARY = 50
PROMPT = torch.tensor([[3, 4, 5]])


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def lora():
    return get_peft_model(language_model(), LoraConfig(task_type="CAUSAL_LM", r=2))


def classifier():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertForSequenceClassification(config)


def rows(count, label=lambda ids: ids):
    """Examples with an extra column that forward does not take and that could not be batched."""
    generator = torch.Generator().manual_seed(count)
    sequences = [
        torch.randint(3, VOCABULARY, (4 + i % 5,), generator=generator) for i in range(count)
    ]
    return [
        {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "labels": label(ids),
            "note": "?",
        }
        for ids in sequences
    ]


def collate(examples):
    def batch(name):
        column = [example[name] for example in examples]
        if not column[0].dim():
            return torch.stack(column)
        padding = -100 if name == "labels" else 0
        return torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=padding)

    return {name: batch(name) for name in examples[0]}


class Sampler(transformers.TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_epoch_end(self, args, state, control, model, **_):
        model.eval()
        self.samples.append(model.generate(input_ids=PROMPT, max_new_tokens=4, do_sample=False))


def train(model, folder, *, label=lambda ids: ids, resume=None, callbacks=(), **settings):
    """Trains the model, and returns everything about the run that the tests compare."""
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=2,
        # Adam would turn the rounding error in a zero gradient into a full-size update.
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        disable_tqdm=True,
        use_cpu=True,
        **settings,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        collate,
        rows(12, label),
        rows(6, label),
        compute_metrics=lambda result: {"logits": float(result.predictions.max())},
        callbacks=list(callbacks),
    )
    trainer.train(resume)
    names = ("loss", "grad_norm", "eval_loss", "eval_logits")
    history = trainer.state.log_history
    logged = {name: torch.tensor([e[name] for e in history if name in e]) for name in names}
    assert all(map(len, logged.values()))
    return {"logged": logged, "weights": model.state_dict()}


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_trainer_with_lora_evaluates_generates_saves_and_resumes(tmp_path):
    eager, ours = Sampler(), Sampler()
    expected = train(lora(), tmp_path / "eager", callbacks=[eager])
    model = strict(lora())
    torch.testing.assert_close(train(model, tmp_path / "ours", callbacks=[ours]), expected)
    # For training, for evaluation, and once more since PEFT's first `generate` adds an attribute.
    assert (report(model).runtime_calls, report(model).captures) == (8 + 4, 3)
    assert len(ours.samples) == 2
    torch.testing.assert_close(ours.samples, eager.samples)
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "eager")

    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(language_model(), tmp_path / "adapter")
    torch.testing.assert_close(loaded.state_dict(), expected["weights"])

    resumed = strict(lora())
    checkpoint = str(tmp_path / "ours" / "checkpoint-2")
    torch.testing.assert_close(train(resumed, tmp_path / "resumed", resume=checkpoint), expected)
    assert report(resumed).runtime_calls == 4 + 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_trainer_with_gradient_checkpointing(is_reentrant, tmp_path):
    settings = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": is_reentrant},
    }
    expected = train(lora(), tmp_path / "eager", **settings)
    model = strict(lora())
    torch.testing.assert_close(train(model, tmp_path / "ours", **settings), expected)
    assert report(model).runtime_calls == 8 + 4 - is_reentrant


def test_trainer_finds_the_labels_of_a_model_without_peft(tmp_path):
    label = lambda ids: ids[0] % 2
    expected = train(classifier(), tmp_path / "eager", label=label)
    model = strict(classifier())
    torch.testing.assert_close(train(model, tmp_path / "ours", label=label), expected)
    assert report(model).runtime_calls == 8 + 4
    saved = [tmp_path / side / "checkpoint-4" for side in ("ours", "eager")]
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in saved))
    assert len({(folder / "config.json").read_text() for folder in saved}) == 1


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision, tmp_path):
    def run(model):
        accelerator = Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        batches = torch.utils.data.DataLoader(torch.arange(48.0).view(12, 4).sin(), batch_size=3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert list(inspect.signature(model.forward).parameters) == ["input"]
        return model.state_dict(), model(batch)

    eager = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    ours = strict(copy.deepcopy(eager))
    # A gradient may differ by one rounding to bfloat16, which the learning rate scales.
    tolerances = {"atol": 0.1 * 2**-8, "rtol": 0} if precision == "bf16" else {}
    torch.testing.assert_close(run(ours), run(eager), **tolerances)
    assert report(ours).runtime_calls == 4 + 1
