"""Layers that are spelled out become single operators, and near misses stay as they are."""

import math

import numpy as np
import pytest
import torch
import transformers
from exports import export, stock
from harness import Lambda, NearTwins, Twins, observe_step, stateless, strict, variable, weight
from rewrite_log import kernels_of
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import Trainer

ATTENTION = {"ortt::Attention", "ortt::AttentionGrad"}
CROSS_ENTROPY = {"ortt::CrossEntropy", "ortt::CrossEntropyGrad"}


def compare(function, make_inputs, dtype=torch.float64, **weights):
    """Against eager at two lengths. Returns the kernels that ran."""
    module = Lambda(function, **weights) if weights else stateless(function)
    twins = NearTwins(module.to(dtype))
    with kernels_of(twins.ours) as kernels:
        for length in (7, 53):
            twins.step(*(x.to(dtype) if x.is_floating_point() else x for x in make_inputs(length)))
    return kernels


def heads(*batch, key_batch=None, width=8):
    """Queries, keys and values, and a mask that shows each query at least one key."""

    def make(length):
        others = batch if key_batch is None else key_batch
        keep = torch.rand(length, length + 2) < 0.6
        keep[:, 1] = True
        shapes = [(*batch, length, width), (*others, length + 2, width), (*others, length + 2, 5)]
        return [*(variable(*shape) for shape in shapes), keep]

    return make


def with_a_blind_query(length):
    *operands, keep = heads(2, 3)(length)
    keep[2] = False
    return [*operands, keep]


def additive(keep, like, hidden=-1e4):
    return torch.zeros_like(keep, dtype=like.dtype).masked_fill(~keep, hidden)


def plain(q, k, v, keep):
    return (q @ k.mT * 0.3 + additive(keep, q)).softmax(-1) @ v


def filled(fill):
    return lambda q, k, v, keep: (q @ k.mT / 3).masked_fill(~keep, fill).softmax(-1) @ v


SPELLINGS = {
    "added mask": plain,
    "no scale or mask": lambda q, k, v, _: (q @ k.mT).softmax(3) @ v,
    "scaled operands": lambda q, k, v, _: ((q * 0.6) @ (k.mT * 0.5)).softmax(-1) @ v,
    "scale from a size": lambda q, k, v, _: (q @ k.mT / q.size(2) ** 0.5).softmax(-1) @ v,
    "filled with -inf": filled(-math.inf),
    "filled with -1e9": filled(-1e9),
    "where": lambda q, k, v, keep: torch.where(keep, q @ k.mT, -1e30).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_reaches_its_kernel(provider, name):
    assert compare(SPELLINGS[name], heads(2, 3), torch.float32) >= ATTENTION


@pytest.mark.parametrize(
    "inputs", [heads(6), heads(2, 2, 3), heads(2, 3, key_batch=(2, 1))], ids=["3", "5", "shared"]
)
def test_attention_of_other_ranks_and_with_shared_keys(inputs):
    assert compare(plain, inputs) >= ATTENTION


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_in_half_types_with_a_float32_softmax(dtype):
    def function(q, k, v, keep):
        return (q @ k.mT * 0.3 + additive(keep, q.float())).softmax(-1).to(dtype) @ v

    assert compare(function, heads(2, 3), dtype) >= ATTENTION


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mask_that_is_added_in_a_half_type_still_absorbs_the_scores(rewrites, dtype):
    compare(plain, with_a_blind_query, dtype)
    rewrites.assert_left("attention", "not added in a half type")


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (plain, heads(2, 3, key_batch=(1, 3))),
        (plain, heads(1, key_batch=(2, 3))),
        (plain, heads(2, 2, width=300)),
        (filled(-1e9), heads(1, 1)),
        (lambda q, k, v, keep: plain(q[:, :, :1], k, v, keep[:1]), heads(2, 3)),
        (lambda q, k, v, _: (q @ k.mT).softmax(-2) @ v, heads(2, 3)),
        (lambda q, k, v, keep: plain(q, k, v, keep.expand(4, 1, 1, -1, -1)), heads(2, 3)),
    ],
    ids=[
        "keys broadcast",
        "queries broadcast",
        "wide",
        "one head",
        "one query",
        "other axis",
        "larger mask",
    ],
)
def test_attention_keeps_its_meaning_at_shapes_that_the_kernel_declines(rewrites, function, inputs):
    assert not compare(function, inputs) & ATTENTION
    assert rewrites.count("attention") > 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v, _: ((w := (q @ k.mT).softmax(-1)) @ v, w), "also read elsewhere"),
        (lambda q, k, v, _: (q @ k.mT + v[..., None, :, 0]).softmax(-1) @ v, "needs no gradient"),
        (lambda q, k, v, _: (q @ k[0, 0].T).softmax(-1) @ v, "transposed batch"),
        (filled(-2.0), "-1e9 or less"),
        (lambda q, k, v, keep: (q @ k.mT + keep * 2 + keep).softmax(-1) @ v, "is expected"),
        (lambda q, k, v, _: (q.detach() @ k.detach().mT).softmax(-1) @ v, "more than one operand"),
        (lambda q, k, v, _: (q @ k.mT).double().softmax(-1).float() @ v, "precision"),
        (lambda q, k, v, _: (q @ k.mT).softmax(-1).half().float() @ v, "precision"),
        (lambda q, k, v, _: ((q @ k.mT).tanh() * 2).softmax(-1) @ v, "there is node"),
    ],
)
def test_near_misses_of_attention(rewrites, function, reason):
    twins = Twins(stateless(function), rtol=2e-3, atol=2e-3)  # One rounds to float16.
    with kernels_of(twins.ours) as kernels:
        twins.step(*heads(2, 3)(7)).step(*heads(2, 3)(9))
    assert not kernels & ATTENTION
    rewrites.assert_left("attention", reason)


