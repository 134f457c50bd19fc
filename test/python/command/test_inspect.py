"""`ortt grad`, `ortt inspect` and `ortt schema`."""

import json
import re

import numpy as np
import onnx
import pytest
import torch
from exports import ROOT, cnn, export, mlp, ortt, stock

from onnxruntime_training import differentiate, register_schemas


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_grad():
    module, x = mlp(), torch.randn(4, 6)
    export(module, x, "model.onnx")
    ortt("grad", "model.onnx", "-o", "all.onnx")
    names = [output.name for output in onnx.load("all.onnx").graph.output]
    assert names == ["y", "0.bias_grad", "0.weight_grad", "3.bias_grad", "3.weight_grad"]
    ortt("grad", "model.onnx", "-o", "some.onnx", "--wrt", "x", "--wrt", "0.weight", "--portable")
    seed = torch.randn(4, 3)
    expected = torch.autograd.grad(module(x.requires_grad_()), [x, module[0].weight], seed)
    actual = stock("some.onnx", x=x.detach().numpy(), y_grad=seed.numpy())[1:]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)
    assert "would overwrite" in ortt("grad", "model.onnx", "-o", "./model.onnx", status=1)


def test_inspect():
    export(cnn(), torch.ones(2, 3, 8, 8), "model.onnx")
    options = ("--loss", "cross-entropy", "--freeze", "0.*", "--batch-norm", "live")
    report, larger = (
        json.loads(ortt("inspect", "model.onnx", "--json", *options, "--size", f"batch={n}"))
        for n in (64, 640)
    )
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 3, 8, 8]}
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 3]}]
    roles = {parameter["name"]: parameter["role"] for parameter in report["parameters"]}
    assert [roles[name] for name in ("0.weight", "1.running_var", "9.bias")] == [
        "frozen",
        "statistic",
        "trainable",
    ]
    assert {(node["pass"], node["provider"]) for node in report["nodes"]} == {
        ("forward", "cpu"),
        ("backward", "cpu"),
    }
    assert [64, 8, 8, 8] in [tensor["shape"] for tensor in report["saved"]]
    assert report["peak_bytes"] > 4 * 64 * 8 * 8 * 8
    assert 5 < larger["peak_bytes"] / report["peak_bytes"] <= 10
    assert "with batch=2" in ortt("inspect", "model.onnx")


def test_summary_fits_one_screen():
    export(torch.nn.Sequential(*(mlp(3, 3) for _ in range(30))), torch.ones(2, 3), "model.onnx")
    options = ("inspect", "model.onnx", "--head", 5, "--lora", 2)
    summary = ortt(*options)
    assert len(summary.splitlines()) < 30
    assert f"trainable  {59 * 2 * (3 + 16) + 17 * 5} numbers" in summary
    assert ortt(*options, "--all").count("trainable") == 59 * 2 + 2


def test_drawing_has_the_models_own_nodes():
    export(mlp(), torch.ones(2, 6), "model.onnx")
    drawing = ortt("inspect", "model.onnx", "--dot", "--freeze", "0.*", "--size", "batch=7")
    boxes = re.findall(r' n\d+ \[label="(\w+).*fillcolor=(\w+)', drawing)
    assert boxes == [("Gemm", "gray90"), ("Tanh", "gray90"), ("Gemm", "orange")]
    assert 'n1 -> n2 [label=" [7, 16]"]' in drawing
    assert "trains a weight" in drawing
    assert 'class="backward"' in ortt("inspect", "model.onnx", "--dot", "--all")


@pytest.mark.parametrize("command", ["train", "run", "grad", "inspect", "schema"])
def test_help_has_examples_and_no_types(command):
    text = ortt(command, "--help")
    assert f"EXAMPLES:\n  ortt {command} " in text
    assert not re.search(r"TEXT|INT\b|FLOAT|POSITIVE|Excludes|REQUIRED|[{}]", text)


