"""The benchmark's workloads at reduced sizes, trained on each GPU provider beside eager."""

import copy

import agreement
import pytest
import timm
import torch
import transformers as hf
import workloads
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import report

VOCABULARY = 301
LAYERS = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
LAYERS |= {"intermediate_size": 80, "vocab_size": VOCABULARY}


def images(name, **sizes):
    body = timm.create_model(name, num_classes=10, **sizes)
    return workloads.classifier(body, torch.randn(4, 3, 64, 64), 10)


def bert():
    mask = (torch.arange(24) < torch.tensor([24, 17, 5])[:, None]).long()
    inputs = {"input_ids": torch.randint(1, VOCABULARY, (3, 24)) * mask, "attention_mask": mask}
    model = hf.BertForSequenceClassification(hf.BertConfig(**LAYERS)).train()
    return workloads.Workload(model, inputs | {"labels": torch.tensor([0, 1, 1])}, lambda y: y.loss)


def gpt2():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    return workloads.causal_lm(hf.GPT2LMHeadModel(config), VOCABULARY, 3, 40)


def llama_lora():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, use_cache=False, **LAYERS))
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return workloads.causal_lm(get_peft_model(model, lora), VOCABULARY, 2, 40)


def moe():
    experts = [workloads.MixtureOfExperts(32, 4, 12) for _ in range(2)]
    return workloads.classifier(nn.Sequential(*experts, nn.Linear(32, 10)), torch.randn(40, 32), 10)


REDUCED = {
    "mlp": workloads.mlp,
    "resnet18": lambda: images("resnet18", channels=(8, 16, 24, 32), stem_width=8),
    "mobilenet": lambda: images("mobilenetv2_035"),
    "bert": bert,
    "gpt2": gpt2,
    "llama_lora": llama_lora,
    "gru": lambda: workloads.classifier(workloads.Tagger(), torch.randint(5000, (4, 7)), 20),
    "moe": moe,
}


def losses(model, workload, device):
    inputs = {name: x.to(device) for name, x in workload.inputs.items()}
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    seen = []
    for _ in range(3):
        optimizer.zero_grad()
        seen.append(workload.loss(model(**inputs)))
        seen[-1].backward()
        optimizer.step()
    return [loss.detach().cpu() for loss in seen]


def check_training(name, provider, device):
    workload = REDUCED[name]()
    workload.model.to(device)
    # Among a million inputs of ReLU6, rounding moves some across a kink. With so few pixels, one
    # such input changes the float32 gradients by percents, in eager too. float64 keeps the kinks.
    kinks = [layer for layer in workload.model.modules() if isinstance(layer, nn.ReLU6)]
    for layer in kinks:
        layer.forward = F.silu
    ours = agreement.compare(name, workload, [provider] if device == "cpu" else None)
    for layer in kinks:
        del layer.forward
    if "net" in name:  # Batch norm over a few pixels makes float32's steps chaotic, in eager too.
        workload.model.double()
        workload.inputs["x"] = workload.inputs["x"].double()
    expected = losses(copy.deepcopy(workload.model).cpu(), workload, "cpu")
    actual = losses(ours, workload, device)
    assert actual[-1] < actual[0]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    counts = report(ours)
    print(name, counts.nodes_by_provider, counts.copies)
    assert counts.nodes_by_provider.keys() == ({provider, "host"} if name == "moe" else {provider})
    assert counts.python_ops == ({"workloads.Dispatch": 4} if name == "moe" else {})
    return workload, ours


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.many_kernels] * (n == "mobilenet")) for n in REDUCED],
)
def test_trains_wholly_on_the_device_and_matches_eager(gpu, name):
    check_training(name, gpu, "cpu")


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_trains_on_cuda_tensors_and_matches_eager(name):
    workload, ours = check_training(name, "cuda", "cuda")
    captures = report(ours).captures
    # One row fewer and, where there are tokens, a shorter length.
    inputs = {k: x[1:] if len(x) > 2 else x for k, x in workload.inputs.items()}
    inputs = {
        k: x[:, :-3] if x.ndim == 2 and x.dtype == torch.int64 else x for k, x in inputs.items()
    }
    smaller = workload._replace(inputs={k: x.contiguous() for k, x in inputs.items()})
    expected = losses(copy.deepcopy(workload.model).cpu(), smaller, "cpu")
    torch.testing.assert_close(losses(ours, smaller, "cuda"), expected, rtol=1e-5, atol=0)
    assert report(ours).captures == captures