@pytest.mark.parametrize(
    "function",
    [
        filled(-1e9),
        filled(torch.finfo().min),
        lambda q, k, v, keep: (q @ k.mT + additive(keep, q, torch.finfo().min)).softmax(-1) @ v,
        lambda q, k, v, keep: (q @ k.mT + additive(keep, q, -math.inf)).softmax(-1) @ v,
    ],
    ids=["-1e9", "lowest", "lowest added", "-inf added"],
)
def test_a_query_that_sees_no_key_gives_what_eager_gives(provider, function):
    assert compare(function, with_a_blind_query, torch.float32) >= ATTENTION


@pytest.mark.parametrize("hidden", [torch.finfo().min, -math.inf])
@pytest.mark.parametrize("rows", [1, None], ids=["padding", "causal"])
def test_trailing_keys_that_an_added_mask_hides_are_skipped(hidden, rows):
    def inputs(length):
        keep = torch.ones(length, length + 2, dtype=torch.bool).tril(3)[:rows]
        return *heads(2, 3)(length)[:3], additive(keep, torch.ones(1), hidden)

    def function(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    assert compare(function, inputs, torch.float32) >= ATTENTION
    q, k, v, mask = (x.detach() for x in inputs(100))
    v[:, :, -1] = math.nan
    assert strict(stateless(function))(q, k, v, mask)[:, :, :48].isfinite().all()


def test_replaced_scores_spread_no_nan(provider):
    def function(q, k, v, keep):
        y = filled(-math.inf)(q, k, v.detach(), keep)
        return y.nan_to_num(), y.isnan()

    assert compare(function, with_a_blind_query, torch.float32) >= ATTENTION
    q, k, v, keep = (x.detach() for x in heads(2, 3)(7))
    k[:, :, 0], keep[:, 0] = math.nan, False
    Twins(stateless(function)).step(q, k, v, keep)


def test_attention_drops_the_weights_that_dropout_would(monkeypatch):
    def step(disabled):
        monkeypatch.setenv("ORTT_DISABLE", disabled)
        module = strict(stateless(lambda q, k, v, _: F.dropout((q @ k.mT).softmax(-1), 0.4) @ v))
        torch.manual_seed(3)
        with kernels_of(module) as kernels:
            results = [observe_step(module, heads(2, 3)(length), {}) for length in (7, 53)]
        assert (kernels >= ATTENTION) == (not disabled)
        return results

    torch.testing.assert_close(step(""), step("attention"), rtol=1e-4, atol=1e-5)


def test_tensors_that_eager_does_not_save_may_change_before_backward():
    def function(x, q, k, v, mask):
        centred = x - x.mean(-1, keepdim=True)
        normalized = centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
        return (q @ k.mT + mask).softmax(-1) @ v, normalized + x * 0.5 * (1 + (x / 2**0.5).erf())

    gradients = []
    leaves = [variable(4, 6), *heads(2, 3)(7)[:3]]
    for module in Twins(stateless(function)):
        x, mask = leaves[0] * 1, torch.arange(9.0)
        attended, normalized = module(x, *leaves[1:], mask)
        for tensor in (x, mask, attended):
            tensor.mul_(2)
        gradients.append(torch.autograd.grad(attended.sin().sum() + normalized[0, 0], leaves))
    torch.testing.assert_close(*gradients)


def layer_norm(x, variance_axis=-1, power=2):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(power).mean(variance_axis, keepdim=True) + 1e-5).sqrt()


