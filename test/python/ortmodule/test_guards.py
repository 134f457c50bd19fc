"""A capture serves every call that it can, and none that it cannot."""

import dataclasses
import functools
import os
import types
import weakref

import numpy as np
import pytest
import torch
from harness import Lambda, NearTwins, Twins, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import ORTModule, report

SCALE = 2.0
OFFSET = torch.ones(4)


def test_toggling_modes_and_requires_grad_reuses_captures():
    twins = NearTwins(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2))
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
    twins = NearTwins(Stateful()).step(x)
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
    twins = NearTwins(Stateful())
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


def test_cached_function_keeps_nothing_of_the_trace():
    table = functools.lru_cache(lambda n: torch.arange(n))
    Twins(stateless(lambda x: x + table(4))).ours(torch.ones(4))
    assert table(4).tolist() == [0, 1, 2, 3]
