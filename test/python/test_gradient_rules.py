"""Every gradient rule against finite differences in float64, for each input and each element."""

import graphs
import numpy as np
import pytest
import torch
from harness import stateless, strict, variable

from onnxruntime_training import differentiate
from onnxruntime_training._environment import ENVIRONMENT

RANDOM = np.random.default_rng(0)
STEP = 1e-6


def real(*shape):
    return RANDOM.standard_normal(shape)


def positive(*shape):
    return RANDOM.uniform(0.5, 2, shape)


def ints(*values):
    return np.array(values, np.int64)


class Fixed:
    """A float input that takes no gradient."""

    def __init__(self, value):
        self.array = np.asarray(value, np.float64)


def case(op, *inputs, outputs=1, checked=None, **attributes):
    return pytest.param(op, inputs, outputs, checked or outputs, attributes, id=op)


SEED = np.array(7)
X = real(2, 3, 4)
WINDOW = {"strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2]}
QKV = (real(1, 4, 5, 3), real(1, 2, 6, 3), real(1, 2, 6, 2), Fixed(0.6))
UNARY = "Neg Abs Exp Sin Cos Erf Sign Floor Ceil Round Sigmoid Tanh Relu Gelu"
UNARY += " Identity ortt::Clone ortt::Expm1"

CASES = [
    *(case(op, X) for op in UNARY.split()),
    *(case(op, positive(2, 3)) for op in ("Sqrt", "Reciprocal", "Log", "ortt::Log1p")),
    *(
        case(op, positive(2, 1, 4), positive(3, 1))
        for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")
    ),
    case("Max", real(3), real(2, 1), real()),
    case("Mod", real(2, 3) * 5, positive(3), fmod=1),
    case("Where", real(2, 1, 4) > 0, real(3, 1), X),
    case("Cast", X, to=11),
    case("Gelu", X, approximate="tanh"),
    case("Clip", X, np.array(-0.5), np.array(0.7)),
    case("Clip", X, None, np.array(0.7)),
    case("ortt::HardTanh", X, Fixed(-0.5), Fixed(0.7)),
    case("ortt::HardTanh", X, Fixed(0.1)),
    case("ortt::Accumulate", X, real(2, 3, 4)),
    case("ortt::Dropout", X, Fixed(0.4), SEED, stream=1),
    *(case(op, X, axis=axis) for op in ("Softmax", "LogSoftmax") for axis in (-1, 1)),
    case("ortt::CrossEntropy", real(4, 5), ints(1, 4, 2, 0), outputs=2, checked=1, ignore_index=2),
    case("Reshape", X, ints(0, -1)),
    case("Squeeze", real(2, 1, 3), ints(-2)),
    case("Unsqueeze", X, ints(0, -1)),
    case("Flatten", X, axis=2),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Transpose", X),
    case("Expand", real(3, 1), ints(2, 1, 4)),
    case("Slice", X, ints(-1, 1), ints(-99, 99), ints(2, 1), ints(-2, 1)),
    case("Slice", X, ints(1), ints(1)),
    case("ortt::SliceScatter", X, real(2, 3, 2), ints(3), ints(0), ints(2), ints(-2)),
    case("Concat", X, real(2, 0, 4), real(2, 1, 4), axis=-2),
    case("Gather", X, ints(2, -1, 0, 2).reshape(2, 2), axis=1),
    case("ortt::IndexPut", X, ints(2, 0), real(2, 2, 4), axis=1),
    case("ortt::IndexPut", X, ints(1, 1), real(2, 3, 4), accumulate=1),
    case("GatherElements", real(3, 4), ints(0, 0, -1, 2).reshape(2, 2), axis=1),
    case("ScatterElements", real(3, 4), ints(0, 1, -1, 2).reshape(2, 2), real(2, 2), axis=1),
    case(
        "ScatterElements", real(3, 4), ints(0, 0, 0, 2).reshape(2, 2), real(2, 2), reduction="add"
    ),
    *(case(op, X, ints(2), outputs=2, checked=1, axis=1) for op in ("TopK", "ortt::UnstableTopK")),
    *(
        case(op, X, axes, keepdims=keep)
        for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
        for axes, keep in ((ints(0, -1), 0), (ints(1), 1), (None, 0))
    ),
    case("ortt::SumToShape", X, ints(3, 1)),
    case("ortt::Moments", X, ints(0, 2), outputs=2),
    case("CumSum", X, np.array(1)),
    case("CumSum", X, np.array(-1), exclusive=1, reverse=1),
    *(
        case("MatMul", real(*a), real(*b))
        for a, b in (
            ((3,), (3,)),
            ((3,), (2, 3, 4)),
            ((2, 4, 3), (3,)),
            ((2, 4, 3), (3, 2)),
            ((2, 1, 2, 3), (3, 3, 2)),
        )
    ),
    case("Gemm", real(3, 2), real(4, 3), real(4), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Conv", real(2, 4, 4, 3), real(6, 2, 2, 2), real(6), group=2, **WINDOW),
    case("Conv", real(2, 3, 4, 3), real(3, 1, 2, 2), group=3, **WINDOW),
    case("Conv", real(1, 2, 5), real(3, 2, 2), auto_pad="SAME_LOWER", strides=[2]),
    case("ortt::ConvGradInput", real(1, 3, 3, 3), real(3, 2, 2, 2), ints(1, 2, 4, 3), **WINDOW),
    case(
        "MaxPool",
        real(2, 2, 5, 4),
        kernel_shape=[3, 2],
        strides=[2, 1],
        pads=[1, 0, 1, 1],
        ceil_mode=1,
    ),
    case("ortt::Attention", *QKV, Fixed(0), outputs=2, checked=1, is_causal=1),
    case("ortt::Attention", *QKV, Fixed(0.3), real(5, 6) > 0, SEED, outputs=2, checked=1),
    case("ortt::GruScan", real(3, 2, 9), real(9, 3), real(2, 3), real(9), outputs=2, checked=1),
    case(
        "ortt::LstmScan", real(3, 2, 12), real(12, 3), real(2, 3), real(2, 3), outputs=3, checked=2
    ),
]


def assert_matches_finite_differences(proto, feeds, wrt, checked):
    forward = graphs.compiled(proto)
    seeds = [real(*y.shape) for y in forward(feeds.values())[: len(checked)]]

    def loss(changed):
        outputs = forward((feeds | changed).values())
        return sum((y * seed).sum() for y, seed in zip(outputs, seeds, strict=False))

    for name in wrt:
        # One at a time, so that a rule cannot lean on another input's gradient being wanted.
        actual = graphs.compiled(differentiate(proto, [name], checked))([*feeds.values(), *seeds])[
            -1
        ]
        x = feeds[name]
        steps = np.eye(x.size).reshape(x.size, *x.shape) * STEP
        expected = [
            (loss({name: x + step}) - loss({name: x - step})) / (2 * STEP) for step in steps
        ]
        assert actual.shape == x.shape
        np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(("op", "inputs", "outputs", "checked", "attributes"), CASES)
def test_rule(op, inputs, outputs, checked, attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    feeds = {name: getattr(x, "array", x) for name, x in given.items() if name}
    wrt = [name for name, x in given.items() if isinstance(x, np.ndarray) and x.dtype == np.float64]
    results = [f"y{i}" for i in range(outputs)]
    proto = graphs.model([graphs.node(op, names, results, **attributes)], feeds, results)
    assert_matches_finite_differences(proto, feeds, wrt, results[:checked])


def test_with_gradient_of():
    # The result follows its carrier only where the two are equal.
    nodes = [
        graphs.node("Exp", ["x"], ["e"]),
        graphs.node("ortt::WithGradientOf", ["e", "e"], ["y"]),
    ]
    assert_matches_finite_differences(graphs.model(nodes, {"x": X}, ["y"]), {"x": X}, ["x"], ["y"])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_host_calls():
    module = strict(stateless(lambda x: Square.apply(x).atan()))
    x = variable(3, dtype=torch.float64)
    module(x)
    assert torch.autograd.gradcheck(module, x)


def test_every_rule_has_a_case():
    covered = {param.values[0] for param in CASES}
    covered |= {"ortt::WithGradientOf", "ortt::PythonOp", "ortt::ATen"}
    assert ENVIRONMENT.gradient_rules() <= covered
