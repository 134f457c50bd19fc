"""The wrapper looks like its module; and its options."""

import copy
import logging
import pickle

import onnx
import pytest
import torch
from harness import Twins, stateless, strict, variable
from torch import nn

from onnxruntime_training import DebugOptions, LogLevel, ORTModule, report
from onnxruntime_training._lowering.table import RULES


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.register_buffer("passing", torch.ones(1), persistent=False)
        self.label = "model"

    def forward(self, x):
        return self.body(x) * self.scale

    def describe(self):
        return self.label

    def get_extra_state(self):
        return torch.tensor(len(self.label))

    def set_extra_state(self, state):
        self.label = "x" * int(state)


@pytest.mark.parametrize(
    "parent", [lambda m: m, lambda m: nn.ModuleDict({"child": m})], ids=["alone", "child"]
)
def test_state_dict_and_names_are_the_modules(parent):
    plain, wrapped = parent(Model()), parent(strict(Model()))
    assert list(wrapped.state_dict()) == list(plain.state_dict())
    for names in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(wrapped, names)())) == list(dict(getattr(plain, names)()))
    wrapped.load_state_dict(plain.state_dict())
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())


def test_attributes_and_methods_pass_through():
    model = Model().eval()
    wrapped = strict(model)
    assert wrapped.module is model
    assert wrapped.scale is model.scale
    assert not wrapped.training
    assert wrapped.train() is wrapped
    assert model.training
    wrapped.label = "renamed"
    wrapped.head = nn.Linear(1, 1)
    assert (wrapped.describe(), model.head) == ("renamed", wrapped.head)
    del wrapped.head
    assert not hasattr(model, "head")
    assert "describe" in dir(wrapped)
    assert len(strict(model.body)) == 2


def test_to_changes_the_type_and_captures_again():
    twins = Twins(Model()).step(variable(5, 4))
    assert [module.to(torch.float64) for module in twins] == [twins.eager, twins.ours]
    assert twins.step(variable(5, 4, dtype=torch.float64)).report.captures == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("parent", [lambda m: m, nn.Sequential], ids=["alone", "child"])
def test_copies_are_independent(duplicate, parent):
    original = parent(strict(Model()))
    x = variable(5, 4)
    expected = original(x)
    twin = duplicate(original)
    torch.testing.assert_close(twin(x), expected)
    twin(x).sum().backward()
    assert all(p.grad is None for p in original.parameters())
    assert all(p.grad is not None for p in twin.parameters())
    assert report(twin if isinstance(twin, ORTModule) else twin[0]).runtime_calls == 2


def test_pickle_that_names_the_runner_as_the_first_release_did_loads():
    original, x = strict(Model()), variable(5, 4)
    before, after = pickle.dumps(original, protocol=2).split(b"\nModuleRunner\n")
    loaded = pickle.loads(before + b"\nRunner\n" + after)
    torch.testing.assert_close(loaded(x), original.module(x))
    assert report(loaded).runtime_calls == 1


def test_wrapped_child_of_a_wrapped_parent_joins_its_graph():
    child = strict(Model())
    Twins(nn.Sequential(child, nn.Tanh())).step(variable(5, 4)).step(variable(6, 4))
    assert report(child).captures == 0


def test_wrapped_child_joins_torch_compiles_graph():
    parent, x = nn.Sequential(strict(Model()), nn.Tanh()), variable(5, 4)
    torch.testing.assert_close(torch.compile(parent, backend="eager", fullgraph=True)(x), parent(x))
    assert report(parent[0]).runtime_calls == 1


def test_backward_hook_inside_a_wrapped_child_is_seen():
    child = strict(nn.Tanh())
    child.module.register_full_backward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"self\.0 has a backward hook"):
        strict(nn.Sequential(child))(variable(3))


def test_forward_can_be_overridden_and_replaced():
    class Doubled(ORTModule):
        def forward(self, x):
            return 2 * super().forward(x)

    x, model = torch.ones(1), strict(nn.ReLU())
    model.forward = torch.neg
    assert (Doubled(nn.ReLU())(x), model(x)) == (2, -1)
    del model.forward
    assert model(x) == 1


def test_global_hook_runs_once():
    with nn.modules.module.register_module_forward_hook(lambda _m, _x, y: y * 2):
        Twins(nn.Tanh()).step(variable(3))


