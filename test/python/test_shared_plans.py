"""Repeated layers share plans. Each case is against eager, with near misses that must not share."""

import pytest
import torch
from harness import Lambda, Twins, strict, variable
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import profile

WIDTH, DEPTH = 6, 7


class Layer(nn.Module):
    """Long enough to be worth sharing. It begins and ends with nodes that could fuse."""

    def __init__(self, twist):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(24))
        self.twist = twist

    def forward(self, x, other):
        y = x.sin()
        for index, linear in enumerate(self.linears):
            y = linear(y).tanh() * y.cos()
            if index == 11:
                y = self.twist(y, x, other)
        return x + y


def chain(m, x, other):
    for layer in m.layers:
        x = layer(x, other)
    return x


def with_every_output(m, x, other):
    outputs = [x]
    for layer in m.layers:
        outputs.append(layer(outputs[-1], other))
    return outputs[1:]


def stack(twist, odd_one=None, forward=chain):
    twists = [odd_one if odd_one and index == 3 else twist for index in range(DEPTH)]
    return Lambda(forward, layers=nn.ModuleList(map(Layer, twists))).double()


def batch(rows):
    return variable(rows, 5, WIDTH, dtype=torch.float64), torch.randn(rows, 5, WIDTH).double()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


TWISTS = {
    "constant": (lambda y, x, other: y * 2, lambda y, x, other: y * 3),
    "wiring": (lambda y, x, other: y - x, lambda y, x, other: x - y),
    "other input": (lambda y, x, other: y * other, lambda y, x, other: y * x),
    "attribute": (lambda y, x, other: y.softmax(1), lambda y, x, other: y.softmax(2)),
    "shared term": (lambda y, x, other: y * other.exp(), lambda y, x, other: y * other.sin()),
    "size": (lambda y, x, other: y / len(y), lambda y, x, other: y / y.shape[1]),
    "slice": (lambda y, x, other: y + x[:, 1:2], lambda y, x, other: y + x[:, 2:3]),
    "layout": (lambda y, x, other: y.mT.contiguous().mT, lambda y, x, other: y.flip(1)),
    "detached": (lambda y, x, other: y * x, lambda y, x, other: y * x.detach()),
}


@pytest.mark.parametrize("forward", [chain, with_every_output])
@pytest.mark.parametrize("twists", TWISTS.values(), ids=TWISTS)
def test_one_layer_differs(twists, forward):
    Twins(stack(*twists, forward)).step(*batch(3)).step(*batch(4))


def test_layers_between_functions():
    module = stack(lambda y, x, other: Doubled.apply(y), lambda y, x, other: Doubled.apply(y * 2))
    Twins(module).runtime_step(*batch(3)).runtime_step(*batch(4))


@pytest.mark.parametrize("used", [0, 3, DEPTH - 1])
def test_gradient_of_one_layers_output(used):
    twins = Twins(stack(lambda y, x, other: y * other, forward=with_every_output))
    for rows in (3, 4):
        x, other = batch(rows)
        expected, actual = (torch.autograd.grad(m(x, other)[used].sum(), x) for m in twins)
        torch.testing.assert_close(actual, expected)


def test_one_tensor_as_two_inputs_of_a_layer():
    """The two inputs alias, so the layer must not overwrite either while it needs the other."""

    def forward(m, x, other):
        for layer in m.layers:
            x = layer(x, x.view(x.shape))
        return x

    twins = Twins(stack(lambda y, x, other: y + x * other, forward=forward))
    twins.step(*batch(3)).step(*batch(4))


def kernels(module, *inputs):
    wrapper = strict(module)
    with profile(wrapper) as recorded:
        wrapper(*inputs)
    return recorded


@pytest.mark.parametrize("ratio", [0, 0.3])
def test_layers_are_planned_apart_and_keep_their_names(monkeypatch, ratio):
    module = stack(lambda y, x, other: F.dropout(y, ratio))
    shared = kernels(module, *batch(3))
    monkeypatch.setenv("ORTT_DISABLE", "share-plans")
    whole = kernels(module, *batch(3))
    assert 3 <= len(shared._events) - len(whole._events) <= 2 * DEPTH  # Nothing fuses across a cut.
    assert {f"layers.{index}.linears.7" for index in range(DEPTH)} <= shared.by_layer().keys()


def test_each_layer_draws_its_own_mask_and_backward_the_same():
    def forward(m, x, other):
        masks = []
        for layer in m.layers:
            x = layer(x, other)
            masks.append(F.dropout(other * layer.linears[0].bias, 0.5))
        return x, masks

    module = stack(lambda y, x, other: y, forward=forward)
    wrapper = strict(module)
    for rows in (30, 40):
        x, other = batch(rows)
        masks = wrapper(x, other)[1]
        assert len({mask.ne(0).numpy().tobytes() for mask in masks}) == DEPTH
        for mask, layer in zip(masks, module.layers, strict=True):
            bias = layer.linears[0].bias
            [gradient] = torch.autograd.grad(mask.sum(), bias, retain_graph=True)
            torch.testing.assert_close(gradient, (mask / bias).sum((0, 1)))
