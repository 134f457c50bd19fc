"""Every gradient rule against finite differences, for each input and each element."""

import graphs
import onnx
import pytest
import torch
from differences import assert_gradients_match, with_backward
from harness import stateless, strict, variable
from operator_cases import CASES, X
from providers import on_each

from onnxruntime_training import differentiate, register_schemas
from onnxruntime_training._environment import ENVIRONMENT


@on_each
@pytest.mark.many_kernels
@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    assert_gradients_match(case.model, case.feeds, case.wrt, case.seeded)


@pytest.mark.parametrize("case", CASES)
def test_second_derivative(case):
    arguments = with_backward(case.model, case.feeds, case.wrt, case.seeded)
    assert_gradients_match(*arguments, samples=2, together=True)


@pytest.mark.parametrize("case", CASES)
def test_checker_accepts_the_training_graph(case):
    register_schemas()
    model = differentiate(case.model, case.wrt, case.seeded)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.SetInParent()  # The cases declare none for their outputs.
    onnx.checker.check_model(model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    if case.model.graph.node[0].op_type in ("CausalConvWithState", "LinearAttention"):
        return  # The cases are in float64, which ONNX does not allow for these.
    onnx.shape_inference.infer_shapes(model, check_type=True)


def test_with_gradient_of():
    # WithGradientOf takes its value from one input and its gradient from the other, so finite
    # differences agree with it only if the two are equal.
    nodes = [
        graphs.node("Exp", ["x"], ["e"]),
        graphs.node("ortt::WithGradientOf", ["e", "e"], ["y"]),
    ]
    assert_gradients_match(graphs.model(nodes, {"x": X}, ["y"]), {"x": X}, ["x"], ["y"])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@on_each
def test_host_calls():
    module = strict(stateless(lambda x: Square.apply(x).digamma()))
    x = variable(3, dtype=torch.float64)
    module(x)
    assert torch.autograd.gradcheck(module, x)


def test_every_rule_has_a_case():
    covered = {"ortt::WithGradientOf", "ortt::PythonOp", "ortt::ATen"}
    covered |= {"If", "Loop", "Scan", "ortt::FunctionResult"}  # These have files of their own.
    covered |= {"internal::StoredBackward"}  # The backward graph stored in a model.
    covered |= {"ortt::CtcLoss"}  # Its gradient is torch's, and holds only behind a log-softmax.
    covered |= {"ortt::KeptRows"}  # It is in test_skipped_rows.py.
    covered |= {"ortt::Dequantize"}  # It is in test_packed_weights.py.
    # These are in gpu/test_torch_kernels.py.
    covered |= {"ortt::TorchAttention", "ortt::TorchAttentionGrad"}
    # These are in test_recognition.py.
    covered |= {
        "ortt::GeneralAttention",
        "ortt::GatherLogSoftmax",
        "ortt::Rotary",
        "internal::Saved",
    }
    # These are in test_fused_products.py.
    covered |= {"ortt::ProjectedCrossEntropy", "internal::ProjectedLoss", "internal::Logits"}
    for (case,) in (param.values for param in CASES):
        # The second derivative runs the rules of the backward nodes.
        for model in (case.model, differentiate(case.model, case.wrt, case.seeded)):
            covered |= {f"{n.domain}::{n.op_type}".removeprefix("::") for n in model.graph.node}
    assert ENVIRONMENT.gradient_rules() <= covered
