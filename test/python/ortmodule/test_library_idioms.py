"""Idioms from model libraries, each of which must still be captured as one graph."""

import types

import pytest
import torch
from harness import Lambda, Twins, stateless, strict, variable, weight
from torch import nn


def steps(module):
    twins = Twins(module).step(variable(3, 4)).step(variable(5, 4)).step(variable(2, 4))
    assert (twins.report.captures, twins.report.runtime_calls) == (1, 3)
    return twins


def test_code_for_export_is_not_taken():
    steps(stateless(lambda x: x * (2 if torch.compiler.is_exporting() else 3)))


def test_code_that_only_dynamo_can_follow_is_not_taken():
    def forward(x):
        if torch.compiler.is_compiling():
            scan = torch._higher_order_ops.associative_scan
            return scan(torch.add, x, dim=1, combine_mode="generic")
        return x.cumsum(1)

    steps(stateless(forward))


def test_compiled_function_inside_forward():
    inner = torch.compile(torch.sin, backend="eager")
    steps(Lambda(lambda m, x: inner(x * m.w), w=weight(4)))


def test_list_of_tensors_that_is_stored_again():
    def forward(m, x):
        m.anchors = [anchor.to(x.dtype) for anchor in m.anchors]
        m.states = (x * m.w, x + m.anchors[0])
        return m.states[0] * m.states[1]

    twins = Twins(Lambda(forward, w=weight(4), anchors=[torch.rand(4), torch.rand(2)], states=()))
    assert [twins.step(variable(n, 4)).report.captures for n in (3, 5, 2, 4)] == [1, 2, 2, 2]
    torch.testing.assert_close(twins.ours.states, twins.eager.states)
    torch.testing.assert_close(twins.ours.anchors, twins.eager.anchors)


def test_set_up_in_a_forward_whose_steps_depend_on_what_is_known_of_sizes():
    def forward(m, x):
        m.config.kind = m.config.kind or "filled in"
        before = x[:, :][:, : x.shape[1]]
        return m.layer(before) + x[:, :2]

    module = Lambda(forward, layer=nn.Linear(4, 2), config=types.SimpleNamespace(kind=None))
    assert steps(module).ours.config.kind == "filled in"


def test_view_of_an_input_that_is_made_to_require_a_gradient():
    def forward(m, x):
        (view := x[:, None]).requires_grad = True
        return (view * m.w).sin() * (2 if view.requires_grad else 3)

    twins = Twins(Lambda(forward, w=weight(4)))
    for rows in (3, 5):
        twins.step(x := torch.randn(rows, 4))
        assert (x.requires_grad, x._version) == (False, 0)
    assert twins.report.captures == 1


@pytest.mark.parametrize("use", [lambda x, leaf: leaf[0], lambda x, leaf: (x.add_(1), leaf * 2)[1]])
def test_such_a_view_may_not_be_returned_or_changed(use):
    with pytest.raises(RuntimeError, match="changes or returns its memory"):
        strict(stateless(lambda x: use(x, x[None].requires_grad_())))(torch.ones(3))
