"""torch.compile's backend, and ORTModule's use of it for what cannot be captured whole."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, observe_step, stateless, strict, variable, weight
from torch import nn
from torch.utils.checkpoint import checkpoint

from onnxruntime_training import DebugOptions, LogLevel, ORTModule, report
from onnxruntime_training._lowering.table import RULES

in_pieces = lambda cause="": pytest.warns(UserWarning, match=f"in pieces, because .*{cause}")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6))
        self.yes, self.no = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        hidden = self.first(x).view(2 * x.shape[0], -1)
        return self.yes(hidden.tanh()) if float(x.detach().sum()) > 0 else self.no(hidden.sin())


class Reverse(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -Reverse.strength


def compiled(model, **options):
    return torch.compile(model, backend="ortt", options={"fallback": "error", **options})


def assert_compiled_step(ours, eager, *args):
    actual, expected = (observe_step(model, args, {}) for model in (ours, eager))
    torch.testing.assert_close(actual, expected)


def compiled_in_place(model, **options):
    """Compiles with Module.compile, which leaves the parameters' names as they are."""
    model.compile(backend="ortt", options={"fallback": "error", **options})
    return model


def test_backend_follows_eager_and_stops_capturing_as_sizes_change(caplog):
    eager = Branching()
    ours = compiled_in_place(copy.deepcopy(eager), debug_options=DebugOptions(LogLevel.INFO))
    for rows in range(3, 12):
        if rows == 7:
            assert "captured" in caplog.text
            caplog.clear()
        assert_compiled_step(ours, eager, variable(rows, 4) + (-1) ** rows * 3)
    assert "captured" not in caplog.text


def test_backend_takes_its_gradients_from_our_rules(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda c, x: x.apply("Tanh").detach() + (x - x.detach()) * 7)
    x = variable(3)
    compiled(lambda x: x.tanh())(x).sum().backward()
    assert x.grad.tolist() == [7, 7, 7]


def switches_modes(m, x):
    with torch.no_grad():
        scale = (x * m.w).mean()
    with torch.autocast("cpu", enabled=False):
        return x * m.w * scale


def changes_in_place(m, x):
    x.mul_(2)
    y = x * m.w
    y[0] = 0
    left, right = y.chunk(2, dim=1)
    with torch.no_grad():
        m.total += x.sum()
    return left * right + m.total


@pytest.mark.parametrize(
    "forward",
    [
        switches_modes,
        changes_in_place,
        lambda m, x: Reverse.apply(x * m.w).sin() * x.shape[0],
        lambda m, x: checkpoint(lambda t: (t * m.w).sin(), x.cos(), use_reentrant=False).exp(),
        lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * m.w,)) * 2,
        lambda m, x: torch.special.i0(x * m.w)[x > 0] * 2,
    ],
    ids=["modes", "in place", "Function", "checkpoint", "cond", "ATen and a mask"],
)
def test_backend_on_graphs_with_more_than_arithmetic(forward):
    eager = Lambda(forward, w=weight(4), total=torch.zeros(()))
    ours = compiled_in_place(copy.deepcopy(eager))
    for rows in (3, 5, 6):
        assert_compiled_step(ours, eager, variable(rows, 4))


def test_checkpointed_dropout_draws_the_same_mask_again():
    block = lambda x: F.dropout(x, 0.5).square()
    x = torch.ones(200, requires_grad=True)
    y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 200
    torch.testing.assert_close(x.grad, 2 * y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"mode": "max-autotune"}, "has no modes"), ({"options": {"speed": 9}}, "speed")],
)
def test_backend_names_a_bad_setting(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x * 2, backend="ortt", **settings)(torch.ones(1))


def test_branch_on_data_runs_in_pieces_and_the_report_says_so(caplog, capfd):
    twins = Twins(Branching(), fallback="warn")
    with in_pieces("branches on a tensor's values") as caught, caplog.at_level(logging.WARNING):
        for rows in range(3, 9):
            twins.step(variable(rows, 4) + (-1) ** rows * 3)
    assert (len(caught), caplog.text, capfd.readouterr()) == (1, "", ("", ""))
    counts = twins.report
    assert (counts.runtime_calls, counts.piecewise_calls, counts.fallback_calls) == (0, 6, 0)
    assert (counts.pieces, list(counts.nodes_by_provider)) == (2, ["cpu"])
    assert ["calls", "in", "pieces", "6"] in [line.split() for line in str(counts).splitlines()]
    with pytest.raises(RuntimeError, match="branches"):
        strict(Branching())(variable(3, 4))


def test_counters_that_change_on_every_call_need_no_more_captures():
    def forward(m, x):
        m.calls += 1
        m.decay *= 0.9
        return (x * m.w).sin() * m.calls + m.decay

    twins = Twins(Lambda(forward, w=weight(4), calls=0, decay=1.0), fallback="warn")
    with in_pieces(r"changes self\.calls"):
        for _ in range(30):
            twins.step(variable(3, 4))
    assert (twins.ours.calls, twins.ours.decay) == (30, twins.eager.decay)
    assert twins.report.piecewise_calls == 30
    assert twins.report.captures <= 3


def test_size_that_no_tensor_brings_into_a_piece_stays_free():
    def forward(m, x):
        rows = x.shape[0]
        print(end="")
        return torch.arange(rows)[:, None] * m.w.expand(rows, 4)

    twins = Twins(Lambda(forward, w=weight(4)), fallback="warn")
    with in_pieces():
        captures = [twins.step(variable(rows, 4)).report.captures for rows in range(3, 9)]
    assert captures[1] == captures[-1] > 0


def test_functions_backward_is_its_own_python(monkeypatch):
    model = ORTModule(stateless(lambda x: (print(end=""), Reverse.apply(x * 2) * 3)[1]))
    x = torch.ones(2, requires_grad=True)
    with in_pieces():
        y = model(x)
    monkeypatch.setattr(Reverse, "strength", 10.0)
    y.sum().backward()
    assert x.grad.tolist() == [-60, -60]
    assert report(model).piecewise_calls == 1


def test_hook_added_later_is_run():
    twins = Twins(Branching(), fallback="warn")
    with in_pieces():
        twins.step(variable(3, 4))
    for module in twins:
        module.first.register_forward_hook(lambda _m, _x, y: y * 2)
    assert twins.step(variable(3, 4)).report.piecewise_calls == 2


def test_many_modules_of_one_class_each_report_their_own():
    # One more than Dynamo's limit on recompiling a function.
    models = [ORTModule(Branching()) for _ in range(9)]
    with in_pieces():
        for model in models:
            model(torch.ones(3, 4))
    assert {(report(model).piecewise_calls, report(model).pieces) for model in models} == {(1, 2)}


def test_users_error_arrives_as_in_eager_after_one_run_of_the_side_effects(capsys):
    model = ORTModule(Lambda(lambda m, x: (print("once"), m.layer(x))[1], layer=nn.Linear(4, 2)))
    with in_pieces(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 5))
    assert capsys.readouterr().out == "once\n"


def test_pieces_inside_a_checkpoint():
    eager = Branching().eval()
    ours = ORTModule(copy.deepcopy(eager))
    outers = [
        stateless(lambda x, m=m: checkpoint(m, x, use_reentrant=False)) for m in (ours, eager)
    ]
    with in_pieces():
        for rows in (3, 4, 5):
            assert_compiled_step(*outers, variable(rows, 4))
    torch.testing.assert_close(ours.first[0].weight.grad, eager.first[0].weight.grad)
