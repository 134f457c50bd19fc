"""Half precision, quantisation, and the operators at which gradients change type or stop."""

import graphs
import ml_dtypes
import numpy as np
import onnx
import providers
import pytest
import torch
from graphs import node
from onnx import helper
from providers import on_each

from onnxruntime_training import backend, differentiate

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 6)).astype(np.float32)
HALVES = {np.float16: torch.float16, ml_dtypes.bfloat16: torch.bfloat16}


def gradients(nodes, feeds, wrt, seed, constants=()):
    model = differentiate(graphs.model(nodes, feeds, ["y"], constants), wrt)
    return backend.run_model(model, [*feeds.values(), seed])[1:]


def cast(x, dtype):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return backend.run_node(node("Cast", ["x"], ["y"], to=to), [x], providers=[providers.current])[
        0
    ]


@on_each
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", HALVES)
def test_casts_are_exact_for_every_number_and_every_tie(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(cast(every, np.float32), wide, strict=True)
    ties = wide[:-1] / 2 + wide[1:] / 2
    for x in (wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide * 3):
        np.testing.assert_array_equal(cast(x, half).astype(float), x.astype(half).astype(float))


@pytest.mark.parametrize("half", HALVES)
def test_doubles_are_rounded_only_once(half):
    """Rounding through float32 would turn a double that is next to a tie into the tie itself."""
    infinity = np.array(np.inf, half).view(np.uint16)
    finite = np.arange(infinity, dtype=np.uint16).view(half).astype(float)
    for numbers in (finite, -finite):
        ties = (numbers[:-1] + numbers[1:]) / 2
        for nearest in (numbers[:-1], numbers[1:]):
            actual = cast(np.nextafter(ties, nearest), half)
            np.testing.assert_array_equal(actual.astype(float), nearest)


@pytest.mark.parametrize("half", HALVES)
def test_half_model_trains(half):
    feeds = {"x": X.astype(half), "w": X.T.astype(half), "gain": X[0, :4].astype(half)}
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("LayerNormalization", ["h", "gain"], ["n"]),
        node("Softmax", ["n"], ["y"]),
    ]
    actual = gradients(nodes, feeds, list(feeds), X[:, :4].astype(half))
    x, w, gain = (torch.tensor(v.astype(float), requires_grad=True) for v in feeds.values())
    y = torch.layer_norm(x @ w, [4], gain).softmax(-1)
    expected = torch.autograd.grad(y, [x, w, gain], torch.tensor(X[:, :4]).double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == half
        rounding = 4 * torch.finfo(HALVES[half]).eps * theirs.abs().max().item()
        np.testing.assert_allclose(ours.astype(float), theirs, atol=rounding, rtol=0)


def test_cast_like_passes_the_gradient_back_in_the_inputs_type():
    feeds = {"x": X, "like": np.ones(2)}
    dx, d_like = gradients([node("CastLike", list(feeds), ["y"])], feeds, feeds, X.astype(float))
    np.testing.assert_array_equal(dx, X, strict=True)
    np.testing.assert_array_equal(d_like, np.zeros(2), strict=True)


def test_comparisons_and_the_indices_of_one_hot_stop_the_gradient():
    feeds = {"x": np.array([0.0, 2, 2]), "depth": np.array(3.0), "values": np.array([0.5, 2])}
    nodes = [
        node("OneHot", list(feeds), ["hot"]),
        node("Equal", ["x", "depth"], ["same"]),
        node("Not", ["same"], ["differs"]),
        node("Cast", ["differs"], ["ones"], to=11),
        node("Mul", ["hot", "ones"], ["y"]),
    ]
    dx, d_depth, d_values = gradients(nodes, feeds, feeds, np.ones((3, 3)))
    assert (dx.tolist(), d_depth.tolist(), d_values.tolist()) == ([0, 0, 0], 0, [6, 3])


def test_input_that_decides_a_shape_is_refused():
    feeds = {"x": X, "scales": np.array([1, 2], np.float32)}
    with pytest.raises(NotImplementedError, match="input 2 decides a shape"):
        gradients([node("Resize", ["x", "", "scales"], ["y"])], feeds, ["scales"], X)


@pytest.mark.parametrize("is_moved", [False, True])
def test_quantisation_trains_as_torchs_fake_quantisation(is_moved):
    feeds = {"x": X, "scale": np.linspace(0.004, 0.05, 4, dtype=np.float32)}
    zero = np.array([0, 3, -20, 100], np.int8)
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], axis=0),
        node("Transpose", ["q"], ["moved"]),
        node(
            "DequantizeLinear",
            ["moved" if is_moved else "q", "scale", "zero"],
            ["y"],
            axis=int(is_moved),
        ),
    ]
    dx, d_scale = gradients(nodes, feeds, feeds, X.T if is_moved else X, {"zero": zero})
    x, scale = (torch.tensor(v, requires_grad=True) for v in feeds.values())
    points = torch.tensor(zero).float()
    y = torch._fake_quantize_learnable_per_channel_affine(x, scale, points, 0, -128, 127)
    y.backward(torch.tensor(X))
    assert 0 < (dx == 0).sum() < dx.size
    np.testing.assert_allclose(dx, x.grad, rtol=1e-6)
    np.testing.assert_allclose(d_scale, scale.grad, rtol=1e-4, atol=1e-4)


def test_gradient_passes_through_frozen_quantised_weights_to_an_adapter():
    levels = RANDOM.integers(-128, 128, (6, 6), dtype=np.int8)
    scales = RANDOM.uniform(0.01, 0.02, (2, 6)).astype(np.float32)
    nodes = [
        node("DequantizeLinear", ["levels", "scales"], ["w"], axis=0, block_size=3),
        node("MatMul", ["x", "adapter"], ["h"]),
        node("MatMul", ["h", "w"], ["y"]),
    ]
    feeds = {"x": X, "adapter": np.eye(6, dtype=np.float32)}
    (actual,) = gradients(nodes, feeds, ["adapter"], X, {"levels": levels, "scales": scales})
    np.testing.assert_allclose(actual, X.T @ X @ (levels * scales.repeat(3, 0)).T, atol=1e-4)


def outputs_of(nodes, feeds):
    return graphs.compiled(graphs.model(nodes, feeds, ["y"]))(feeds.values())[0]


def test_exponent_is_not_rounded_to_a_half_base():
    feeds = {"x": np.float16([-1, -1]), "n": np.array([2049, 2050])}
    assert outputs_of([node("Pow", ["x", "n"], ["y"])], feeds).tolist() == [-1, 1]


def test_cast_between_quantising_and_dequantising_wraps():
    nodes = [
        node("QuantizeLinear", ["x", "s"], ["q"]),
        node("Cast", ["q"], ["signed"], to=onnx.TensorProto.INT8),
        node("DequantizeLinear", ["signed", "s"], ["y"]),
    ]
    assert outputs_of(nodes, {"x": np.float32([200, 3]), "s": np.float32(1)}).tolist() == [-56, 3]


def test_large_constant_of_halves_is_added():
    value = onnx.numpy_helper.from_array(np.float16([2]))
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["twos"], value=value),
        node("Add", ["x", "twos"], ["y"]),
    ]
    np.testing.assert_array_equal(outputs_of(nodes, {"x": np.ones(20_000, np.float16)}), 3)
