"""Models that arrive as ONNX: `differentiate` and its errors."""

import subprocess
import sys

import graphs
import numpy as np
import onnxruntime
import pytest
import torch
from graphs import node

from onnxruntime_training import differentiate

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((4, 2)).astype(np.float32)


def test_differentiate_names_its_inputs_and_outputs():
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Tanh", ["h"], ["y"]),
        node("ArgMax", ["h"], ["i"]),
    ]
    trained = differentiate(
        graphs.model(nodes, {"x": X, "idle": X}, ["y", "i"], {"w": W}), ["w", "x", "idle"]
    )
    assert [value.name for value in trained.graph.input] == ["x", "idle", "y_grad"]
    assert [value.name for value in trained.graph.output] == [
        "y",
        "i",
        "w_grad",
        "x_grad",
        "idle_grad",
    ]

    x, w = (torch.tensor(array, requires_grad=True) for array in (X, W))
    y = (x @ w).tanh()
    y.backward(y.detach())
    actual = graphs.compiled(trained)([X, X, y.detach().numpy()])
    for ours, expected in zip(actual[2:], (w.grad, x.grad, 0 * X), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


def test_saved_model_runs_in_stock_onnxruntime():
    trained = differentiate(graphs.model([node("Sigmoid", ["x"], ["y"])], {"x": X}, ["y"]), ["x"])
    session = onnxruntime.InferenceSession(trained.SerializeToString())
    expected = session.run(None, {"x": X, "y_grad": X})
    np.testing.assert_allclose(graphs.compiled(trained)([X, X]), expected, rtol=1e-5)


def test_one_error_lists_every_unsupported_operator_with_its_nodes():
    nodes = [
        node("vendor::Spell", ["x"], ["a"], name="first"),
        node("vendor::Spell", ["a"], ["y"], name="second"),
        node("vendor::Magic", ["frozen"], ["d"], name="magic"),
    ]
    with pytest.raises(NotImplementedError) as error:
        differentiate(graphs.model(nodes, {"x": X, "frozen": X}, ["y", "d"]), ["x"])
    assert str(error.value).splitlines()[1:] == [
        "  vendor::Magic has no kernel: 'magic'",
        "  vendor::Spell has no kernel and no gradient: 'first', 'second'",
    ]


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([node("Relu", ["ghost"], ["y"])], {}, "'ghost' is used before it is defined"),
        ([node("Relu", ["x"], ["y"]), node("Neg", ["x"], ["y"])], {}, "'y' is defined twice"),
        ([node("Add", ["x"], ["y"], name="short")], {}, r"node 'short' \(Add\)"),
        ([node("Softmax", ["x"], ["y"], axis="last")], {}, "Mismatched attribute type"),
        ([node("ortt::Moments", ["x"], ["y"])], {}, "cannot have 1 inputs"),
        ([node("PRelu", ["x", "x"], ["y"])], {"opset": 6}, "PRelu of opset 6"),
    ],
)
def test_faulty_model_is_refused_with_the_cause(nodes, options, message):
    with pytest.raises(RuntimeError, match=message):
        differentiate(graphs.model(nodes, {"x": X}, ["y"], **options), ["x"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["z"],), "no input or initializer named 'z'"),
        ((["i"],), "'i' is int64"),
        ((["x"], ["x"]), "no output named 'x'"),
    ],
)
def test_faulty_names_are_refused(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        differentiate(
            graphs.model([node("Relu", ["x"], ["y"])], {"x": X, "i": np.array(1)}, ["y"]),
            *arguments,
        )


def test_run_time_error_names_the_node_and_the_shapes():
    run = graphs.compiled(
        graphs.model([node("MatMul", ["x", "w"], ["y"], name="layer")], {"x": X, "w": W}, ["y"])
    )
    with pytest.raises(
        RuntimeError,
        match=r"'layer' \(MatMul of float32\[3, 4\], float32\[3, 4\]\).*cannot be multiplied",
    ):
        run([X, X])
    with pytest.raises(RuntimeError, match="'w' must be float32, but is float64"):
        run([X, W.astype(np.float64)])


@pytest.mark.parametrize(
    "order",
    [
        "onnxruntime_training, onnx, torch",
        "torch, onnxruntime, onnx, onnxruntime_training",
        "onnx, onnxruntime_training, onnxruntime, torch",
    ],
)
def test_loads_in_any_import_order_with_one_openmp_runtime(order):
    script = f"""
import {order}
text = '<opset_import: ["": 21]> g (float[2] x) => (float[2] y) {{ y = Exp(x) }}'
model = onnx.parser.parse_model(text)
onnx.checker.check_model(onnxruntime_training.differentiate(model, ["x"]))
layer, x = torch.nn.Linear(300, 300), torch.randn(300, 300)
torch.testing.assert_close(onnxruntime_training.ORTModule(layer, fallback="error")(x), layer(x))
assert len({{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
