"""What keeps capturing from costing more than it saves."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, NearTwins, Twins, stateless, variable, weight
from torch import nn

from onnxruntime_training import ORTModule, report
from onnxruntime_training._lowering.table import RULES
from onnxruntime_training.ortmodule import _heuristics


def counts(module):
    found = report(module)
    return found.captures, found.runtime_calls, found.deferred_calls, found.fallback_calls


def test_rare_kind_of_call_runs_eagerly_until_it_has_recurred():
    twins = Twins(nn.Linear(4, 2), fallback="warn")
    for rows in (3, 5, 1, 4):
        twins.step(variable(rows, 4))
    assert counts(twins.ours) == (1, 3, 1, 0)
    assert "further eager calls, deferred" in str(twins.report)
    for _ in range(40):
        twins.step(variable(1, 4))
    assert (twins.report.captures, twins.report.fallback_calls) == (2, 0)
    assert twins.report.deferred_calls <= 32


def test_strict_module_captures_at_once():
    twins = Twins(nn.Linear(4, 2)).step(variable(3, 4)).step(variable(1, 4))
    assert counts(twins.ours) == (2, 2, 0, 0)


def test_without_dynamic_each_shape_is_captured():
    layer = nn.Linear(4, 2)
    module = ORTModule(layer, dynamic=False)
    for rows in (3, 5, 3, 5):
        x = variable(rows, 4)
        torch.testing.assert_close(module(x), layer(x))
    assert counts(module) == (2, 4, 0, 0)
    with pytest.raises(TypeError, match="dynamic must be True or False"):
        ORTModule(layer, dynamic="no")


def test_extent_of_an_image_is_fixed_until_it_varies():
    twins = NearTwins(nn.Conv2d(3, 4, 3))
    shapes = (2, 8, 8), (5, 8, 8), (2, 9, 7), (3, 12, 10), (4, 6, 6)
    captures = [twins.step(variable(n, 3, h, w)).report.captures for n, h, w in shapes]
    assert captures == [1, 1, 2, 2, 2]


def dawdle(is_slow):
    """A forward whose trace would never end, if `is_slow(size)`."""

    def forward(x):
        while torch.compiler.is_compiling() and is_slow(x.shape[0]):
            sum(range(100_000))
            x.sin()
        return x.cos()

    return stateless(forward)


@pytest.fixture
def _short_limits(monkeypatch):
    monkeypatch.setattr(_heuristics, "SECONDS_WITH_FREE_SIZES", 0.1)
    monkeypatch.setattr(_heuristics, "SECONDS_WITH_FIXED_SIZES", 0.5)


@pytest.mark.usefixtures("_short_limits")
def test_slow_trace_is_made_again_with_fixed_sizes():
    twins = Twins(dawdle(lambda size: type(size) is not int))
    assert counts(twins.step(variable(3, 4)).step(variable(5, 4)).ours) == (2, 2, 0, 0)


@pytest.mark.usefixtures("_short_limits")
def test_trace_that_is_still_slow_is_given_up_once():
    twins = Twins(dawdle(lambda _: True), fallback="warn")
    with pytest.warns(
        UserWarning, match=r"tracing had not finished after .*test_heuristics.py:\d+"
    ):
        twins.step(variable(3, 4))
    seconds = twins.report.capture_seconds
    assert twins.step(variable(5, 4)).report.capture_seconds == seconds
    assert counts(twins.ours) == (0, 0, 0, 2)


def test_any_exception_in_a_rule_falls_back_and_names_the_users_line(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda c, x: {}["key"])
    twins = Twins(stateless(lambda x: x.tanh()), fallback="warn")
    with pytest.warns(UserWarning, match=r"cannot take tanh\(\) .*test_heuristics.py:\d+"):
        twins.step(variable(3))


def test_sizes_as_options():
    def forward(m, x, labels):
        grouped = F.conv2d(x[None, :, :, None], m.w.expand(len(x), 1, 1, 1), groups=x.shape[0])
        return F.cross_entropy(x, labels, ignore_index=x.size(1)), grouped

    twins = Twins(Lambda(forward, w=nn.Parameter(torch.randn(()))))
    for rows, classes in (3, 4), (3, 6), (5, 6):
        twins.step(variable(rows, classes), torch.tensor([classes, *range(rows - 1)]))
    assert twins.report.aten_ops == {}


def with_many_breaks(m, x):
    x = (x * m.w).sin()
    print(end="")
    x = (x + m.w).tanh()
    print(end="")
    return (x - m.w).cos()


def test_pieces_are_traced_as_their_calls_earn_the_time(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(_heuristics, "SECONDS_FOR_PIECES", 1000)
    monkeypatch.setattr(
        _heuristics.Allowance, "spend", lambda self, _: setattr(self, "_balance", 0)
    )
    twins = Twins(Lambda(with_many_breaks, w=weight(4)), fallback="warn")
    with pytest.warns(UserWarning, match="in pieces"):
        pieces = [twins.step(variable(3, 4)).report.pieces for _ in range(12)]
    assert (pieces[0], pieces[-1]) == (0, 3)
    assert max(b - a for a, b in itertools.pairwise(pieces)) == 1


def test_function_that_dynamo_is_slow_to_trace_stays_eager(monkeypatch):
    def forward(m, x):
        print(end="")
        for _ in range(100_000):
            x.dim()
        return m.layer(x)

    monkeypatch.setattr(_heuristics, "SECONDS_FOR_PIECES", 0.2)
    monkeypatch.setattr(_heuristics.Allowance, "is_spent", lambda _: False)
    twins = Twins(Lambda(forward, layer=nn.Linear(4, 2)), fallback="warn")
    with pytest.warns(UserWarning, match="in pieces"):
        twins.step(variable(3, 4)).step(variable(5, 4))
    assert twins.report.runtime_calls == twins.report.pieces == 0
