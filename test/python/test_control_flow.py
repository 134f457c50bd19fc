"""If, Loop and Scan: results against stock onnxruntime, and gradients against differences."""

import graphs
import numpy as np
import onnx
import onnxruntime
import pytest
from differences import assert_gradients_match, seeds_for, with_backward
from providers import on_each

from onnxruntime_training import differentiate

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((4, 3)), RANDOM.standard_normal((3, 3))

BRANCH = """
(bool flag, double[4, 3] x, double[3, 3] w) => (double[4, 3] y, int64 side) {
  y, side = If (flag) <
    then_branch = yes () => (double[4, 3] a, int64 one) {
      product = MatMul(x, w)
      a = Tanh(product)
      one = Constant<value_int = 1>()
    },
    else_branch = no () => (double[4, 3] b, int64 two) {
      b = Mul(x, x)
      two = Constant<value_int = 2>()
    }>
}"""

COUNTED = """
(int64 count, double[4, 3] x, double[3, 3] w) => (double[4, 3] y, double[?, 3] rows) {
  y, rows = Loop (count, "", x) <
    body = step (int64 i, bool go, double[4, 3] h) => (bool on, double[4, 3] next, double[3] row) {
      on = Identity(go)
      product = MatMul(h, w)
      next = Tanh(product)
      row = Gather(h, i)
    }>
}"""

NESTED = """
(bool start, double[4, 3] x, double[3, 3] w) => (double[4, 3] y, int64 steps) {
  zero = Constant<value_int = 0>()
  y, steps = Loop ("", start, x, zero) <
    body = step (int64 i, bool go, double[4, 3] h, int64 n)
        => (bool on, double[4, 3] next, int64 m) {
      one = Constant<value_int = 1>()
      three = Constant<value_int = 3>()
      m = Add(n, one)
      on = Less(m, three)
      is_second = Equal(i, one)
      next = If (is_second) <
        then_branch = yes () => (double[4, 3] a) { a = MatMul(h, w) },
        else_branch = no () => (double[4, 3] b) { b = Mul(h, x) }>
    }>
}"""

SCAN = """
(double[3] h0, double[?, 3] x, double[3, ?] u, double[3, 3] w)
    => (double[3] last, double[3, ?] states, double[?, 3] products) {
  last, states, products = Scan (h0, x, u) <
    num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
    scan_output_axes = [1, 0], scan_output_directions = [1, 0],
    body = step (double[3] h, double[3] a, double[3] b)
        => (double[3] next, double[3] state, double[3] product) {
      mixed = MatMul(h, w)
      total = Add(mixed, a)
      next = Tanh(total)
      state = Identity(next)
      product = Mul(next, b)
    }>
}"""


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {graph}')


def case(name, graph, **feeds):
    return pytest.param(parse(graph), {key: np.array(x) for key, x in feeds.items()}, id=name)


CASES = [
    *(case(f"if {flag}", BRANCH, flag=flag, x=X, w=W) for flag in (True, False)),
    *(case(f"for {count}", COUNTED, count=count, x=X, w=W) for count in (0, 1, 4)),
    *(case(f"while {start}", NESTED, start=start, x=X, w=W) for start in (True, False)),
    case("scan", SCAN, h0=W[0], x=X, u=X.T * 2, w=W),
]


def floats(model):
    return (
        [v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE]
        for values in (model.graph.input, model.graph.output)
    )


def assert_matches_onnxruntime(ours, theirs, feeds):
    expected = onnxruntime.InferenceSession(theirs.SerializeToString()).run(None, feeds)
    for a, b in zip(graphs.compiled(ours)(feeds.values()), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, strict=True)


@on_each
@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_results_and_two_derivatives(model, feeds):
    assert_matches_onnxruntime(model, model, feeds)
    wrt, outputs = floats(model)
    for seeded in (outputs, outputs[:1], outputs[-1:]):
        assert_gradients_match(model, feeds, wrt, seeded, samples=2)
    assert_gradients_match(*with_backward(model, feeds, wrt, outputs), samples=2, together=True)


@pytest.mark.parametrize(("model", "feeds"), [CASES[i] for i in (0, 1, 4, 5, 7)])
def test_portable_gradients(model, feeds):
    wrt, outputs = floats(model)
    portable = differentiate(model, wrt, portable=True)
    onnx.checker.check_model(portable)
    seeds = {f"{name}_grad": seed for name, seed in seeds_for(model, feeds, outputs).items()}
    assert_matches_onnxruntime(differentiate(model, wrt), portable, feeds | seeds)


def test_body_reads_an_initializer():
    model = parse(COUNTED)
    given = graphs.compiled(differentiate(model, ["w"], ["y"]))([np.array(3), X, W, X])
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    stored = graphs.compiled(differentiate(model, ["w"], ["y"]))([np.array(3), X, X])
    np.testing.assert_array_equal(stored[-1], given[-1])


def test_scan_over_nothing():
    feeds = {"h0": W[0], "x": X[:0], "u": X[:0].T, "w": W}
    assert_gradients_match(parse(SCAN), feeds, list(feeds), ["last", "states"])


@pytest.mark.parametrize(
    ("graph", "old", "new", "message"),
    [
        (BRANCH, "Mul(x, x)", "Cast<to = 1>(x)", "gives float64 where float32 is expected"),
        (BRANCH, "Mul(x, x)", "Mul(x, a)", "'a' is used before it is defined"),
        (BRANCH, "Mul(x, x)", "Spell(x)", "Spell has no kernel"),
        (COUNTED, "Tanh(product)", "Cast<to = 1>(h)", "gives float32 where float64 is expected"),
        (COUNTED, "Tanh(product)", 'Dropout(product, "", go)', "random"),
        (COUNTED, '(count, "", x)', '(count, "", x, x)', "do not match"),
        (SCAN, "num_scan_inputs = 2", "num_scan_inputs = 7", "too few inputs"),
    ],
)
def test_faulty_body_is_refused(graph, old, new, message):
    with pytest.raises(RuntimeError, match=message):
        differentiate(parse(graph.replace(old, new)), ["x"])


def test_state_that_grows_runs_but_has_no_gradient():
    model = parse(COUNTED.replace("Tanh(product)", "Concat<axis = 0>(h, product)"))
    assert graphs.compiled(model)([np.array(2), X, W])[0].shape == (16, 3)
    with pytest.raises(RuntimeError, match="changes its shape"):
        graphs.compiled(differentiate(model, ["w"], ["y"]))([np.array(2), X, W, np.ones((16, 3))])
