"""bfloat16 and float16 parameters, and autocast: eager's types, and its values to its precision."""

import contextlib
import copy

import pytest
import torch
import transformers
from harness import Lambda, Twins, observe_step, stateless, strict, variable
from providers import on_each
from torch import nn

from onnxruntime_training import report

HALVES = [torch.bfloat16, torch.float16]


def convolutional():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(288, 5), nn.LogSoftmax(1)), torch.randn(4, 3, 8, 8)


def language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return Lambda(lambda m, x: m.model(x, labels=x).to_tuple(), model=model), torch.randint(
        40, (2, 9)
    )


def flat(seen):
    return [*seen["outputs"], *seen["gradients"].values(), *seen["state"].values()]


@pytest.mark.parametrize("make", [convolutional, language_model])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocasts", [False, True])
def test_model(make, dtype, autocasts):
    module, x = make()
    if not autocasts:
        module, x = module.to(dtype), x.to(dtype) if x.is_floating_point() else x
    ours = strict(copy.deepcopy(module))
    forward = torch.autocast("cpu", dtype) if autocasts else contextlib.nullcontext()
    expected, actual = (
        flat(observe_step(Lambda(lambda m, x: within(forward, m.inner, x), inner=m), [x], {}))
        for m in (module, ours)
    )
    assert not report(ours).aten_ops
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    for mine, theirs in zip(actual, expected, strict=True):
        # Each of a dozen layers rounds once, and eager's kernels also round inside.
        assert (mine.double() - theirs).norm() <= 4 * torch.finfo(
            dtype
        ).eps * theirs.double().norm()


def within(context, module, x):
    with context:
        return module(x)


@on_each
@pytest.mark.parametrize("dtype", HALVES)
def test_each_operator_rounds_as_eager_does(dtype):
    def chain(x, y):
        z = (x * y + 0.375) * 3
        z[1:] *= y[1:]
        return z, z.t()[0], z.float() / 7, (z > 0.3).to(dtype)

    x, y = (variable(5, 40, dtype=dtype) for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close(strict(stateless(chain))(x, y), chain(x, y), rtol=0, atol=0)


@on_each
def test_autocast_rounds_the_inputs_of_a_product_and_follows_its_regions():
    def regions(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            low = m.layer(x)
            opaque = torch.linalg.vecdot(x, x).digamma()
            with torch.autocast("cpu", enabled=False):
                return low, opaque, m.layer(x)

    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -1]])
    twins = Twins(Lambda(regions, layer=layer))
    x = torch.tensor([[1.001, 1], [2.001, 2]], requires_grad=True)
    low, _, exact = twins.step(x).ours(x)
    assert not low.any()
    assert exact.all()


def test_autocast_type_is_part_of_a_capture():
    module = strict(nn.Linear(2, 2))
    for dtype in HALVES:
        with torch.autocast("cpu", dtype):
            assert module(torch.ones(3, 2)).dtype == dtype
    assert module(torch.ones(3, 2)).dtype == torch.float32


@pytest.mark.parametrize("dtype", HALVES)
def test_backward_through_one_of_two_results(dtype):
    def forward(x):
        h = x.tanh()
        g = h.sin()
        return g + h, g * 3

    twins = Twins(stateless(forward))
    for rows, chosen in ((3, 0), (3, 1), (5, 1)):
        x = variable(rows, dtype=dtype)
        expected, actual = (torch.autograd.grad(m(x)[chosen].sum(), x) for m in twins)
        torch.testing.assert_close(actual, expected, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", HALVES)
def test_conversion_that_does_nothing(dtype):
    def forward(x):
        doubled = x * 2
        h = doubled.to(x.dtype).contiguous().type_as(x)
        h += 1
        return h, doubled

    Twins(stateless(forward)).step(variable(3, dtype=dtype)).step(variable(5, dtype=dtype))
