"""The GPU's own kernels for attention and for recurrent layers."""

import pytest
import torch
from checker import Checker, inset
from harness import NearTwins, stateless, variable
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import profile

pytestmark = pytest.mark.usefixtures("gpu")


def wide(*shape):
    return variable(*shape, dtype=torch.float64)


def methods(check, *operators):
    steps = [step for op in operators for step in check.steps(op)]
    assert len(steps) >= len(operators)
    return {step.partition(" using ")[2] for step in steps}


def attention_methods(check):
    return methods(check, "ortt::Attention", "ortt::AttentionGrad")


# A tile has 32 rows of the other side, and a work-group 256 of its own.
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.many_kernels
def test_attention_around_its_tiles(is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    check = Checker(attend, [torch.clone])
    for queries, keys in ((5, 31), (32, 32), (33, 33), (257, 40), (40, 257), (290, 290)):
        check(wide(2, 4, queries, 8), wide(2, 2, keys, 8), wide(2, 2, keys, 4))
        assert attention_methods(check) == {"tiles"}


def test_attention_with_masks_that_hide_whole_tiles_and_rows():
    check = Checker(F.scaled_dot_product_attention, [inset])
    mask = torch.rand(2, 1, 9, 70) < 0.7
    mask[0, :, :, :64] = mask[1, :, 3] = False
    for given in (mask, torch.randn(9, 70, dtype=torch.float64).where(mask[0, 0], -torch.inf)):
        check(wide(2, 3, 9, 5), wide(2, 3, 70, 5), wide(2, 3, 70, 3), given)
        assert attention_methods(check) == {"tiles"}


@pytest.mark.many_kernels
def test_only_heads_that_fit_in_registers_take_tiles():
    check = Checker(F.scaled_dot_product_attention, [torch.clone])
    for width, method in ((64, "tiles"), (65, "products")):
        check(*(wide(2, 2, 19, width) for _ in range(3)))
        assert attention_methods(check) == {method}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.many_kernels
def test_attention_reads_halves(dtype):
    twins = NearTwins(stateless(lambda q, k, v: F.scaled_dot_product_attention(q, k, v) * 2))
    for length in (9, 40):
        with profile(twins.ours) as recorded:
            twins.step(*(variable(2, 3, length, 16, dtype=dtype) for _ in range(3)))
        steps = [e.description for e in recorded._events if "Attention" in e.operator]
        assert len(steps) == 2
        assert all(f" of {str(dtype).removeprefix('torch.')}[" in step for step in steps)


# One launch runs all the steps up to a width of 256.
@pytest.mark.parametrize(
    "width", [5, *(pytest.param(n, marks=pytest.mark.long) for n in (256, 257))]
)
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrence(layer, width):
    check = Checker(layer(3, width, bidirectional=width == 5).double(), [torch.clone])
    for steps, batch in ((4, 3), (2, 2)):
        check(wide(steps, batch, 3))
    scan = f"ortt::{layer.__name__.title()}Scan"
    assert methods(check, scan, f"{scan}Grad") == {"one launch" if width <= 256 else ""}


@pytest.mark.parametrize("pick", [lambda y: y[0], lambda y: y[1][1]], ids=["states", "cell"])
@pytest.mark.many_kernels
def test_lstm_with_one_gradient_and_an_initial_state(pick):
    class Picked(nn.LSTM):
        def forward(self, x, h, c):
            return pick(super().forward(x, (h, c)))

    check = Checker(Picked(3, 6).double(), [torch.clone])
    for steps in (4, 2):
        check(wide(steps, 2, 3), wide(1, 2, 6), wide(1, 2, 6))
