"""Placement, copies, compiling and memory, and the GPU provider through each public API."""

import concurrent.futures
import csv
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import providers
import pytest
import torch
from digits_cpp.prepare import prepare
from exports import cnn, export, mlp, ortt
from harness import Lambda, NearTwins, Twins, stateless, strict, variable
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onnxruntime_training import ORTModule, Trainer, backend, report


@pytest.mark.gpu
def test_make_test_has_an_opencl_device():
    assert providers.why_absent("opencl") is None


def test_cpu_takes_what_is_left_with_one_copy_each_way(gpu):
    twins = Twins(stateless(lambda x: x.exp().sort(1).values.sin()))
    twins.step(torch.randn(3, 5))
    assert twins.report.nodes_by_provider == {gpu: 2, "cpu": 1}
    assert twins.report.copies == 4  # The input, both sides of the sort, and the result.
    assert "copies" in str(twins.report)


def test_saved_tensors_stay_on_the_device(gpu):
    twins = Twins(stateless(lambda x: x.exp().softmax(0).tanh().softmax(1) + 1))
    twins.step(variable(3, 5))
    assert twins.report.copies == 4  # The input, the result, and the gradient of each.


def test_cpu_first_leaves_the_device_alone(gpu):
    module = ORTModule(mlp(), providers=["cpu", gpu], fallback="error")
    module(torch.randn(2, 6))
    assert (report(module).nodes_by_provider.keys(), report(module).copies) == ({"cpu"}, 0)


def test_new_sizes_compile_nothing(gpu):
    """The sizes lie on one side of each threshold for cutting a sum or moving an upload."""

    def forward(m, image, ids):
        return F.cross_entropy(m.cnn(image) + m.norm(m.table(ids)).mean(1)[:, :3], ids[:, 0] % 3)

    module = Lambda(forward, cnn=cnn(), table=nn.Embedding(50, 8), norm=nn.LayerNorm(8))
    twins = NearTwins(module)
    kernels = []
    for batch, length in ((40, 33), (48, 49), (64, 70)):
        twins.step(torch.randn(batch, 3, 12, 12), torch.randint(50, (batch, length)))
        kernels.append(set(providers.environment().generated_kernels()))
    assert kernels[1] | kernels[2] <= kernels[0]


def test_names_from_a_model_stay_out_of_kernels(gpu):
    name = "}\n#error planted"
    nodes = [onnx.helper.make_node("Sinh", ["x"], [name], name)]
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [3]) for n in ("x", name))
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(nodes, name, [x], [y]),
        opset_imports=[onnx.helper.make_opsetid("", 18)],
    )
    (actual,) = backend.prepare(model, providers=[gpu]).run([np.ones(3, np.float32)])
    np.testing.assert_allclose(actual, np.sinh(1), rtol=1e-6)
    assert "planted" not in "".join(providers.environment().generated_kernels())


def test_autograd_features(gpu):
    layers = mlp().double()
    x = variable(4, 6, dtype=torch.float64)

    def gradients(module):
        twice = module(x).square().sum()
        (first,) = torch.autograd.grad(twice, x, create_graph=True)
        checkpointed = checkpoint(module, x, use_reentrant=False).sum()
        wrt = list(layers.parameters())
        kept = torch.autograd.grad(twice, wrt, retain_graph=True)
        return kept, torch.autograd.grad(twice + first.square().sum() + checkpointed, wrt)

    torch.testing.assert_close(gradients(strict(layers)), gradients(layers))
    loss = strict(layers)(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_threads_share_a_module_and_results_repeat_exactly(gpu):
    layers = nn.Sequential(nn.Embedding(5, 6), mlp())
    module, ids = strict(layers), torch.randint(5, (300,))

    def step(_):
        return torch.autograd.grad(module(ids).square().sum(), list(layers.parameters()))

    expected = step(0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual in pool.map(step, range(24)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_module_works_after_running_out_of_device_memory(gpu):
    twins = Twins(stateless(lambda x: (x[:, None] * x).softmax(1).sum(0)))
    twins.step(variable(5))
    with pytest.raises(MemoryError, match="out of memory"):
        twins.ours(variable(1 << 20))
    twins.step(variable(5)).step(variable(9))
    assert twins.report.fallback_calls == 0


@pytest.mark.parametrize(
    "options", [{"max_gradient_norm": 0.1}, {"optimizer": "sgd", "momentum": 0.9}], ids=str
)
def test_trainer_follows_the_cpu_and_their_checkpoints_pass_both_ways(gpu, tmp_path, options):
    path = export(mlp(dropout=0.2), torch.ones(2, 6), tmp_path / "m.onnx", training=True)
    options = options | {"loss": "cross-entropy", "accumulation": 2, "learning_rate": 0.01}
    trainers = [Trainer(path, providers=[name], **options) for name in ("cpu", gpu)]
    batch = {"x": torch.randn(9, 6).numpy(), "labels": np.arange(9) % 3}
    for step in range(8):
        expected, actual = (trainer.step(batch) for trainer in trainers)
        assert actual == pytest.approx(expected, rel=1e-5)
        if step in (2, 5):
            trainers[step % 2].save(tmp_path / "state")
            trainers[1 - step % 2].load(tmp_path / "state")
    for read in (
        Trainer.weights,
        lambda t: t.gradients(batch),
        lambda t: t.predict({"x": batch["x"]}),
    ):
        torch.testing.assert_close(*map(read, trainers), rtol=1e-4, atol=1e-5)
    trainers[1].export_model(tmp_path / "out.onnx")
    torch.testing.assert_close(
        Trainer(tmp_path / "out.onnx", loss="mse").weights(), trainers[1].weights()
    )


def test_command_trains_digits_and_shows_placement(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path)
    common = ("--loss", "cross-entropy", "--provider", gpu)
    recipe = ("--epochs", 20, "--lr", 0.01, "--decay", "linear", "--validation", 0.2)
    ortt(
        "train",
        "digits.onnx",
        "digits.csv",
        "-o",
        "out.onnx",
        "--metrics",
        "m.csv",
        *common,
        *recipe,
    )
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert float(rows[-1]["validation_accuracy"]) > 0.97

    survey = json.loads(ortt("inspect", "digits.onnx", "--json", *common))
    assert {n["provider"] for n in survey["nodes"] if "MatMul" in n["op"]} == {gpu}
    assert any("float32[2, 64] to the device" in copy for copy in survey["copies"])
    assert "copies between the host and the device" in ortt(
        "inspect", "digits.onnx", "--all", *common
    )


def python(program, **variables):
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True
    )
    return done.stderr


@pytest.mark.gpu
def test_absent_device_is_named(tmp_path):
    ask = "from onnxruntime_training._environment import with_providers as w; w(['opencl', 'cpu'])"
    assert "found no OpenCL device" in python(ask, OCL_ICD_VENDORS=str(tmp_path))
    assert "contains 'abacus'" in python(ask, ORTT_OPENCL_DEVICE="abacus")
    if providers.why_absent("cuda"):
        with pytest.raises(NotImplementedError, match=r"the cuda provider (needs|found no)"):
            ORTModule(mlp(), providers=["cuda", "cpu"])
    model = export(mlp(), torch.ones(2, 6), tmp_path / "m.onnx")
    assert "no provider named 'tpu'" in ortt("inspect", model, "--provider", "tpu", status=1)