def twice_centred(m, x):
    mean = x.mean((1, 2), keepdim=True)
    return m.w * ((x - mean) * ((x - mean).square().mean((1, 2), keepdim=True) + 0.1).rsqrt())


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def rotary(x, cos, sin, split=4):
    return x * cos + torch.cat([-x[..., split:], x[..., :split]], -1) * sin


def tables(x):
    """Their halves differ, unlike a model's."""
    angles = torch.arange(x[0].numel()).to(x.dtype).view(x[0].shape)
    return angles.cos(), angles.sin()


def compare_layer(function, dtype=torch.float64):
    return compare(function, lambda n: [variable(3, n, 8)], dtype, w=weight(8), b=weight(8))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("layer-norm", lambda m, x: layer_norm(x) * m.w + m.b),
        ("layer-norm", lambda m, x: layer_norm(x) * m.w + x),
        ("layer-norm", twice_centred),
        ("rms-norm", lambda m, x: m.w * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())),
        ("rms-norm", lambda m, x: x * ((x * x).mean(1, keepdim=True) + 1e-6).rsqrt()),
        ("gelu", lambda m, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu", lambda m, x: x * ((torch.erf(x * 0.5**0.5) + 1) / 2)),
        ("gelu", lambda m, x: tanh_gelu(x)),
        ("rotary", lambda m, x: rotary(x, *tables(x))),
        ("rotary", lambda m, x: rotary(x, m.w, m.b)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_are_recognized(rewrites, name, function, dtype):
    compare_layer(function, dtype)
    assert rewrites.count(name) == 1


@pytest.mark.parametrize("trains_tables", [False, True])
@pytest.mark.parametrize(("split", "sines"), [(32, 64), (-32, 64), (31, 64), (32, 1)])
def test_rotary_of_equal_halves_is_element_wise(provider, trains_tables, split, sines):
    def inputs(length):
        cos, sin = (torch.randn(length, n).requires_grad_(trains_tables) for n in (64, sines))
        return variable(3, length, 64), cos, sin

    kernels = compare(lambda *operands: rotary(*operands, split), inputs, torch.float32)
    assert ("Concat" not in kernels) == (abs(split) == 32 and sines == 64)


@pytest.mark.parametrize(
    ("name", "function", "reason"),
    [
        ("layer-norm", lambda m, x: layer_norm(x, variance_axis=1), "the same axes"),
        ("layer-norm", lambda m, x: layer_norm(x, power=4), "the number 2"),
        ("rms-norm", lambda m, x: x / ((s := (x * x).mean(1, True)) + 0.1).sqrt() + s, "elsewhere"),
        ("gelu", lambda m, x: x * 0.5 * (1 + torch.erf(x / 1.4142)), "the number 1.41421356"),
        ("gelu", lambda m, x: tanh_gelu(x, cubic=0.0447), "the number 0.044715"),
        (
            "rotary",
            lambda m, x: x * m.w + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * m.b,
            "plain slices",
        ),
    ],
)
def test_near_misses_of_layers(rewrites, name, function, reason):
    compare_layer(function)
    rewrites.assert_left(name, reason)


def labelled(length):
    labels = torch.randint(6, (3, length))
    return variable(3, length, 6), labels


def with_ignored(labels):
    return labels.masked_fill(labels == 2, -100)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: -x.log_softmax(-1).gather(2, y[..., None]),
        lambda x, y: x.mT.log_softmax(1).gather(1, y[:, None]),
        lambda x, y: F.nll_loss(x.log_softmax(2).flatten(0, 1), with_ignored(y).flatten()),
        lambda x, y: F.nll_loss(x.mT.log_softmax(1), with_ignored(y), reduction="none"),
    ],
)
def test_cross_entropy_reaches_its_kernel(provider, function):
    assert compare(function, labelled, torch.float32) >= CROSS_ENTROPY


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.log_softmax(1).gather(2, y[..., None]),
        lambda x, y: x.log_softmax(2).gather(2, torch.stack([y, 5 - y], 2)),
        lambda x, y: x[:, :6].log_softmax(1).reshape(-1, 6).gather(1, y[:, :6].reshape(-1, 1)),
    ],
    ids=["other axis", "two labels", "other axis of the same size"],
)
def test_other_gathers_from_a_log_softmax_keep_their_meaning(rewrites, function):
    assert not compare(function, labelled) & CROSS_ENTROPY
    assert rewrites.count("cross-entropy") > 0


