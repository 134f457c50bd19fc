"""Portable training graphs, in stock onnxruntime."""

import io
import warnings

import graphs
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graphs import node
from operator_cases import CASES
from torch import nn

from onnxruntime_training import differentiate

# Their gradients need shapes, in at least some of their forms.
NOT_PORTABLE = """AffineGrid CausalConvWithState CenterCropPad Col2Im ConvTranspose CumProd DFT
DeformConv Det Einsum GRU GridSample LSTM LinearAttention LogCumSumExp LpPool MaxRoiPool MaxUnpool
RNN ReduceProd Resize RoiAlign STFT ScatterND ortt::GruScan ortt::LstmScan ortt::Unfold
ortt::RaggedMatMul"""


def stock(model, feeds):
    assert [entry.domain for entry in model.opset_import] == [""]
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8), nn.ReLU()),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4)),
        *(nn.Hardswish(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.norm = nn.LayerNorm(8)
        self.project = nn.Linear(8, 24)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, tokens):
        x = self.embed(tokens)
        parts = self.project(self.norm(x)).split(8, dim=-1)
        heads = (part.view(*tokens.shape, 2, 4).transpose(1, 2) for part in parts)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        logits = (x + self.mix(x)) @ self.embed.weight.T
        return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])


@pytest.mark.parametrize(
    ("make", "example"),
    [
        (
            lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3), nn.LogSoftmax(1)),
            lambda batch: torch.randn(batch, 5),
        ),
        (cnn, lambda batch: torch.randn(batch, 3, 18, 17)),
        (Transformer, lambda batch: torch.randint(11, (batch, 6))),
    ],
    ids=["mlp", "cnn", "transformer"],
)
def test_onnxruntime_gives_eagers_gradients_at_any_batch_size(make, example):
    module, file = make(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (example(2),),
            file,
            dynamo=False,
            do_constant_folding=False,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING,
        )
    parameters = dict(module.named_parameters())
    trained = differentiate(onnx.load_from_string(file.getvalue()), parameters, portable=True)
    onnx.checker.check_model(trained, full_check=True)
    for batch in (1, 5):
        x = example(batch)
        y = module(x)
        seed = torch.randn_like(y)
        expected = [y.detach(), *torch.autograd.grad(y, list(parameters.values()), seed)]
        actual = stock(trained, {"x": x.numpy(), "y_grad": seed.numpy()})
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_rule_is_the_same_in_onnxruntime_or_is_refused(case):
    model, feeds = case.in_float32()
    for name, y in zip(case.seeded, graphs.compiled(model)(feeds.values()), strict=False):
        feeds[f"{name}_grad"] = np.asarray(
            np.random.default_rng(0).standard_normal(y.shape), y.dtype
        )
    try:
        portable = differentiate(model, case.wrt, case.seeded, portable=True)
    except NotImplementedError as error:
        assert case.op in NOT_PORTABLE.split() and "no form in standard operators" in str(error)
        return
    if any(n.op_type == "Dropout" for n in portable.graph.node):
        return  # See the next test.
    portable.opset_import[0].version = min(portable.opset_import[0].version, 24)
    expected = graphs.compiled(differentiate(model, case.wrt, case.seeded))(feeds.values())
    for ours, theirs in zip(stock(portable, feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_dropout_draws_one_mask_for_both_directions():
    x = np.ones(4000, np.float32)
    constants = {"ratio": np.array(0.25, np.float32), "training": np.array(True)}
    nodes = [node("Dropout", [a, "ratio", "training"], [b]) for a, b in ("xh", "hy")]
    trained = differentiate(graphs.model(nodes, {"x": x}, ["y"], constants), ["x"], portable=True)
    session = onnxruntime.InferenceSession(trained.SerializeToString())
    (y, gradient), (later, _) = (session.run(None, {"x": x, "y_grad": x}) for _ in range(2))
    assert (y != later).any()
    assert abs((y > 0).mean() - 0.75**2) < 0.05
    np.testing.assert_allclose(gradient, y, rtol=1e-6)
