"""Whole models against eager, over changing shapes."""

import agreement
import pytest
import timm
import torch
import transformers as hf
import workloads
from harness import Lambda, NearTwins, Twins
from torch import nn


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_runs_in_the_runtime_and_agrees_with_eager(name):
    agreement.check(name, "cpu")


VOCABULARY = 50
LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = {**LAYERS, "vocab_size": VOCABULARY, "num_key_value_heads": 2}


def ids(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def padded(batch, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    return {"input_ids": ids(batch, length), "attention_mask": mask.long()}


def text(batch, length):
    return {**padded(batch, length), "labels": ids(batch, length)}


def image(batch, length):
    return {"x": torch.randn(batch, 3, 8 * length, 64)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda a, b: nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(2, b), nn.SiLU()
        )
        self.first, self.middle, self.last = block(3, 8), block(8, 16), block(24, 8)
        self.bottom = block(16, 16)
        self.up = nn.ConvTranspose2d(16, 16, 2, stride=2)

    def forward(self, x):
        first = self.first(x)
        middle = self.middle(nn.functional.max_pool2d(first, 2))
        bottom = self.up(self.bottom(nn.functional.avg_pool2d(middle, 2)))
        top = nn.functional.interpolate(middle + bottom, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([first, top], 1)).mean(1)


def whisper():
    sizes = {
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        **sizes,
        **tokens,
    )
    return hf.WhisperForConditionalGeneration(config)


MODELS = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **LAYERS)), text),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2)
        ),
        text,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER)), text),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        lambda batch, length: {**padded(batch, length), "labels": ids(batch, 20 - length)},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **LAYERS)),
        lambda batch, _: {
            "pixel_values": torch.randn(batch, 3, 16, 16),
            "labels": ids(batch, 1)[:, 0] % 2,
        },
    ),
    "whisper": (
        whisper,
        lambda batch, length: {
            "input_features": torch.randn(batch, 8, 20),
            "labels": ids(batch, length),
        },
    ),
    "convnext": (
        lambda: timm.create_model(
            "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), num_classes=5
        ),
        image,
    ),
    "unet": (UNet, image),
    "bilstm": (
        lambda: Lambda(
            lambda m, x: m.lstm(m.embed(x)),
            embed=nn.Embedding(VOCABULARY, 8),
            lstm=nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True),
        ),
        lambda batch, length: {"x": ids(batch, length)},
    ),
}


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return model


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_eager_over_changing_shapes(name):
    build, make_inputs = MODELS[name]
    twins = NearTwins(without_dropout(build().train()))
    for batch, length in ((2, 9), (3, 12), (5, 8)):
        twins.step(**make_inputs(batch, length))
    assert twins.report.runtime_calls >= 2
    # An image's extent is fixed until it has varied.
    assert twins.report.captures == (2 if make_inputs is image else 1)


def test_default_cache_is_rebuilt_and_can_be_continued():
    twins = Twins(MODELS["llama"][0]().eval())
    prompt, more = ids(2, 5), ids(2, 2)
    with torch.no_grad():
        expected, actual = (
            twins.eager(more, past_key_values=m(prompt).past_key_values).logits for m in twins
        )
    torch.testing.assert_close(actual, expected)


def test_training_with_default_dropout_lowers_the_loss():
    model = Twins(MODELS["gpt2"][0]().train()).ours
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    batch = text(4, 12)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


def test_hidden_states_which_install_hooks_on_first_use():
    twins = NearTwins(without_dropout(MODELS["bert"][0]()))
    for batch in (2, 3):
        twins.step(**text(batch, 7), output_hidden_states=True)
    assert twins.report.captures == 1
