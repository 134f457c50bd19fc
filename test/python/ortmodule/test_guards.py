"""A capture serves every call that it can, and none that it cannot."""

import dataclasses
import functools
import inspect
import itertools
import os
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import ORTModule, report

SCALE = 2.0
OFFSET = torch.ones(4)
CALLS = 0


def test_one_capture_serves_every_batch_and_length():
    twins = Twins(
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), rtol=1e-4, atol=1e-4
    )
    for shape in ((4, 4), (2, 9), (7, 3), (8, 8)):
        twins.step(variable(*shape, 8))
    assert twins.report.captures == 1
    assert (
        twins.step(variable(1, 5, 8))
        .step(variable(1, 6, 8))
        .step(variable(3, 5, 8))
        .report.captures
        == 2
    )


def test_run_that_starts_at_one_or_meets_an_empty_batch():
    twins = Twins(nn.Linear(4, 2))
    for rows in (1, 5, 1, 6, 0):
        twins.step(variable(rows, 4))
    assert twins.report.captures == 3


def test_branch_on_a_shape_holds_only_under_its_guard():
    twins = Twins(stateless(lambda x: x * 2 if x.shape[0] > 4 and x.shape[1] % 2 else x * 3))
    for shape in ((5, 3), (3, 3), (9, 5), (4, 7), (6, 4)):
        twins.step(variable(*shape))
    assert twins.report.captures == 3


def test_size_that_lowering_fixes_is_guarded():
    Twins(nn.AvgPool2d(2)).step(variable(2, 3, 4, 4)).step(variable(2, 5, 4, 4))


def test_toggling_modes_and_requires_grad_reuses_captures():
    twins = Twins(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)),
        rtol=1e-3,
        atol=1e-4,
    )
    for step in range(12):
        for module in twins:
            module.train(step % 2 == 0)[0].requires_grad_(step % 4 < 2)
        twins.step(variable(5, 4))
    assert twins.report.captures == 4


def test_cache_is_bounded_and_a_module_that_never_settles_runs_eagerly():
    module = strict(stateless(lambda x, n: x * n))
    for n in (*range(20), 19, 0):
        assert module(torch.ones(()), n) == n
    assert report(module).captures == 21

    module = ORTModule(Lambda(lambda m, x: x * m.n, n=0))
    with pytest.warns(UserWarning, match=r"self\.n changed too often"):
        for module.n in range(40):
            assert module(torch.ones(())) == module.n
    assert report(module).captures < 20


@pytest.mark.parametrize("rows", [(5, 0, 1, 9)])
def test_sizes_that_depend_on_data(rows):
    def forward(m, x, labels, keep):
        return F.binary_cross_entropy(m.body(x[keep]), labels[keep], reduction="sum"), m.loss(
            m.body(x[keep]), labels[keep]
        )

    body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    twins = Twins(Lambda(forward, body=body, loss=nn.BCELoss()))
    for count in rows:
        twins.step(variable(9, 4), torch.rand(9, 1).round(), torch.randperm(9) < count)
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


def test_top_k_routing_with_idle_experts():
    def forward(m, x):
        share, chosen = m.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(m.experts):
            token, rank = torch.where(chosen == index)
            out.index_add_(0, token, expert(x[token]) * share[token, rank, None])
        return out

    twins = Twins(
        Lambda(
            forward, gate=nn.Linear(4, 6), experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        )
    )
    for rows in (9, 2, 3, 20):
        twins.step(variable(rows, 4))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


def test_size_read_out_of_a_tensor():
    twins = Twins(
        stateless(lambda x, n: (x[:, : n.max().item()] * 2, torch.arange(n.sum()) * x.sum().item()))
    )
    for lengths in ([1, 3], [2, 2], [0, 0], [9, 1]):
        twins.step(variable(2, 4), torch.tensor(lengths))
    assert twins.report.captures == 1


@dataclasses.dataclass
class Config:
    factor: float
    nested: types.SimpleNamespace


class Stateful(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.config = Config(2.0, types.SimpleNamespace(power=1))
        self.factors = [1.0, 2.0]
        self.table = {"a": 1}
        self.array = np.array([1.0, 2.0])
        self.plain = torch.ones(4)
        self.by_name_1 = 1.0
        self.activation = torch.tanh
        self.layer = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, gain=1.0):
        h = self.activation(self.layer(x) * self.scale * self.config.factor + self.shift)
        h = (
            h**self.config.nested.power
            * sum(self.factors)
            * sum(self.table.values())
            * float(self.array[0])
        )
        return (
            self.norm(h) * gain * SCALE * getattr(self, f"by_name_{len(x.shape) - 1}")
            + OFFSET * self.plain
        )


