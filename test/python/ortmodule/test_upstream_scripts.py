"""What scripts for onnxruntime-training's ORTModule import, set and catch."""

import copy
import inspect
import os
import subprocess
import sys
import warnings

import onnx
import pytest
import torch
from harness import Lambda, Twins, around, stateless, strict, variable
from torch import nn

from onnxruntime_training import ortmodule, report
from onnxruntime_training.ortmodule import DebugOptions, LogLevel, ORTModule, _fallback

Policy = _fallback._FallbackPolicy

SCRIPT = """
import torch
from onnxruntime_training.ortmodule import DebugOptions, LogLevel, ORTModule
from onnxruntime_training.ortmodule._custom_autograd_function import enable_custom_autograd_support
from onnxruntime_training.ortmodule._fallback import ORTModuleFallbackException

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)

class Net(torch.nn.Linear):
    def forward(self, x):
        return Double.apply(super().forward(x))

def step():
    model = ORTModule(Net(2, 2), DebugOptions(log_level=LogLevel.WARNING))
    for _ in range(2):
        model(torch.ones(3, 2)).sum().backward()
    assert model.bias.grad.tolist() == [12, 12]

try:
    step()
except RuntimeError as error:
    assert "enable_custom_autograd_support" in str(error)
else:
    raise SystemExit("the variable did not turn Functions off")
enable_custom_autograd_support()
step()
"""


def test_script_runs_in_silence():
    variables = os.environ | {"ORTMODULE_ENABLE_CUSTOM_AUTOGRAD": "0"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_debug_options_can_be_read_back(tmp_path):
    options = DebugOptions(LogLevel.INFO, True, "net", str(tmp_path), {"ignored": 1})
    saving = options.save_onnx_models
    assert (saving.save, saving.name_prefix, saving.path) == (True, "net", str(tmp_path))
    assert options.logging.log_level == options.log_level == LogLevel.INFO
    with pytest.raises(ValueError, match="onnx_prefix"):
        DebugOptions(save_onnx=True)


def test_variables_override_debug_options(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", "INFO")
    monkeypatch.setenv("ORTMODULE_SAVE_ONNX_PATH", str(tmp_path))
    options = DebugOptions(LogLevel.ERROR, save_onnx=True, onnx_prefix="net", save_path="nowhere")
    model = strict(nn.Linear(4, 2), options)
    model(variable(3, 4))
    with torch.no_grad():
        model(variable(3, 4))
    assert "captured Linear" in caplog.text
    outputs = {
        (stage, mode): len(onnx.load(tmp_path / f"net_{stage}_{mode}.onnx").graph.output)
        for stage in ("torch_exported", "optimized")
        for mode in ("training", "inference")
    }
    assert outputs.pop(("optimized", "training")) == 1 + 3  # With the gradients.
    assert set(outputs.values()) == {1}


def test_graph_with_a_function_is_saved(tmp_path):
    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient)

    options = DebugOptions(save_onnx=True, onnx_prefix="net", save_path=tmp_path)
    strict(around(Flip.apply), options)(variable(3, 4))
    nodes = onnx.load(tmp_path / "net_optimized_training.onnx").graph.node
    assert {"PythonOp", "PythonOpGrad"} <= {node.op_type for node in nodes}


FAILURES = {
    "DEVICE": (ortmodule.ORTModuleDeviceException, lambda: torch.ones(2, device="meta")),
    "DATA": (ortmodule.ORTModuleIOError, lambda: torch.ones(2).to_sparse()),
    "ONNX_MODEL": (ortmodule.ORTModuleONNXModelException, lambda: torch.ones(2)),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("policy", [None, *Policy.__members__])
def test_fallback_policy(policy, failure, monkeypatch):
    if policy:
        monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", policy)
    exception, make_input = FAILURES[failure]
    model = ORTModule(stateless(lambda x: (x.is_leaf, x)))
    if policy is None or "FORCE" in policy or policy == f"FALLBACK_UNSUPPORTED_{failure}":
        with pytest.warns(UserWarning, match="running eager"):
            assert model(make_input())[0] is True
    else:
        with pytest.raises(exception) as caught:
            model(make_input())
        assert isinstance(caught.value, ortmodule.ORTModuleFallbackException)


def test_policy_can_be_assigned_and_yields_to_the_argument(monkeypatch):
    module = stateless(lambda x: x.is_leaf)
    monkeypatch.setattr(ortmodule, "ORTMODULE_FALLBACK_POLICY", Policy.FALLBACK_DISABLE)
    with pytest.raises(ortmodule.ORTModuleONNXModelException):
        ORTModule(module)(torch.ones(1))
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_FORCE_TORCH_FORWARD")
    with pytest.raises(ortmodule.ORTModuleONNXModelException):
        strict(module)(torch.ones(1))


@pytest.mark.parametrize("name", ["FALLBACK_POLICY", "LOG_LEVEL", "MEMORY_OPT_LEVEL"])
def test_bad_value_of_a_variable_is_named(name, monkeypatch):
    monkeypatch.setenv(f"ORTMODULE_{name}", "7")
    with pytest.raises(ValueError, match=f"ORTMODULE_{name} must be one of .* not '7'"):
        ORTModule(nn.Tanh())


def test_other_variables_get_one_warning_each(monkeypatch):
    for name in ("USE_TRITON", "CACHE_DIR"):
        monkeypatch.setenv(f"ORTMODULE_{name}", "1")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            ORTModule(nn.Tanh())
    assert [(str(w.message).split()[0], w.filename) for w in caught] == [
        ("ORTMODULE_CACHE_DIR", __file__),
        ("ORTMODULE_USE_TRITON", __file__),
    ]


def test_memory_levels_save_less_for_backward(monkeypatch):
    layers = nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(16, 16), nn.GELU())))
    saved = []
    for level in "012":
        monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", level)
        twins = Twins(copy.deepcopy(layers)).step(variable(512, 16)).step(variable(300, 16))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=sizes: s.append(t.nbytes), id):
            twins.ours(variable(512, 16))
        saved.append(sum(sizes))
    assert saved[0] > saved[1] > saved[2]


def test_memory_level_says_when_it_cannot_apply(monkeypatch):
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", "1")
    with pytest.warns(UserWarning, match="ORTMODULE_MEMORY_OPT_LEVEL has no effect"):
        Twins(stateless(lambda x: x[x > 0].sin())).step(variable(9))


class Scored(nn.Linear):
    def forward(self, features, scale=1):
        """Scores them."""
        return super().forward(features) * scale

    def loss(self, features):
        return self(features).sum()

    def train_only_bias(self):
        super().requires_grad_(False)
        self.bias.requires_grad_()


def test_forward_has_the_modules_signature_and_methods_call_the_wrapper():
    model = strict(Scored(4, 2))
    assert inspect.signature(model.forward) == inspect.signature(model.module.forward)
    assert model.forward.__doc__ == "Scores them."
    assert isinstance(model, Scored) and isinstance(model, ORTModule)
    model.train_only_bias()
    model.loss(torch.ones(3, 4)).backward()
    assert (model.weight.grad, model.bias.grad.tolist()) == (None, [3, 3])
    assert report(model).runtime_calls == 1


def test_methods_of_a_module_with_its_own_module_attribute_see_that_one():
    class Holder(Lambda):
        def inner(self):
            return self.module

    holder = Holder(lambda m, x: m.module(x), module=nn.Tanh())
    assert strict(holder).inner() is holder.module


def test_data_parallel_is_refused():
    with pytest.raises(ortmodule.ORTModuleTorchModelException, match="DistributedDataParallel"):
        strict(nn.Tanh())._replicate_for_data_parallel()