def test_log_probabilities_that_are_returned_stay(rewrites):
    compare(lambda x, y: ((p := x.log_softmax(-1)).gather(2, y[..., None]), p), labelled)
    rewrites.assert_left("cross-entropy", "also read elsewhere")


@pytest.mark.parametrize("rows", [3, 1], ids=["kernel", "formula"])
def test_second_derivatives_through_every_layer(rewrites, rows):
    def function(x, labels):
        q = rotary(tanh_gelu(layer_norm(x)), *tables(x), split=32)
        attended = (q @ x.mT).masked_fill(labels[:, None] == 1, -1e9).softmax(-1) @ x
        return (
            attended.log_softmax(-1 if rows > 1 else 1).gather(2, labels[..., None]).square().sum()
        )

    twins = Twins(stateless(function))
    for length in (7, 9):
        x, labels = (
            variable(rows, length, 64, dtype=torch.float64),
            torch.randint(8, (rows, length)),
        )
        results = []
        for module in twins:
            (first,) = torch.autograd.grad(module(x, labels), x, create_graph=True)
            results.append([first, *torch.autograd.grad(first.square().sum(), x)])
        torch.testing.assert_close(*results)
    assert all(map(rewrites.count, ["attention", "layer-norm", "gelu", "rotary", "cross-entropy"]))


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "bert": ({"intermediate_size": 48}, ["layer-norm", "gelu"]),
    "distilbert": ({"hidden_dim": 48}, ["layer-norm", "gelu"]),
    "gpt2": ({"bos_token_id": 0, "eos_token_id": 0}, ["layer-norm", "gelu"]),
    "llama": ({"intermediate_size": 48, "num_key_value_heads": 2}, ["rms-norm", "rotary"]),
}


class Encoder(nn.Module):
    def __init__(self, name, implementation):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            name, **SIZES, **MODELS[name][0], use_cache=False
        )
        self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        self.model.get_input_embeddings().padding_idx = None  # An export does not keep it.
        for parameter in self.parameters():  # An export would merge those that are equal.
            parameter.data += torch.randn_like(parameter) / 10
        self.eval()

    def forward(self, tokens):
        return self.model(input_ids=tokens, attention_mask=(tokens > 0).long())[0]


def padded(rows, length):
    tokens = torch.randint(1, 50, (rows, length))
    tokens[1, length // 2 :] = 0
    return tokens


@pytest.mark.parametrize("name", MODELS)
def test_eager_attention_of_hugging_face(name):
    twins = NearTwins(Encoder(name, "eager"))
    with kernels_of(twins.ours) as kernels:
        twins.step(padded(2, 7)).step(padded(3, 12))
    assert kernels >= ATTENTION
    assert "Softmax" not in kernels


def assert_file_trains_as(module, path, tokens):
    expected = module(tokens)
    target = torch.randn_like(expected)
    F.mse_loss(expected, target).backward()
    trainer = Trainer(path, loss="mse")
    (predicted,) = trainer.predict({"x": tokens}).values()
    np.testing.assert_allclose(predicted, *stock(path, x=tokens.numpy()), rtol=1e-4, atol=1e-5)
    gradients = trainer.gradients({"x": tokens, "target": target})
    reached = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert reached.keys() == gradients.keys()
    for name, gradient in reached.items():
        np.testing.assert_allclose(gradients[name], gradient, rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_exports_of_hugging_face(rewrites, tmp_path, name, implementation):
    module = Encoder(name, implementation)
    path = export(module, padded(2, 7), tmp_path / "model.onnx", opset=14)
    assert_file_trains_as(module, path, padded(3, 7))
    assert all(map(rewrites.count, ["attention", *MODELS[name][1]]))


@pytest.mark.parametrize("opset", [11, 17])
def test_exports_with_an_old_softmax_and_a_loss(rewrites, tmp_path, opset):
    def function(m, tokens):
        x = m.table(tokens).view(-1, 7, 2, 4).transpose(1, 2)
        attended = (x @ x.transpose(2, 3) / 2).softmax(-1) @ x
        log_p = attended.transpose(2, 3).flatten(1, 2).log_softmax(1)
        return F.nll_loss(log_p, tokens % 8, reduction="none") if opset > 11 else attended

    module = Lambda(function, table=nn.Embedding(50, 8))
    path = export(module, padded(2, 7), tmp_path / "model.onnx", opset=opset)
    assert_file_trains_as(module, path, padded(3, 7))
    assert rewrites.count("attention") > 0