CHANGES = {
    "attribute": lambda m, _: setattr(m, "scale", 3.0),
    "attribute with a computed name": lambda m, _: setattr(m, "by_name_1", 3.0),
    "attribute that hides the class's": lambda m, _: setattr(m, "shift", 3.0),
    "class attribute": lambda _, patch: patch.setattr(Stateful, "shift", 1.0),
    "method": lambda _, patch: patch.setattr(Stateful, "forward", lambda self, x: self.layer(x)),
    "config field": lambda m, _: setattr(m.config, "factor", 0.5),
    "nested config field": lambda m, _: setattr(m.config.nested, "power", 2),
    "list item": lambda m, _: m.factors.append(-9.0),
    "dict item": lambda m, _: m.table.update(a=-2),
    "array element": lambda m, _: m.array.fill(-4),
    "plain tensor's contents": lambda m, _: m.plain.add_(1),
    "plain tensor": lambda m, _: setattr(m, "plain", torch.zeros(1)),
    "function": lambda m, _: setattr(m, "activation", torch.sin),
    "global": lambda _, patch: patch.setitem(globals(), "SCALE", 5.0),
    "global tensor": lambda _, patch: patch.setitem(globals(), "OFFSET", torch.zeros(4)),
    "submodule's mode": lambda m, _: m.norm.eval(),
    "submodule": lambda m, _: setattr(m, "layer", nn.Identity()),
    "submodule of the same kind": lambda m, _: setattr(m, "norm", nn.BatchNorm1d(4, eps=0.1)),
    "parameter": lambda m, _: setattr(m.layer, "bias", nn.Parameter(torch.ones(4))),
    "parameter's data": lambda m, _: setattr(m.layer.bias, "data", torch.ones(4)),
    "forward hook": lambda m, _: m.layer.register_forward_hook(lambda _m, _x, y: y.sin()),
    "forward pre-hook": lambda m, _: m.layer.register_forward_pre_hook(lambda _m, x: x[0] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_takes_effect_on_the_next_call(change, monkeypatch):
    x = variable(16, 4)
    twins = Twins(Stateful(), rtol=1e-3, atol=1e-3).step(x)
    before, _ = (module(x) for module in twins)
    for module in twins:
        CHANGES[change](module, monkeypatch)
    assert not torch.allclose(twins.step(x).ours(x), before)


def test_arguments_closures_and_global_hooks_take_effect():
    factor = 1

    def forward(x, flag, config):
        return x * flag * config.factor * factor

    twins = Twins(stateless(forward))
    x, config = torch.arange(3), Config(2, None)
    for flag in (1, 1.0, True, 2):
        twins.step(x, flag, config)
    config.factor = 3
    twins.step(x, 2, config)
    factor = 5
    assert twins.step(x, 2, config).step(x, 2, Config(3, None)).report.captures == 6

    twins = Twins(nn.Sequential(nn.Tanh())).step(variable(3))
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, y: y * 2 if isinstance(m, nn.Tanh) else y
    ):
        twins.step(variable(3))
    twins.step(variable(3))


def test_state_that_forward_does_not_read_may_change():
    twins = Twins(Stateful(), rtol=1e-3, atol=1e-3)
    twins.ours.history = []
    for twins.ours.steps_taken in range(4):
        twins.ours.history.append(1)
        twins.ours.scale = float("1")
        twins.step(variable(16, 4))
    assert twins.report.captures == 1


def test_tensor_stored_on_the_module():
    def forward(m, x):
        m.aux = (h := m.layer(x)).square().mean()
        m.average = m.average * 0.5 + h.detach().mean(0)
        return h + m.average

    twins = Twins(Lambda(forward, layer=nn.Linear(4, 2), average=torch.zeros(2)))
    for x in [variable(3, 4) for _ in range(4)]:
        twins.step(x)
        penalties = [torch.autograd.grad((module(x), module.aux)[1], x) for module in twins]
        torch.testing.assert_close(*penalties)
    assert twins.report.captures <= 2


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    ],
)
def test_reparametrised_weights(wrap):
    Twins(wrap(nn.Linear(4, 3))).step(variable(2, 4)).step(variable(2, 4)).step(variable(2, 4))


