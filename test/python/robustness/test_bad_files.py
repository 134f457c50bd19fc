"""Files that break a rule or pass a limit. Each is refused by name, in little memory and time."""

import io
import resource
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import scaling
from exports import ortt
from onnx import helper

from onnxruntime_training import Trainer

HEAD = '<ir_version: 9, opset_import: ["": 18, "my": 1, "ortt": 1]>'
FUNCTION = '<domain: "my", opset_import: ["": 18, "my": 1]>'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=np.ones((4, 2)), y=np.ones((4, 2)))


def model(nodes, constants="", functions=()):
    """`nodes` make y from h."""
    graph = f"g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {{2, 3}} {constants}>"
    defined = "".join(f"\n{FUNCTION} {function}" for function in functions)
    return onnx.parser.parse_model(f"{HEAD} {graph} {{ h = Mul(x, w) {nodes} }} {defined}")


def train(proto, status):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    onnx.save(proto, "model.onnx")
    arguments = ("model.onnx", "data.npz", "-o", "out.onnx", "--loss", "mse", "--threads", 1)
    return ortt("train", *arguments, status=status, preexec_fn=cap)


def chain(depth, body, last="b = Relu(a)", attributes=""):
    """Functions that each call the next."""
    bodies = [body.replace("NEXT", f"my.F{i + 1}") for i in range(depth - 1)] + [last]
    return [f"F{i} {attributes} (a) => (b) {{ {text} }}" for i, text in enumerate(bodies)]


def nested_ifs(depth):
    text = "y0 = Relu(h)"
    for i in range(depth):
        branches = f"then_branch = t () => (y{i}) {{ {text} }}"
        branches += f", else_branch = e () => (z{i}) {{ z{i} = Neg(h) }}"
        text = f"y{i + 1} = If<{branches}>(c)"
    return model(f"{text} y = Neg(y{depth})", ", bool c = {1}")


def edited(proto, edit):
    edit(proto.graph)
    return proto


def short_data(graph):
    graph.initializer[0].ClearField("float_data")
    graph.initializer[0].raw_data = bytes(7)


def large_constant_called_often():
    proto = model("y = my.F0(h)", "", chain(16, "t = NEXT(a) b = NEXT(t)"))
    constant = onnx.numpy_helper.from_array(np.ones(1 << 18))
    proto.functions[-1].node.append(helper.make_node("Constant", [], ["k"], value=constant))
    return proto


def graph_attribute_that_doubles():
    both = "c = Constant<value = bool {1}>() "
    both += "b = If<then_branch: graph = @g, else_branch: graph = @g>(c)"
    functions = chain(15, f"b = NEXT<g = g () => (b) {{ {both} }}>(a)", both, "<g>")
    many = " ".join(f"r{i} = Neg(h)" for i in range(200))
    return model(f"y = my.F0<g = g () => (r0) {{ {many} }}>(h)", "", functions)


