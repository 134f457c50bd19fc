"""The eight training workloads on which speed and memory are stated, and two larger ones for GPUs.

Each builder returns a model in training mode, keyword inputs for it, and a
function from the model's output to a scalar loss. Nothing is downloaded:
weights and data are random, from a fixed seed. `scale` multiplies the width
and the batch size. Depth, sequence length, image size and vocabulary stay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]
    loss: Callable[[Any], torch.Tensor]


def scaled(size: int, scale: float) -> int:
    return max(round(size * scale), 1)


class Classifier(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.body(x), labels)


def classifier(body: nn.Module, x: torch.Tensor, classes: int) -> Workload:
    labels = torch.randint(classes, (len(x),))
    return Workload(Classifier(body).train(), {"x": x, "labels": labels}, lambda out: out)


def causal_lm(model: nn.Module, vocab: int, batch: int, length: int) -> Workload:
    ids = torch.randint(vocab, (batch, length))
    return Workload(model.train(), {"input_ids": ids, "labels": ids}, lambda out: out.loss)


def mlp(scale: float = 1) -> Workload:
    """Small enough that per-operator overhead counts."""
    wide, narrow = scaled(128, scale), scaled(64, scale)
    body = nn.Sequential(
        nn.Linear(784, wide), nn.ReLU(), nn.Linear(wide, narrow), nn.ReLU(), nn.Linear(narrow, 10)
    )
    return classifier(body, torch.randn(scaled(32, scale), 784), 10)


def resnet18(scale: float = 1) -> Workload:
    import timm

    # The stem keeps its 64 channels, which timm has no setting for.
    channels = tuple(scaled(count, scale) for count in (64, 128, 256, 512))
    body = timm.create_model("resnet18", num_classes=10, channels=channels)
    return classifier(body, torch.randn(scaled(16, scale), 3, 64, 64), 10)


def mobilenet(scale: float = 1) -> Workload:
    """Depthwise convolutions and batch norm: bound by memory traffic."""
    # timm's public names for this model each fix its width.
    from timm.models.efficientnet import _gen_mobilenet_v2

    body = _gen_mobilenet_v2("mobilenetv2_100", scale, num_classes=10)
    return classifier(body, torch.randn(scaled(16, scale), 3, 96, 96), 10)


def bert(scale: float = 1) -> Workload:
    """The shape of MiniLM-L6, with dropout and a padded batch."""
    from transformers import BertConfig, BertForSequenceClassification

    heads, rows = scaled(12, scale), scaled(8, scale)
    config = BertConfig(
        hidden_size=32 * heads,
        num_hidden_layers=6,
        num_attention_heads=heads,
        intermediate_size=128 * heads,
    )
    # Rows are spread evenly over these lengths, so that the share of padding stays about the same.
    lengths = torch.tensor([128, 120, 97, 80, 64, 51, 40, 33])[torch.arange(rows) * 8 // rows]
    mask = (torch.arange(128) < lengths[:, None]).long()
    inputs = {
        "input_ids": torch.randint(1, config.vocab_size, (rows, 128)) * mask,
        "attention_mask": mask,
        "labels": torch.randint(2, (rows,)),
    }
    return Workload(BertForSequenceClassification(config).train(), inputs, lambda out: out.loss)


def gpt2(scale: float = 1) -> Workload:
    """Tied embeddings, dropout and a full-size vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    heads = scaled(4, scale)
    config = GPT2Config(n_embd=64 * heads, n_layer=4, n_head=heads, use_cache=False)
    return causal_lm(GPT2LMHeadModel(config), config.vocab_size, scaled(4, scale), 256)


def llama_lora(scale: float = 1) -> Workload:
    """Frozen weights, rotary embeddings, RMS norm and grouped-query attention."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    groups = scaled(2, scale)
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=192 * groups,
        intermediate_size=512 * groups,
        num_hidden_layers=4,
        num_attention_heads=3 * groups,
        num_key_value_heads=groups,
        use_cache=False,
    )
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(LlamaForCausalLM(config), lora)
    return causal_lm(model, config.vocab_size, scaled(2, scale), 512)


class Tagger(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(5000, width)
        self.rnn = nn.GRU(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 20)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.rnn(self.embed(x))[0][:, -1])


def gru(scale: float = 1) -> Workload:
    return classifier(Tagger(scaled(128, scale)), torch.randint(5000, (scaled(16, scale), 64)), 20)


class Dispatch(torch.autograd.Function):
    """Stands for an all-to-all: opaque to a tracer, with a tensor between two non-tensors."""

    @staticmethod
    def forward(ctx: Any, group: object, tokens: torch.Tensor, shift: int) -> torch.Tensor:
        ctx.shift = shift
        copy = torch.from_numpy(tokens.detach().cpu().numpy().copy())
        return copy.to(tokens.device).roll(shift, 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        return None, grad.roll(-ctx.shift, 0), None


class MixtureOfExperts(nn.Module):
    """Top-1 routing with a fixed capacity for each expert."""

    def __init__(self, width: int, experts: int, capacity: int) -> None:
        super().__init__()
        self.group = object()
        self.capacity = capacity
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, 4 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 4 * width, width) / (4 * width) ** 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(x)
        weight, expert = self.gate(h).softmax(-1).max(-1)
        chosen = F.one_hot(expert, self.gate.out_features)
        place = (chosen.cumsum(0) * chosen).sum(-1) - 1
        slot = F.one_hot(place.clamp(max=self.capacity), self.capacity + 1)[:, :-1]
        route = (chosen[:, :, None] * slot[:, None, :]).to(h.dtype)
        tokens = Dispatch.apply(self.group, torch.einsum("tec,td->ecd", route, h), 1)
        tokens = Dispatch.apply(self.group, F.gelu(tokens @ self.up) @ self.down, -1)
        return x + torch.einsum("tec,ecd->td", route * weight[:, None, None], tokens)


def moe(scale: float = 1) -> Workload:
    """Eight calls of a custom autograd function in each forward pass."""
    width, capacity = scaled(128, scale), scaled(48, scale)
    layers = [MixtureOfExperts(width, 8, capacity) for _ in range(4)]
    body = nn.Sequential(*layers, nn.Linear(width, 10))
    return classifier(body, torch.randn(scaled(256, scale), width), 10)


def gpt2_124m(scale: float = 1) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    heads = scaled(12, scale)
    config = GPT2Config(n_embd=64 * heads, n_head=heads, use_cache=False)
    return causal_lm(GPT2LMHeadModel(config), config.vocab_size, scaled(8, scale), 1024)


def resnet50(scale: float = 1) -> Workload:
    import timm

    channels = tuple(scaled(count, scale) for count in (64, 128, 256, 512))
    body = timm.create_model("resnet50", channels=channels)
    return classifier(body, torch.randn(scaled(32, scale), 3, 224, 224), 1000)


WORKLOADS = {
    build.__name__: build for build in (mlp, resnet18, mobilenet, bert, gpt2, llama_lora, gru, moe)
}
# These run only when they are named, or counted.
LARGE = {build.__name__: build for build in (gpt2_124m, resnet50)}


def load(name: str, device: str = "cpu", scale: float = 1) -> Workload:
    torch.manual_seed(0)
    model, inputs, loss = (WORKLOADS | LARGE)[name](scale)
    return Workload(model.to(device), {key: x.to(device) for key, x in inputs.items()}, loss)
