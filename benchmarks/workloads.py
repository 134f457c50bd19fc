"""The eight training workloads on which speed and memory are stated.

Each builder returns a model in training mode, keyword inputs for it, and a
function from the model's output to a scalar loss. Nothing is downloaded:
weights and data are random, from a fixed seed.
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


def mlp() -> Workload:
    """Small enough that per-operator overhead counts."""
    body = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    return classifier(body, torch.randn(32, 784), 10)


def resnet18() -> Workload:
    import timm

    return classifier(timm.create_model("resnet18", num_classes=10), torch.randn(16, 3, 64, 64), 10)


def mobilenet() -> Workload:
    """Depthwise convolutions and batch norm: bound by memory traffic."""
    import timm

    body = timm.create_model("mobilenetv2_100", num_classes=10)
    return classifier(body, torch.randn(16, 3, 96, 96), 10)


def bert() -> Workload:
    """The shape of MiniLM-L6, with dropout and a padded batch."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    lengths = torch.tensor([128, 120, 97, 80, 64, 51, 40, 33])
    mask = (torch.arange(128) < lengths[:, None]).long()
    inputs = {
        "input_ids": torch.randint(1, config.vocab_size, (8, 128)) * mask,
        "attention_mask": mask,
        "labels": torch.randint(2, (8,)),
    }
    return Workload(BertForSequenceClassification(config).train(), inputs, lambda out: out.loss)


def gpt2() -> Workload:
    """Tied embeddings, dropout and a full-size vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=256, n_layer=4, n_head=4, use_cache=False)
    return causal_lm(GPT2LMHeadModel(config), config.vocab_size, 4, 256)


def llama_lora() -> Workload:
    """Frozen weights, rotary embeddings, RMS norm and grouped-query attention."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return causal_lm(get_peft_model(LlamaForCausalLM(config), lora), config.vocab_size, 2, 512)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(5000, 128)
        self.rnn = nn.GRU(128, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, 20)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.rnn(self.embed(x))[0][:, -1])


def gru() -> Workload:
    return classifier(Tagger(), torch.randint(5000, (16, 64)), 20)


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


def moe() -> Workload:
    """Eight calls of a custom autograd function in each forward pass."""
    body = nn.Sequential(*(MixtureOfExperts(128, 8, 48) for _ in range(4)), nn.Linear(128, 10))
    return classifier(body, torch.randn(256, 128), 10)


WORKLOADS = {
    build.__name__: build for build in (mlp, resnet18, mobilenet, bert, gpt2, llama_lora, gru, moe)
}


def load(name: str, device: str = "cpu") -> Workload:
    torch.manual_seed(0)
    model, inputs, loss = WORKLOADS[name]()
    return Workload(model.to(device), {key: x.to(device) for key, x in inputs.items()}, loss)