def test_schema_lists_onnxruntimes_operators():
    assert "com.microsoft::MatMulNBits  composed" in ortt("schema", "nbits")


def test_inspect_lists_gaps_and_keeps_names_as_text():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { h = Mul(x, w) y = my.Magic(h) }""")
    model.graph.node[1].name = name = 'a"];\\\x1b\nb'
    onnx.save(model, "model.onnx")
    report = json.loads(ortt("inspect", "model.onnx", "--json"))
    assert report["unsupported"] == [
        {"op": "my::Magic", "lacks_kernel": True, "lacks_gradient": True, "nodes": [name]}
    ]
    assert [node["provider"] for node in report["nodes"]] == ["cpu", "none"]
    assert report["peak_bytes"] is None
    assert r'label="my::Magic\na\"];\\\\x1b\nb"' in ortt("inspect", "model.onnx", "--dot")
    assert "\x1b" not in ortt("inspect", "model.onnx")


def test_schema_agrees_with_the_onnx_package():
    (conv,) = json.loads(ortt("schema", "conv", "--json"))
    expected = onnx.defs.get_schema("Conv", conv["versions"][-1])
    assert [port["name"] for port in conv["inputs"]] == [port.name for port in expected.inputs]
    assert [attribute["name"] for attribute in conv["attributes"]] == sorted(expected.attributes)
    assert conv["types"]["T"] == list(expected.type_constraints[0].allowed_type_strs)
    assert (conv["versions"][:2], conv["gradient"], conv["providers"]) == ([1, 11], "rule", ["cpu"])
    assert "input_convention" in ortt("schema", "PythonOp")
    assert {"MaxPool", "AveragePool"} < set(ortt("schema", "pool").split())
    assert "ortt::AdamW" in ortt("schema", "weight decay")
    assert "no operator" in ortt("schema", "zzz", status=1)


def test_schema_says_how_a_gpu_runs_each_operator():
    found = {entry["op"]: entry["gpu"] for entry in json.loads(ortt("schema", "--json"))}
    expected = {"MatMul": "kernel", "Tanh": "fused", "Reshape": "view", "ArgMax": "composed"}
    expected |= {"If": "composed", "TopK": "cpu", "NonZero": "cpu", "SequenceAt": "no"}
    assert {op: found[op] for op in expected} == expected
    assert "gpu       kernel" in ortt("schema", "Conv")


@pytest.mark.gpu
@pytest.mark.opencl
@pytest.mark.parametrize("op", ["Softmax", "Tanh", "Softsign", "Det"])
def test_schema_agrees_with_where_a_node_runs(op):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, 3, 3] x) => (float[] y) <float[3] w = {{1, 2, 3}}> {{
        h = Mul(x, w)
        [tested] y = {op}(h) }}""")
    onnx.save(model, "model.onnx")
    nodes = json.loads(ortt("inspect", "model.onnx", "--provider", "opencl", "--json"))["nodes"]
    (entry,) = json.loads(ortt("schema", op, "--json"))
    (provider,) = {node["provider"] for node in nodes if node["name"] == "tested"}
    assert provider == ("cpu" if entry["gpu"] == "cpu" else "opencl")


def test_operators_page_is_current():
    expected = ortt("schema", "--markdown")
    assert (ROOT / "docs/operators.md").read_text() == expected, (
        "ortt schema --markdown > docs/operators.md"
    )


def test_registered_schemas_let_the_checker_check_our_nodes():
    register_schemas()
    register_schemas()
    model = onnx.load(export(cnn(), torch.ones(2, 3, 8, 8), "model.onnx", training=True))
    trained = differentiate(model, ["0.weight", "9.weight"])
    onnx.checker.check_model(trained, full_check=True)
    next(node for node in trained.graph.node if node.op_type == "ConvGradWeight").input.pop()
    with pytest.raises(onnx.checker.ValidationError, match="input size 2"):
        onnx.checker.check_model(trained)
