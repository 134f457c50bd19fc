"""Branches on data, which a capture assumes to go the traced way, and checks on each run."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import ORTModule, report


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


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_change_between_two_branches_is_made_once(mode):
    def forward(m, x):
        row, total = m.book[0], m.book.sum()
        if m.book.isnan().any() or x.isnan().any() or row.isinf().any():
            raise ValueError
        row.mul_(0.5)
        x.mul_(2)
        F.batch_norm(x, m.statistics[0], m.statistics[1], training=True).isnan().any() and x.zero_()
        if m.book.max() > 100 or x.isinf().any() or m.statistics.isinf().any():
            raise ValueError
        return x @ m.book * (2 if total > 15 else 3)

    twins = Twins(Lambda(forward, book=torch.ones(4, 4), statistics=torch.ones(2, 4)))
    for rows in (3, 4, 5):
        x = torch.randn(rows, 4)
        with mode():
            seen = [(m(given := x.clone()), given, m.book, m.statistics) for m in twins]
        torch.testing.assert_close(*seen)
    assert twins.report.runtime_calls == 3


def test_data_is_read_again_after_a_change_in_inference_mode():
    def forward(x):
        kept, total = x > 0, x.sum()
        before = x[kept].sum(), total.item()
        kept &= x > 1
        total += 1
        return x[kept].sum() / x[kept].size(0), before, total.item()

    eager, ours = Twins(stateless(forward))
    with torch.inference_mode():
        for x in torch.tensor([1.0, 2, 4]), torch.tensor([0.5, 1, 3, 5]):
            torch.testing.assert_close(ours(x), eager(x))


def guarded_reciprocal(v):
    try:
        return 1 / v
    except ZeroDivisionError:
        return 0.0


@pytest.mark.parametrize(
    ("scale", "usual", "odd"),
    [
        (lambda v: 0 if v != v else 1, 1.5, math.nan),
        (lambda v: 1 if abs(v) >= 0 else 0, 1.5, math.nan),
        (guarded_reciprocal, 1.5, 0.0),
        (guarded_reciprocal, 2, 0),
    ],
)
def test_number_that_python_treats_apart(scale, usual, odd):
    twins = Twins(stateless(lambda x, v: x * scale(v.item())), fallback="warn")
    for rows in (3, 4):
        twins.step(variable(rows), torch.tensor(usual))
    assert twins.report.runtime_calls == 2
    with pytest.warns(UserWarning, match="not finite|divided by zero"):
        twins.step(variable(3), torch.tensor(odd))


@pytest.mark.parametrize("scale", [lambda v: 1 + (v - v), lambda v: 1 + v * 0])
def test_infinity_does_not_cancel(scale):
    module = strict(stateless(lambda x, v: x * scale(v.item())))
    assert module(torch.ones(2), torch.tensor(1.5)).tolist() == [1, 1]
    assert module(torch.ones(3), torch.tensor(math.inf)).isnan().all()


def test_loop_over_fewer_classes_is_captured_again():
    twins = Twins(stateless(lambda x, y: sum(x[y == c].sum() ** 2 for c in y.unique())))
    for labels in [0, 1, 2, 1], [0, 1, 1, 0, 0], [4, 5, 6, 6, 6, 6]:
        twins.step(variable(len(labels)), torch.tensor(labels))
    assert (twins.report.captures, twins.report.runtime_calls) == (2, 3)


def test_text_fixes_a_size_unless_it_is_a_message(caplog):
    def check_and_pick(key, into):
        into.append({"2": 1.0, "3": 10.0}[key])

    def picks(x):
        picked = []
        check_and_pick(f"{len(x)}", picked)
        return x * picked[0]

    def logs(x):
        logging.getLogger("model").warning(f"{len(x)} rows, up to {x.max().item()}")
        return x * 2

    assert Twins(stateless(picks)).step(variable(2)).step(variable(3)).report.captures == 2
    module = ORTModule(stateless(logs), fallback="error")
    for rows in (2, 3):
        module(variable(rows))
    assert report(module).captures == 1
    assert caplog.messages.count("2 rows, up to <not known while tracing>") == 1