def test_report_prints_a_table():
    module = strict(Model())
    module(variable(5, 4))
    counts = report(module)
    assert (counts.captures, counts.runtime_calls, counts.fallback_calls) == (1, 1, 0)
    assert counts.nodes_by_provider["cpu"] > 0
    assert str(counts).splitlines()[1].split() == ["calls", "in", "the", "runtime", "1"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ORTModule(len), TypeError, "torch.nn.Module"),
        (lambda: ORTModule(Model(), {}), TypeError, "DebugOptions"),
        (lambda: ORTModule(Model(), fallback="never"), ValueError, "fallback"),
        (lambda: ORTModule(Model(), providers=["tpu"]), ValueError, "tpu"),
        (lambda: DebugOptions(log_level=1), TypeError, "LogLevel"),
        (
            lambda: DebugOptions(save_onnx=True, save_path="no/such/folder"),
            OSError,
            "no/such/folder",
        ),
        (lambda: report(Model()), TypeError, "ORTModule"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_save_onnx_writes_each_stage(tmp_path):
    strict(Model(), DebugOptions(save_onnx=True, onnx_prefix="m", save_path=tmp_path))(
        variable(5, 4)
    )
    graphs = {path.stem: onnx.load(path).graph for path in tmp_path.iterdir()}
    assert set(graphs) == {
        *("m_capture1_lowered", "m_capture1_forward", "m_capture1_backward0"),
        *("m_torch_exported_training", "m_optimized_training"),
    }
    forward, backward = graphs["m_capture1_forward"], graphs["m_capture1_backward0"]
    saved = {value.name for value in backward.input[1:]}
    assert saved <= {value.name for value in (*forward.input, *forward.output)}


def test_log_level(caplog, capfd):
    strict(Model())(variable(5, 4))
    assert "captured" not in caplog.text
    assert capfd.readouterr() == ("", "")
    with caplog.at_level(logging.INFO):
        strict(Model(), DebugOptions(LogLevel.INFO))(variable(5, 4))
    assert "captured Model" in caplog.text
    ORTModule(stateless(bool), DebugOptions(LogLevel.ERROR))(torch.ones(1))


def test_verify_passes_and_changes_nothing():
    twins = Twins(Model())
    twins.ours = strict(twins.ours.module, DebugOptions(verify=True))
    assert twins.step(variable(5, 4)).step(variable(5, 4)).report.runtime_calls == 2


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        (lambda c, x: x * 2, "output"),
        (lambda c, x: x.apply("Tanh").detach() + (x - x.detach()), r"the gradient of args\[0\]"),
    ],
)
def test_verify_names_what_differs(wrong, name, monkeypatch):
    monkeypatch.setitem(RULES, "tanh", wrong)
    with pytest.raises(RuntimeError, match=f"verify: {name} differs"):
        strict(nn.Tanh(), DebugOptions(verify=True))(variable(5))


def test_verify_says_when_random_operators_prevent_it():
    with pytest.warns(UserWarning, match="random operators prevent"):
        strict(nn.Dropout(), DebugOptions(verify=True))(variable(5))


class Opinionated(Model):
    """Its attribute names clash with the wrapper's, and it overrides nn.Module's methods."""

    def _forward(self, x):
        return x + 1

    def other_forward(self, x):
        return x * self.scale * 2

    def switch(self):
        self.forward = self.other_forward

    def requires_grad_(self, requires_grad=True):
        self.body.requires_grad_(requires_grad)
        return self

    def double(self):
        self.label = "double"
        return super().double()


def test_modules_own_methods_are_not_hidden():
    wrapper, x = strict(Opinionated()), torch.ones(2, 4)
    torch.testing.assert_close(wrapper._forward(x), x + 1)
    assert wrapper.requires_grad_(False) is wrapper
    assert [p.requires_grad for p in wrapper.parameters()] == [True, False, False, False, False]
    assert wrapper.double().label == "double"


def test_module_that_switches_its_forward_stays_in_the_runtime():
    wrapper, x = strict(Opinionated()), torch.ones(2, 4)
    wrapper(x)
    wrapper.switch()
    torch.testing.assert_close([wrapper(x), wrapper.module(x)], [2 * x, 2 * x])
    assert report(wrapper).runtime_calls == 2


def test_export_refuses_to_lose_the_wrappers_hooks(tmp_path):
    wrapper = strict(Model())
    wrapper.register_forward_hook(lambda _module, _args, y: 2 * y)
    with pytest.raises(RuntimeError, match="hooks"):
        wrapper.export(tmp_path / "model.onnx", torch.ones(2, 4))
