"""What cannot be captured whole runs in pieces or eagerly, and says why."""

import inspect
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from harness import Lambda, Twins, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import ORTModule, report

CALLS = 0


def counts_calls(m, x):
    m.n += 1
    return x * m.n


def counts_globally(m, x):
    global CALLS
    CALLS += 1
    return x


def appends(m, x):
    m.log.append(x.shape[0])
    return x


def hooks_a_tensor(m, x):
    (h := x * m.w).register_hook(lambda grad: grad * 2)
    return h


def branches(m, x):
    return x * 2 if float(x.detach().sum()) > 0 else x * m.w


def prints(m, x):
    print("called")
    return x


def swallows_errors(m, x):
    try:
        return torch.from_numpy(x.detach().numpy() * 2)
    except Exception:
        return x


def catches_a_branch(m, x):
    try:
        return x * (2 if float(x.detach().sum()) > 0 else 3)
    except Exception:
        return x


def makes_a_leaf(m, x):
    return x.detach() + torch.zeros(4, requires_grad=True)


def reseeds(m, x):
    torch.manual_seed(5)
    return x + torch.rand(4)


def iterates(m, x):
    return x * next(m.counter)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (counts_calls, r"changes self\.n"),
        (counts_globally, r"changes .*CALLS"),
        (appends, r"changes self\.log"),
        (catches_a_branch, "branches on a tensor's values"),
        (makes_a_leaf, "makes a leaf"),
        (hooks_a_tensor, "registers a hook on a tensor"),
        (branches, "branches on a tensor's values"),
        (prints, r"calls print\(\)"),
        (swallows_errors, "converts a tensor to NumPy"),
        (reseeds, "sets torch's random state"),
        (iterates, r"may draw on self\.counter"),
    ],
)
def test_what_cannot_be_captured_follows_eager_with_one_warning(forward, cause, capsys):
    make = lambda: Lambda(forward, w=weight(4), n=0, log=[], ready=None, counter=itertools.count())
    twins = Twins(make(), fallback="warn")
    calls_before = CALLS
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(6):
            twins.step(variable(3, 4))
    [reason] = twins.report.fallback_reasons
    is_eager = forward in (makes_a_leaf, reseeds)
    how = "eager PyTorch" if is_eager else "the module in pieces"
    assert [str(warning.message) for warning in caught] == [
        f"ORTModule is running {how}, because {reason}"
    ]
    # The others compute nothing, or do so inside a `try`, where Dynamo cannot resume.
    has_pieces = forward in (counts_calls, hooks_a_tensor, branches, iterates)
    assert twins.report.piecewise_calls == (6 if has_pieces else 0)
    assert twins.report.piecewise_calls + twins.report.fallback_calls == 6
    assert (twins.ours.n, twins.ours.log) == (twins.eager.n, twins.eager.log)
    assert CALLS - calls_before == (12 if forward is counts_globally else 0)
    assert capsys.readouterr().out == ("called\n" * 12 if forward is prints else "")
    with pytest.raises(RuntimeError, match=cause) as error:
        strict(make())(variable(3, 4))
    assert ".py:" in str(error.value)


@pytest.mark.parametrize("forward", [counts_calls, hooks_a_tensor, branches, prints])
def test_cause_names_the_users_line(forward):
    with pytest.raises(
        RuntimeError, match=rf"test_fallback.py:{inspect.getsourcelines(forward)[1] + 1}\b"
    ):
        strict(Lambda(forward, w=weight(4), n=0))(variable(3, 4))


@pytest.mark.parametrize("generator", [random, np.random])
def test_python_random_numbers_are_drawn_on_every_call(generator):
    module = ORTModule(stateless(lambda x: x * generator.random()))
    generator.seed(0)
    with pytest.warns(UserWarning, match="random number"):
        actual = [module(torch.ones((), dtype=torch.float64)).item() for _ in range(3)]
    generator.seed(0)
    assert actual == [generator.random() for _ in range(3)]


def test_backward_hook_added_later_is_run():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), fallback="warn").step(variable(3, 4))
    for module in twins:
        module[1].register_full_backward_hook(lambda _, grad_in, __: (grad_in[0] * 2,))
    with pytest.warns(UserWarning, match="backward hook"):
        twins.step(variable(3, 4))


@pytest.mark.parametrize("fallback", ["warn", "error"])
def test_users_own_errors_arrive_as_in_eager(fallback):
    def forward(m, x):
        if x.shape[0] > 5:
            raise KeyError("too many")
        return m.layer(x)

    twins = Twins(Lambda(forward, layer=nn.Linear(4, 2)), fallback=fallback).step(variable(3, 4))
    with pytest.raises(KeyError, match="too many"):
        twins.ours(variable(6, 4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        twins.ours(variable(3, 5))
    assert twins.step(variable(4, 4)).report.fallback_reasons == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: torch.func.vmap(m)(torch.ones(2, 4)), "torch.func"),
        (lambda m: m(torch.ones(2, 4).to_sparse()), "sparse"),
    ],
)
def test_tensors_and_modes_that_the_runtime_lacks(call, cause):
    with pytest.warns(UserWarning, match=cause):
        torch.testing.assert_close(*map(call, Twins(nn.Linear(4, 2), fallback="warn")))


def test_refusal_leaves_the_captures_of_other_shapes_in_use():
    module = ORTModule(stateless(lambda x: x * 2 if x.shape[0] < 5 or float(x.sum()) else x))
    with pytest.warns(UserWarning, match="branches"):
        for rows in (3, 9, 3):
            module(torch.ones(rows))
    assert (report(module).runtime_calls, report(module).piecewise_calls) == (2, 1)


def test_forwards_own_warning_is_shown():
    with pytest.warns(UserWarning, match="careful"):
        strict(stateless(lambda x: (warnings.warn("careful", stacklevel=1), x * 2)))(torch.ones(2))


def test_data_that_breaks_an_assumption_of_the_trace_runs_eagerly():
    twins = Twins(stateless(lambda x, keep: x[keep].squeeze() * 2), fallback="warn")
    twins.step(variable(4, 3), torch.arange(4) < 2)
    with pytest.warns(UserWarning, match="does not hold"):
        twins.step(variable(4, 3), torch.arange(4) < 1)
    assert twins.step(variable(4, 3), torch.arange(4) < 3).report.runtime_calls == 2


class SparseLookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 2, sparse=True)

    def forward(self, ids):
        return self.table(ids)


def test_cause_found_in_lowering_names_the_users_line():
    line = inspect.getsourcelines(SparseLookup.forward)[1] + 1
    with pytest.raises(RuntimeError, match=rf"sparse gradients .*test_fallback.py:{line}\b"):
        strict(SparseLookup())(torch.tensor([0, 1]))
