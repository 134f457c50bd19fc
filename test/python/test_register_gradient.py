"""Gradient rules written in Python."""

import graphs
import numpy as np
import onnx
import pytest
from differences import assert_gradients_match, with_backward
from graphs import node

from onnxruntime_training import (
    _C,
    _differentiate,
    _environment,
    _rules,
    differentiate,
    register_gradient,
)

X = np.array([[-1.7, -0.4, 0.3], [0.8, 1.2, 2.6]])
CUBE = """
<ir_version: 10, opset_import: ["": 21, "mine": 1]>
main (double[2, 3] x, double[3] w) => (double[2, 3] y) { y = mine.Cube<gain = 2.0>(x, w) }
<domain: "mine", opset_import: ["": 21]>
Cube <gain> (a, b) => (c) {
  square = Mul(a, a)
  cube = Mul(square, a)
  c = Mul(cube, b)
}"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Rules last for the life of a process, so each test gets its own operator registry."""
    environment = _C.Environment()
    for module in (_rules, _differentiate, _environment):
        monkeypatch.setattr(module, "ENVIRONMENT", environment)


def gradient(op, *more, **options):
    feeds = {"x": X} | {f"x{index}": x for index, x in enumerate(more)}
    model = graphs.model([node(op, list(feeds), ["y"])], feeds, ["y"])
    return graphs.compiled(differentiate(model, ["x"], **options))([*feeds.values(), X * 3])[-1]


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("op", ["Round", "Softsign", "Relu"])
def test_overrides_a_rule_whether_or_not_the_operator_expands(op, portable):
    register_gradient(op)(lambda g: (abs(g.x) <= 1).where(g.dy, 0))
    np.testing.assert_array_equal(gradient(op, portable=portable), (abs(X) <= 1) * X * 3)


def test_rule_for_a_function_of_the_model():
    model, feeds = onnx.parser.parse_model(CUBE), {"x": X, "w": X[0]}
    assert_gradients_match(model, feeds, ["x", "w"], ["y"])

    @register_gradient("Cube", domain="mine")
    def scaled(g):
        return [g.dy * g.attributes["gain"], None]

    trained = differentiate(model, ["x"])
    np.testing.assert_array_equal(graphs.compiled(trained)([X, X[0], X])[-1], X * 2)
    with pytest.raises(RuntimeError, match="has no gradient rule"):
        differentiate(model, ["w"])

    register_gradient("Cube", "mine")(lambda g: [3 * g.dy * g.x**2 * g[1], g.dy * g.x**3])
    assert_gradients_match(model, feeds, ["x", "w"], ["y"])
    assert_gradients_match(*with_backward(model, feeds, ["x", "w"], ["y"]), samples=2)


def test_rule_may_apply_any_operator():
    register_gradient("Exp")(lambda g: g.dy.apply("ReduceL1", [1], keepdims=1) * g.y.apply("Tanh"))
    expected = abs(X * 3).sum(1, keepdims=True) * np.tanh(np.exp(X))
    np.testing.assert_allclose(gradient("Exp"), expected)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda g: 1 / 0, ZeroDivisionError, "division"),
        (lambda g: 1.0, TypeError, "a value or None for each input"),
        (lambda g: [g.dy, g.dy], TypeError, "a value or None for each input"),
        (lambda g: None, RuntimeError, "input 0 has no gradient rule"),
        (lambda g: g.dy if g.x > 0 else g.y, TypeError, "cannot branch"),
        (lambda g: g.dy.apply("Spell"), NotImplementedError, "Spell"),
        (lambda g: g.dy.apply("Cast", to=1), RuntimeError, "has the type float32"),
        (lambda g: g.dy.apply("Transpose"), RuntimeError, "do not broadcast"),
    ],
)
def test_faulty_rule_is_reported(rule, error, message):
    register_gradient("Exp")(rule)
    with pytest.raises(error, match=message):
        gradient("Exp")


def test_values_do_not_outlive_their_rule():
    kept = []
    register_gradient("Exp")(lambda g: kept.append(g.dy) or g.dy)
    gradient("Exp")
    with pytest.raises(RuntimeError, match="after it has returned"):
        kept[0] * 2