def test_attribute_that_is_set_once():
    def forward(m, x):
        m.kind = m.kind or "wide"
        return x * len(m.kind)

    twins = Twins(Lambda(forward, kind=None)).step(variable(2)).step(variable(2))
    assert (twins.ours.kind, twins.report.captures) == ("wide", 1)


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
    return x * 2 if x.sum() > 0 else x * m.w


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
        return x * (2 if x.sum().item() > 0 else 3)
    except Exception:
        return x


def makes_a_leaf(m, x):
    return x.detach() + torch.zeros(4, requires_grad=True)


def reseeds(m, x):
    torch.manual_seed(5)
    return x + torch.rand(4)


def iterates(m, x):
    return x * next(m.counter)


def autocasts(m, x):
    with torch.autocast("cpu"):
        return (x @ m.w).float()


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
        (autocasts, "autocast"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_with_one_warning(forward, cause, capsys):
    make = lambda: Lambda(forward, w=weight(4), n=0, log=[], ready=None, counter=itertools.count())
    twins = Twins(make(), fallback="warn")
    calls_before = CALLS
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(6):
            twins.step(variable(3, 4))
    [reason] = twins.report.fallback_reasons
    assert [str(warning.message) for warning in caught] == [
        f"ORTModule is running eager PyTorch, because {reason}"
    ]
    assert (twins.ours.n, twins.ours.log) == (twins.eager.n, twins.eager.log)
    assert CALLS - calls_before == (12 if forward is counts_globally else 0)
    assert capsys.readouterr().out == ("called\n" * 12 if forward is prints else "")
    with pytest.raises(RuntimeError, match=cause) as error:
        strict(make())(variable(3, 4))
    assert ".py:" in str(error.value)


@pytest.mark.parametrize("forward", [counts_calls, hooks_a_tensor, branches, prints])
def test_cause_names_the_users_line(forward):
    with pytest.raises(
        RuntimeError, match=rf"test_guards.py:{inspect.getsourcelines(forward)[1] + 1}\b"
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
        (lambda m: m.bfloat16()(torch.ones(2, 4).bfloat16()), "bfloat16"),
        (lambda m: torch.autocast("cpu")(m)(torch.ones(2, 4)), "autocast"),
        (lambda m: torch.func.vmap(m)(torch.ones(2, 4)), "torch.func"),
        (lambda m: m(torch.ones(2, 4).to_sparse()), "sparse"),
    ],
)
def test_tensors_and_modes_that_the_runtime_lacks(call, cause):
    with pytest.warns(UserWarning, match=cause):
        torch.testing.assert_close(*map(call, Twins(nn.Linear(4, 2), fallback="warn")))


def test_closure_of_a_function_that_is_passed_in_takes_effect():
    twins = Twins(stateless(lambda x, function: function(x)))
    for factor in (2, 3, torch.ones(3), torch.zeros(3)):
        twins.step(variable(3), (lambda by: lambda x: x * by)(factor))
    assert twins.report.captures == 3


def test_attribute_of_a_parameter_takes_effect():
    module = strict(Lambda(lambda m, x: x * m.w.gain, w=weight(1)))
    for module.w.gain in (2, 3):
        assert module(torch.ones(())) == module.w.gain


def test_attribute_of_a_wrapped_child_takes_effect():
    parent = strict(nn.Sequential(strict(nn.LeakyReLU())))
    for parent[0].negative_slope in (2.0, 3.0):
        assert parent(-torch.ones(())) == -parent[0].negative_slope


def test_refusal_leaves_the_captures_of_other_shapes_in_use():
    module = ORTModule(stateless(lambda x: x * 2 if x.shape[0] < 5 or x.sum() > 0 else x))
    with pytest.warns(UserWarning, match="branches"):
        for rows in (3, 9, 3):
            module(torch.ones(rows))
    assert (report(module).runtime_calls, report(module).fallback_calls) == (2, 1)


def test_forwards_own_warning_is_shown():
    with pytest.warns(UserWarning, match="careful"):
        strict(stateless(lambda x: (warnings.warn("careful", stacklevel=1), x * 2)))(torch.ones(2))


def test_batch_norm_of_rows_that_depend_on_data():
    twins = Twins(Lambda(lambda m, x, keep: m.norm(x[keep]), norm=nn.BatchNorm1d(4)))
    for count in (5, 0, 9):
        twins.step(variable(9, 4), torch.arange(9) < count)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        twins.ours(variable(9, 4), torch.arange(9) < 1)


