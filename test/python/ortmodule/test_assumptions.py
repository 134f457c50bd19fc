"""Branches on data, which a capture takes to go as they went, and checks on each run."""

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, stateless, variable, weight
from torch import nn

from onnxruntime_training import ORTModule


def signed(rows, sign):
    return (torch.rand(rows, 4) * sign).requires_grad_()


def checks(x):
    if not x.isfinite().all():
        raise ValueError("not finite")
    assert x.abs().max() < 100, f"too large, in a batch of {x.shape[0]}"
    torch._check_with(ValueError, bool((x == x).all()), lambda: "NaN")
    return x.sin()


def test_checks_that_pass_leave_one_graph_and_one_that_fails_raises_the_users_error():
    twins = Twins(stateless(checks)).step(variable(3, 4)).step(variable(5, 4))
    assert (twins.report.captures, twins.report.runtime_calls) == (1, 2)
    with pytest.raises(ValueError, match="not finite"):
        twins.ours(variable(3, 4) / 0)
    with pytest.raises(AssertionError, match="in a batch of 6"):
        twins.ours(variable(6, 4) * 1e4)
    assert twins.step(variable(4, 4)).report.runtime_calls == 3


def test_each_way_has_its_capture_and_state_changes_once():
    def forward(m, x):
        hidden = m.norm(x.mul_(2))
        return m.yes(hidden) if x.sum() > 0 else m.no(hidden.sin())

    layers = {"norm": nn.BatchNorm1d(4), "yes": nn.Linear(4, 2), "no": nn.Linear(4, 3)}
    twins = Twins(Lambda(forward, **layers), rtol=1e-4, atol=1e-4)
    for rows in range(3, 9):
        twins.step(signed(rows, (-1) ** rows))
    assert (twins.report.captures, twins.report.runtime_calls) == (2, 6)


def test_check_comes_before_the_work_that_it_protects():
    twins = Twins(stateless(lambda x, i: x[i] if i.max() < len(x) else x * 2))
    for index in (1, 9, 2):
        twins.step(variable(3, 4), torch.tensor([0, index]))
    assert twins.report.runtime_calls == 3


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, n: x[:, : int(n.max())] * 2,
        lambda x, n: [part.sum(1) for part in x.split([*n.tolist(), 9 - n.sum().item()], 1)],
        lambda x, n: sum(x * i for i in range(n[0])),
        lambda x, n: x * {1: 2.0, 2: 3.0, 3: 5.0}[n[0].item()],
    ],
    ids=["int", "tolist", "range", "key"],
)
def test_numbers_from_data(forward):
    twins = Twins(stateless(forward))
    for rows, numbers in (3, [2, 3]), (4, [2, 3]), (3, [3, 4]), (5, [1, 2]), (2, [2, 3]):
        twins.step(variable(rows, 9), torch.tensor(numbers))
    assert twins.report.runtime_calls == 5


class Logged(torch.autograd.Function):
    calls = []

    @staticmethod
    def forward(ctx, x, name):
        Logged.calls.append(name)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3, None


def test_function_runs_once_and_only_on_the_way_that_is_taken():
    def forward(m, x):
        y = Logged.apply(x * m.w, "before")
        return Logged.apply(y, "yes") if x.sum() > 0 else Logged.apply(y.sin(), "no")

    twins = Twins(Lambda(forward, w=weight(4)))
    for rows, sign in enumerate([1, 1, -1, -1, 1, -1], 3):
        Logged.calls.clear()
        twins.step(signed(rows, sign))
        assert Logged.calls == ["before", "yes" if sign > 0 else "no"] * 2
    assert twins.report.runtime_calls >= 4


def test_layer_drop_keeps_its_chance():
    module = ORTModule(stateless(lambda x: x * 0 if torch.rand(()) < 0.02 else x))
    with pytest.warns(UserWarning, match="ORTModule is running"):
        dropped = sum(module(torch.ones(2)).sum().item() == 0 for _ in range(2000))
    assert 20 < dropped < 65


def test_dropout_before_a_branch_decides_it_as_it_drew():
    def forward(x):
        y = F.dropout(x, 0.5)
        return (y, 1) if y[0] > 0 else (y, 0)

    module = ORTModule(stateless(forward))
    with pytest.warns(UserWarning, match="ORTModule is running"):
        results = [module(torch.ones(4)) for _ in range(400)]
    assert all(bool(y[0]) == way for y, way in results)
    assert 160 < sum(way for _, way in results) < 240
