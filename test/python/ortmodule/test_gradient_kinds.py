"""Autograd may hand backward a tensor that is lazy, sparse or of another class."""

import pytest
import torch
from harness import Twins, around, strict, variable
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})


class Giving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, convert):
        ctx.convert = convert
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.convert(gradient), None


KINDS = {
    "lazy zeros": lambda g: torch._efficientzerotensor(g.shape),
    "part of lazy zeros": lambda g: torch._efficientzerotensor((len(g) + 5, *g.shape[1:]))[5:],
    "lazily negated": lambda g: torch.complex(g, g).conj().imag,
    "sparse": lambda g: g.to_sparse(),
    "expanded": lambda g: g[:1, :1].expand_as(g),
    "subclass": lambda g: g.as_subclass(Tagged),
}


def assert_same_gradients(module, loss):
    twins = Twins(module)
    for rows in (3, 3, 5):
        x = variable(rows, 4)
        expected, actual = (
            torch.autograd.grad(
                loss(m(x), x), list(m.parameters()), allow_unused=True, materialize_grads=True
            )
            for m in twins
        )
        torch.testing.assert_close(actual, [g.to_dense() + torch.zeros(g.shape) for g in expected])
    assert twins.report.runtime_calls >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_gradient_of_a_result(kind):
    loss = lambda y, _: Giving.apply(y, KINDS[kind]).square().sum()
    assert_same_gradients(nn.Linear(4, 2, bias=False), loss)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"sparse"}))
def test_gradient_from_a_function(kind):
    assert_same_gradients(around(lambda h: Giving.apply(h, KINDS[kind])), lambda y, _: y.sum())


def test_sign_of_a_concatenation():
    assert_same_gradients(nn.Linear(4, 4), lambda y, x: torch.cat([x, y]).sgn().sum())


def test_gradient_penalty_on_an_l1_loss():
    def penalty(y, x):
        return torch.autograd.grad(y.abs().sum(), x, create_graph=True)[0].square().sum()

    assert_same_gradients(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), penalty)


def test_what_cannot_be_read_is_an_error():
    module, x = strict(nn.Linear(4, 2)), variable(3, 4)
    with pytest.raises(RuntimeError, match="class Wrapper"):
        module(x).backward(Wrapper(torch.ones(3, 2)))
    with pytest.raises(RuntimeError, match="zeros that has no memory"):
        module(torch._efficientzerotensor((5, 4))[2:])
    y = module(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward mode"):
        torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones(3, 2), torch.ones(3, 2)))