def test_len_does_not_fix_the_batch_size():
    twins = Twins(stateless(lambda x: x.view(len(x), -1) / len(x) * len(x.shape)))
    assert twins.step(variable(3, 2, 2)).step(variable(5, 2, 2)).report.captures == 1
    assert "len" not in globals()


def test_initialisation_from_data_behind_a_flag():
    def forward(m, x):
        if not m.ready:
            m.w.data.copy_(x[0].detach())
            m.ready = True
        return x * m.w

    Twins(Lambda(forward, w=weight(4), ready=False)).step(variable(3, 4)).step(variable(3, 4))


def test_flags_sizes_and_arguments_stored_on_the_module():
    def forward(m, x):
        m.teacher.eval()
        m.rows, m.latest = x.shape[0], x
        return m.teacher(x)

    module = strict(Lambda(forward, teacher=nn.Dropout()))
    for rows in (3, 3, 5):
        x = variable(rows)
        assert module.train()(x) is x
        assert (module.rows, module.teacher.training, module.latest is x) == (rows, False, True)


def by_import():
    import harness

    return harness.GAIN


HIDDEN = {
    "computed name in a nested object": (
        lambda m: getattr(m.config.nested, "".join("gain")),
        lambda m, patch, value: setattr(m.config.nested, "gain", value),
    ),
    "weak reference": (
        lambda m: m.weak().factor,
        lambda m, _, value: setattr(m.weak(), "factor", value),
    ),
    "weak proxy": (
        lambda m: m.proxy.factor,
        lambda m, _, value: setattr(m.weak(), "factor", value),
    ),
    "environment": (
        lambda _: float(os.getenv("GAIN")),
        lambda _, patch, value: patch.setenv("GAIN", str(value)),
    ),
    "import in forward": (
        lambda _: by_import(),
        lambda _, patch, value: patch.setattr("harness.GAIN", value, raising=False),
    ),
    "class attribute that comes later": (
        lambda _: getattr(Config, "late", 2.0),
        lambda _, patch, value: value == 2 or patch.setattr(Config, "late", value, raising=False),
    ),
}


@pytest.mark.parametrize("route", HIDDEN)
def test_state_behind_an_indirect_route_takes_effect(route, monkeypatch):
    read, write = HIDDEN[route]
    target = Config(1.0, None)
    config = Config(1.0, types.SimpleNamespace())
    module = strict(
        Lambda(
            lambda m, x: x * read(m),
            config=config,
            weak=weakref.ref(target),
            proxy=weakref.proxy(target),
        )
    )
    for value in (2.0, 3.0):
        write(module, monkeypatch, value)
        assert module(torch.ones(())) == value


def test_argument_that_is_the_modules_own_tensor():
    module = strict(Lambda(lambda m, x: x * (2 if x is m.own else 3), own=torch.ones(())))
    assert [module(x).item() for x in (torch.ones(()), module.own, torch.ones(()))] == [3, 2, 3]


def test_traced_sizes_pass_for_numbers():
    def forward(x):
        pair = (x.shape[0],) * 2 if isinstance(x.shape[0], int) else x.shape[0]
        return x.new_ones(pair) * {"3": 5}.get(f"{x.shape[1]}", 7)

    Twins(stateless(forward)).step(variable(2, 3)).step(variable(4, 3)).step(variable(4, 5))


def test_cached_function_keeps_nothing_of_the_trace():
    table = functools.lru_cache(lambda n: torch.arange(n))
    Twins(stateless(lambda x: x + table(4))).ours(torch.ones(4))
    assert table(4).tolist() == [0, 1, 2, 3]


def test_stock_decoder_with_a_causal_mask():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, 0.0, batch_first=True), 1)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    Twins(decoder, rtol=1e-4, atol=1e-4).step(variable(2, 3, 8), variable(2, 5, 8), tgt_mask=mask)


def test_loss_over_two_masks():
    twins = Twins(stateless(lambda x, y: F.binary_cross_entropy(x[y > 0.5].sigmoid(), y[y > 0.5])))
    twins.step(variable(9), torch.rand(9)).step(variable(7), torch.rand(7))


def test_data_that_breaks_an_assumption_of_the_trace_runs_eagerly():
    twins = Twins(stateless(lambda x, keep: x[keep].squeeze() * 2), fallback="warn")
    twins.step(variable(4, 3), torch.arange(4) < 2)
    with pytest.warns(UserWarning, match="does not hold"):
        twins.step(variable(4, 3), torch.arange(4) < 1)
    assert twins.step(variable(4, 3), torch.arange(4) < 3).report.runtime_calls == 2
