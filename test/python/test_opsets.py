"""Each version of an operator gives what stock onnxruntime gives for the same model."""

import graphs
import numpy as np
import onnx
import onnxruntime
import pytest
from operator_cases import CASES

from onnxruntime_training import _C, differentiate

RANDOM = np.random.default_rng(0)


def real(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def case(op, opsets, *inputs, outputs=1, **attributes):
    return [pytest.param(op, n, inputs, outputs, attributes, id=f"{op}-{n}") for n in opsets]


X = real(2, 4, 5, 6)
STATISTICS = (real(4), real(4), real(4), real(4) ** 2)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
SCALES = (floats(1, 1, 2, 1.5), floats(1, 1, 1.2, 2.7))
SHRINKING = (floats(1, 1, 0.6, 0.7), floats(1, 1, 0.5, 1.7))
ROIS = (floats(0.5, 1, 4, 3.5, 2, 0, 2.2, 9).reshape(2, 4), np.array([1, 0]))

FAMILIES = [
    case("Slice", [9], X, starts=[1, -3], ends=[99, -1], axes=[1, 3]),
    case("Slice", [9], X, starts=[1, 0], ends=[2, -1]),
    case("TopK", [9], X, k=2, axis=2, outputs=2),
    case("TopK", [10], X, np.array([2]), outputs=2),
    case("Clip", [9, 10], X, min=-0.5, max=0.25),
    case("Clip", [9], X, max=0.25),
    *(
        case("Pad", [9, 10], X, pads=[0, 0, 1, 2, 0, 0, 3, 0], mode=mode, value=1.5)
        for mode in ("constant", "reflect", "edge")
    ),
    case("Dropout", [7, 9, 10, 11], X, ratio=0.3),
    case("Dropout", [12], X),
    case("Split", [9, 11], X, split=[1, 3], axis=1, outputs=2),
    case("Split", [9, 11, 13], X, axis=3, outputs=3),
    case("Squeeze", [9, 11], real(1, 3, 1), axes=[2]),
    case("Squeeze", [9, 11], real(1, 3, 1)),
    case("Unsqueeze", [9, 11], X, axes=[0, 3]),
    case("ReduceSum", [9, 11], X, axes=[0, 2], keepdims=0),
    *(
        case(f"Reduce{name}", [9, 11, 13], abs(X[:, :2, :2]), **axes)
        for name in REDUCTIONS.split()
        for axes in ({"axes": [1, 3], "keepdims": 0}, {})
    ),
    *(
        case(op, [9, 11], X, **axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ({}, {"axis": 2}, {"axis": -1}, {"axis": 0})
    ),
    case("BatchNormalization", [7, 9, 14], X, *STATISTICS, epsilon=0.1),
    case("BatchNormalization", [14], X, *STATISTICS, training_mode=1, momentum=0.7, outputs=3),
    case("GroupNormalization", [18], X, real(2), real(2), num_groups=2),
    case("Scatter", [9, 10], real(3, 3), np.array([[1, 0, 2], [0, 2, 1]]), real(2, 3)),
    *(
        [
            *case("Upsample", [7], X, scales=scales.tolist(), mode=mode),
            *case("Upsample", [9], X, scales, mode=mode),
        ]
        for mode in ("nearest", "linear")
        for scales in SCALES
    ),
    *(
        case("Resize", [10], X, scales, mode=mode)
        for mode in ("nearest", "linear")
        for scales in SCALES + SHRINKING
    ),
    *(
        case("Resize", [11], X, floats(), scales, coordinate_transformation_mode=mode)
        for mode in ("tf_half_pixel_for_nn", "half_pixel", "align_corners")
        for scales in SCALES + SHRINKING
    ),
    case("RoiAlign", [10, 16], X, *ROIS, output_height=2, output_width=3),
    *(
        case("GridSample", [16], X, real(2, 3, 4, 2), mode=mode, padding_mode=padding)
        for mode in ("bilinear", "bicubic", "nearest")
        for padding in ("zeros", "border", "reflection")
    ),
    case("DFT", [17], real(2, 5, 3, 2)),
    case("DFT", [17], real(2, 3, 5, 1), axis=2, onesided=1),
    case("HammingWindow", [17], np.array(8)),
    case("Gemm", [7, 9, 11], real(2, 3), real(3, 4), real(4), alpha=0.5),
    case("Selu", [6], X),
    case("OneHot", [9, 11], np.array([0, 2, 5]), np.array([3]), floats(1, 4)),
    case("MaxPool", [8, 10, 11], X, kernel_shape=[2, 3], storage_order=1, outputs=2),
    case("AveragePool", [7, 10, 11], X, kernel_shape=[2, 3], pads=[1, 0, 1, 2]),
    case("ConvTranspose", [9, 11], X, real(4, 2, 3, 2), strides=[2, 2], output_shape=[10, 11]),
    case("ConvTranspose", [9, 11], X, real(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("DepthToSpace", [9, 11], X, blocksize=2),
    case("LSTM", [7], real(3, 2, 2), real(1, 8, 2), real(1, 8, 2), hidden_size=2, outputs=3),
]


def single(op, opset, inputs, outputs, attributes):
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}
    results = [f"y{index}" for index in range(outputs)]
    node = graphs.node(op, list(feeds), results, **attributes)
    return graphs.model([node], feeds, results, opset=opset), feeds


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "outputs", "attributes"), [c for family in FAMILIES for c in family]
)
def test_matches_onnxruntime(op, opset, inputs, outputs, attributes):
    model, feeds = single(op, opset, inputs, outputs, attributes)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    # What `differentiate` saves is in the newest form, and must mean the same.
    for version in (model, differentiate(model, [], [])):
        for ours, theirs in zip(graphs.compiled(version)(inputs), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def is_in_onnxruntime(case):
    """Whether onnxruntime can run the case. Its LayerNormalization lacks float64 statistics."""
    is_standard = "::" not in case.op and case.model.opset_import[0].version <= _C.OPSET
    return is_standard and case.op != "LayerNormalization"


@pytest.mark.parametrize("case", [c for c in CASES if is_in_onnxruntime(*c.values)])
def test_newest_version_matches_onnxruntime(case):
    model, feeds = case.in_float32()
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(graphs.compiled(model)(feeds.values()), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_second_operand_could_name_its_axis():
    model, _ = single("Add", 6, (X, X[0, :, :, 0]), 1, {"broadcast": 1, "axis": 1})
    (actual,) = graphs.compiled(model)([X, X[0, :, :, 0]])
    np.testing.assert_array_equal(actual, X + X[0, :, :, :1])


def test_batch_normalization_with_five_outputs_trains():
    model, feeds = single("BatchNormalization", 9, (X, *STATISTICS), 5, {})
    with pytest.raises(NotImplementedError, match="saved statistics"):
        graphs.compiled(model)
    del model.graph.output[3:]
    newer, _ = single("BatchNormalization", 15, (X, *STATISTICS), 3, {"training_mode": 1})
    expected = onnxruntime.InferenceSession(newer.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(graphs.compiled(model)(feeds.values()), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_every_change_of_form_since_opset_9_has_a_case():
    """An operator that has lost an attribute or gained a required input needs lifting."""
    tested = {(c.values[0], c.values[1]) for family in FAMILIES for c in family}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.deprecated or not onnx.defs.has(schema.name):
            continue
        opset = max(schema.since_version, 9)
        is_current = onnx.defs.get_schema(schema.name, opset).since_version == schema.since_version
        if is_current and set(schema.attributes) - set(
            onnx.defs.get_schema(schema.name).attributes
        ):
            assert any(op == schema.name for op, _ in tested), (schema.name, opset)