ONES = ", ".join(["1"] * 63)
REFUSED = {
    "cycle": (
        model("[a] p = Add(h, y) y = Relu(p)"),
        "node 'a' (Add): the value 'y' is used before",
    ),
    "dangling name": (model("[a] y = Add(h, ghost)"), "node 'a' (Add): the value 'ghost'"),
    "attribute type": (
        model('[a] y = Softmax<axis = "last">(h)'),
        "node 'a' (Softmax): Mismatched attribute type",
    ),
    "size that overflows": (
        model("[a] y = Expand(h, s)", f", int64[4] s = {{{2**40}, {2**40}, 1, 1}}"),
        f"node 'a' (Expand of float32[4, 2], int64[4]): the shape [{2**40}, {2**40}, 4, 2] is too",
    ),
    "short data": (edited(model("y = Relu(h)"), short_data), "the tensor 'w': 7 bytes"),
    "index": (
        model("[a] y = Gather<axis = 1>(h, i)", ", int64[2] i = {0, 2}"),
        "node 'a' (Gather of float32[4, 2], int64[2]): index 2 is out of range",
    ),
    "body on a product": (
        model("y = MatMul<__g = g () => (r) { r = Neg(w) }>(h, h)"),
        "it cannot have a body",
    ),
    "our operator in ONNX's domain": (
        edited(
            model("y = Relu(h)"), lambda graph: setattr(graph.node[1], "op_type", "ortt::Log1p")
        ),
        "cannot have a colon",
    ),
    "axis of a norm": (model("[a] y = LayerNormalization<axis = 2>(h, w)"), "node 'a'"),
    "axis of Flatten": (model("y = Flatten<axis = 3>(h)"), "axis 3 is out of range"),
    "kind of padding": (
        model(
            'p = Unsqueeze(h, i) y = MaxPool<kernel_shape = [1], auto_pad = "SAME">(p)',
            ", int64[1] i = {1}",
        ),
        "auto_pad cannot be 'SAME'",
    ),
    "ladder of quantised joins": (
        model(
            "q0 = QuantizeLinear(h, s)"
            + "".join(f" q{i + 1} = Concat<axis = 0>(q{i}, q{i})" for i in range(60))
            + " y = DequantizeLinear(q60, s)",
            ", float s = {1}",
        ),
        "pass through over 256 nodes",
    ),
    "axes of a tensor": (
        edited(model("y = Relu(h)"), lambda graph: graph.initializer[0].dims.extend([1] * 64)),
        "the tensor 'w': a shape has 65 axes, and the limit is 64",
    ),
    "axes of a result": (
        model("[a] y = Reshape(h, s)", f", int64[65] s = {{4, 2, {ONES}}}"),
        "a shape has 65 axes, and the limit is 64",
    ),
    "list of sizes": (
        model(
            "s = Expand(one, n) [a] y = Reshape(h, s)",
            f", int64[1] one = {{1}}, int64[1] n = {{{2**33}}}",
        ),
        "8589934592 sizes, and the limit is 1000000",
    ),
    "nested functions": (model("y = my.F0(h)", "", chain(33, "b = NEXT(a)")), "nest over 32 deep"),
    "nested functions, met from the inside": (
        model(
            " ".join(f"t{i} = my.F{i}(h)" for i in range(999, 0, -1)) + " y = my.F0(h)",
            "",
            chain(1000, "b = NEXT(a)"),
        ),
        "nest over 32 deep",
    ),
    "nodes": (
        model("y = my.F0(h)", "", chain(30, "t = NEXT(a) b = NEXT(t)")),
        "over 2000000 nodes",
    ),
    "nodes by attribute": (graph_attribute_that_doubles(), "with its functions inlined"),
    "attributes": (
        model(f"y = Relu<{', '.join(f'a{i} = 1' for i in range(1001))}>(h)"),
        "it has over 1000 attributes",
    ),
    "bytes": (large_constant_called_often(), "over 2147483648 bytes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_model_is_refused(name):
    proto, message = REFUSED[name]
    assert message in train(proto, status=1)


@pytest.mark.parametrize(
    "proto",
    [
        model("y = my.F0(h)", "", chain(32, "b = NEXT(a)")),
        nested_ifs(30),
        model(
            "r = Reshape(h, s) t = Tanh(r) y = Flatten(t)", f", int64[64] s = {{4, 2, {ONES[3:]}}}"
        ),
    ],
    ids=["functions", "bodies", "axes"],
)
def test_model_at_a_limit_trains(proto):
    assert "wrote out.onnx" in train(proto, status=0)


def test_deep_graph_needs_no_deep_stack():
    onnx.save(scaling.SHAPES["layers"](20_000), "model.onnx")
    np.savez("data.npz", x=np.ones((2, 4)), y=np.ones((2, 4)))
    assert "wrote" in ortt(
        *("train", "model.onnx", "data.npz", "-o", "out.onnx", "--loss", "mse"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_STACK, (2**18, 2**18)),
    )


@pytest.mark.parametrize(
    ("claimed", "message"), [(2**32 - 2, "shorter than it claims"), (None, "over 8 GiB")]
)
def test_archive_that_claims_too_much(claimed, message):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "x" if claimed else "xyz":
            archive.writestr(f"{name}.npy", bytes(1000))
    sizes = (
        struct.pack("<IH", 1000, len("x.npy")),
        struct.pack("<IH", claimed or 2**32 - 2, len("x.npy")),
    )
    Path("data.npz").write_bytes(file.getvalue().replace(*sizes))
    assert message in train(model("y = Relu(h)"), status=1)


def test_pickled_array_is_not_unpickled():
    np.savez("data.npz", x=np.array([Path("a")], object), y=np.ones(1))
    assert "not plain numbers" in train(model("y = Relu(h)"), status=1)


@pytest.mark.parametrize("op", ["PythonOp", "ATen"])
def test_code_that_a_model_names_is_not_imported(op, monkeypatch, tmp_path):
    Path("planted.py").write_text("open('ran', 'w')\nclass F: pass")
    monkeypatch.syspath_prepend(tmp_path)
    proto = model(f"""context, y = ortt.{op}<func_name = "planted.F", call_id = 0,
        input_convention = "d", input_requires_grads = [1], output_tensor_types = [1],
        output_tensor_requires_grads = [1], input_constants = ["__import__('planted')"]>(h)""")
    with pytest.raises((RuntimeError, NotImplementedError), match=r"planted\.F"):
        Trainer(proto, loss="mse").step({"x": np.ones((1, 2)), "target": np.ones((1, 2))})
    assert "planted" not in sys.modules
    assert not Path("ran").exists()
