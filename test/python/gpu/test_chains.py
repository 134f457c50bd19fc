"""Fused element-wise kernels on a GPU: their totals, their vectors, and what they fuse."""

import random

import providers
import pytest
import torch
from checker import Checker, by_columns, inset
from harness import Lambda, NearTwins, Twins, stateless, strict, variable, weight
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import profile, report

pytestmark = pytest.mark.usefixtures("gpu")

CHAIN = "ortt::FusedElementwise"


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def off_by_one(x):
    """Dense, but starting one element past an aligned address."""
    return F.pad(x.detach().flatten(), [1, 0])[1:].view(x.shape)


@pytest.fixture
def separate_launches(monkeypatch):
    monkeypatch.setenv("ORTT_DISABLE", "join-launches")


@pytest.mark.usefixtures("separate_launches")
@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_norm_is_one_kernel_in_each_direction(norm):
    check = Checker(lambda x, y: norm(x + y, [64]) * 3, [torch.clone])
    for rows in (5, 300):
        check(variable(3, rows, 64), torch.randn(3, rows, 64))
        assert len(check.steps(CHAIN, forward_only=True)) == 1
        assert len(check.steps(CHAIN)) == 2


@pytest.mark.usefixtures("separate_launches")
def test_batch_norm_passes_over_its_input_twice_in_each_direction():
    check = Checker(nn.Sequential(nn.BatchNorm2d(8), nn.Tanh()), [channels_last])
    for batch in (4, 9):
        check(variable(batch, 8, 12, 12))
        assert sum(f"[{batch}, 8, 12, 12]" in step for step in check.steps(CHAIN)) == 4


# A row is cut into pieces beyond 16,384 terms, and a column beyond 256. A column has at most 128
# pieces, or 1,024 if there are fewer than 8 columns.
@pytest.mark.usefixtures("separate_launches")
@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (1, [(3, 16384), (3, 16385), (2, 16392), (1, 40000)]),
        (0, [(256, 8), (257, 8), (257, 3), (32768, 8), (32769, 8), (32769, 5), (513, 72)]),
    ],
)
@pytest.mark.many_kernels
def test_totals_in_pieces(axis, shapes):
    def standardized(x):
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) / variance.sqrt() * x.sum(axis, keepdim=True).cos(), mean

    check = Checker(standardized, [torch.clone, by_columns])
    for shape in shapes:
        check(variable(*shape, dtype=torch.float64) / 64)
        is_cut = shape[axis] > (16384 if axis else 256)
        assert any("JoinPieces" in step for step in check.steps(CHAIN)) == is_cut
    assert "cpu" not in report(check.ours).nodes_by_provider


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_of_data_far_from_zero(axis):
    ours = strict(stateless(lambda x: torch.var_mean(x, axis, correction=0)))
    outlier = torch.randn(3000, 40)
    outlier[0, 0] = 1e4
    for x in (torch.randn(3000, 40) + 1e4, outlier, torch.full((3001, 40), 12345.678)):
        expected = torch.var_mean(x.double(), axis, correction=0)
        # A piece's mean is rounded to float32, which at 1e4 moves it by 5e-4.
        torch.testing.assert_close(ours(x), expected, rtol=1e-4, atol=1e-7, check_dtype=False)


def test_vectors_are_used_only_where_they_are_whole_and_aligned():
    def vectors():
        return {text for text in providers.environment().generated_kernels() if "VECTOR(x0" in text}

    check = Checker(lambda x, y: (x * y).sinh() - y, [inset, off_by_one, torch.clone])
    before = vectors()
    check(variable(3, 7), torch.randn(7))
    assert not vectors() - before
    check(variable(3, 8), torch.randn(8))
    assert vectors() - before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.many_kernels
def test_half_tensors_are_not_widened_in_memory(dtype):
    def forward(m, x, labels):
        y = F.max_pool2d(F.conv2d(x, m.filters, groups=8), 2).flatten(2)
        return F.cross_entropy(torch.cat([y, y.softmax(2)], 1).flatten(1), labels)

    twins = NearTwins(Lambda(forward, filters=weight(8, 1, 3, 3)).to(dtype))
    for batch in (3, 5):
        with profile(twins.ours) as recorded:
            twins.step(variable(batch, 8, 6, 6, dtype=dtype), torch.arange(batch))
    kernels = "Conv", "MaxPool", "Concat", "Softmax", "ortt::CrossEntropy", "ortt::MaxPoolGrad"
    operands = [
        e.description.partition(" of ")[2] for e in recorded._events if e.operator in kernels
    ]
    assert len(operands) >= 4
    assert not any(text.startswith("float32") for text in operands)


def random_program(seed):
    """Element-wise steps, totals and broadcasts in any order, with several results."""
    draw = random.Random(seed)
    sizes = [1, 2, 5, 8, 16, 24]
    shape = [draw.choice(sizes) for _ in range(draw.choice([2, 3, 4]))]
    shape[draw.randrange(len(shape))] = draw.choice([3, 8, 40, 264, 301])
    while torch.Size(shape).numel() > 20000:
        shape[min(range(len(shape)), key=lambda a: (shape[a] == 1, shape[a]))] = 1
    axes = [draw.sample(range(len(shape)), draw.randint(1, len(shape))) for _ in range(2)]
    steps = [
        lambda a, b, _: a + b,
        lambda a, b, _: a * b.cos(),
        lambda a, b, _: a / (1 + b * b).sqrt(),
        lambda a, b, _: torch.where(a > b + 0.123, a, b.tanh()),
        lambda a, b, _: a.expand_as(a + b).sin(),
        lambda a, _, over: a.mean(over, keepdim=True),
        lambda a, b, over: b - a.mean(over, keepdim=True),
        lambda a, b, over: b * (a.var(over, correction=0, keepdim=True) + 1).rsqrt(),
        lambda a, _, over: a.mean(over).reshape(a.mean(over, keepdim=True).shape),
    ]
    plan = [
        (draw.choice(steps), draw.randrange(-2, 0), draw.randrange(-3 - at, 0), draw.choice(axes))
        for at in range(draw.randint(4, 14))
    ]
    results = [-1, *draw.sample(range(-len(plan), -1), 2)]

    def program(*values):
        values = list(values)
        for step, a, b, over in plan:
            values.append(step(values[a], values[b], over))
        return [values[at] for at in results]

    def some_input(is_whole):
        own = [size if is_whole or draw.random() < 0.5 else 1 for size in shape]
        order = draw.sample(range(len(own)), len(own)) if draw.random() < 0.5 else range(len(own))
        x = torch.empty_permuted(own, list(order), dtype=torch.float64)
        return x.normal_().requires_grad_(is_whole or draw.random() < 0.7)

    return program, [some_input(is_whole) for is_whole in (False, draw.random() < 0.5, True)]


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.many_kernels
def test_random_program(seed):
    program, inputs = random_program(seed)
    twins = Twins(stateless(program), rtol=1e-9, atol=1e-9).step(*inputs)
    assert "cpu" not in twins.report.nodes_by_provider
