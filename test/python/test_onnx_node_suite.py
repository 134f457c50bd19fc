"""ONNX's own node tests: their results through the backend, and their gradients."""

import collections
import fnmatch
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import providers
import pytest
from differences import assert_gradients_match
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from onnxruntime_training import backend

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("node_test_exceptions.toml").read_text())
ORDINARY = {*range(TensorProto.FLOAT, TensorProto.COMPLEX64), TensorProto.BFLOAT16}
ORDINARY.remove(TensorProto.STRING)

# Float inputs that choose a shape, a place or a mode, and so must not be perturbed.
DISCRETE = {"Resize": [2], "Upsample": [1], "OneHot": [0, 1], "Dropout": [1], "Range": [0, 1, 2]}
# These cannot be turned into float64.
FIXED_TYPES = {"BitCast", "Loop", "NonMaxSuppression"}


def element_types(model):
    return {v.type.tensor_type.elem_type for v in [*model.graph.input, *model.graph.output]}


def is_listed(case, entry):
    return any(fnmatch.fnmatchcase(case.name, pattern) for pattern in entry["tests"])


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values]


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def outcome(case):
    try:
        prepared = backend.prepare(case.model, providers=[providers.current])
        results = [(prepared.run(inputs), arrays(outputs)) for inputs, outputs in case.data_sets]
    except NotImplementedError as error:
        reasons = [entry for entry in EXCEPTIONS["refused"] if is_listed(case, entry)]
        assert any(entry["says"] in str(error) for entry in reasons), error
        return "refused"
    slack = [entry["atol"] for entry in EXCEPTIONS["inexact"] if is_listed(case, entry)]
    for actual, expected in results:
        assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
        if is_listed(case, EXCEPTIONS["random"]):
            return "random"
        try:
            Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
        except AssertionError:
            Runner.assert_similar_outputs(expected, actual, case.rtol, max([case.atol, *slack]))
            return "inexact"
    return "passed"


def tally(cases, check):
    """The names of the cases by what `check` returns, once none has failed."""
    names, failures = collections.defaultdict(list), []
    for case in cases:
        try:
            names[check(case)].append(case.name)
        except (AssertionError, RuntimeError, IndexError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)
    return names


@providers.on_each
@pytest.mark.many_kernels
def test_each_case_passes_or_is_refused_for_a_listed_reason(cases):
    ordinary = [case for case in cases if element_types(case.model) <= ORDINARY]
    names = tally(ordinary, outcome)
    print({kind: len(listed) for kind, listed in names.items()})
    assert len(names["passed"]) >= 0.95 * len(ordinary)
    for entry in EXCEPTIONS["refused"]:
        assert all(fnmatch.filter(names["refused"], pattern) for pattern in entry["tests"]), entry


def test_other_types_are_refused(cases):
    others = [case for case in cases if not element_types(case.model) <= ORDINARY]
    assert [case.name for case in others if backend.is_compatible(case.model)] == []


def check_gradients(case):
    """In float64, a little away from the case's own data, which often lies on kinks and ties."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    op = model.graph.node[0].op_type
    feeds, wrt = {}, []
    random = np.random.default_rng(0)
    for value, x in zip(model.graph.input, arrays(case.data_sets[0][0]), strict=True):
        feeds[value.name] = x = np.asarray(x)
        position = [*model.graph.node[0].input, value.name].index(value.name)
        if x.dtype.kind == "f" and position not in DISCRETE.get(op, []):
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
            feeds[value.name] = np.asarray(x + random.uniform(1e-3, 1e-2, x.shape))
            wrt.append(value.name)
    if not wrt or op in FIXED_TYPES or not backend.is_compatible(model):
        return None
    results = zip(model.graph.output, backend.run_model(model, feeds), strict=True)
    seeded = [v.name for v, y in results if y.dtype == np.float64 and np.isfinite(y).all()]
    if not seeded:
        return None
    assert_gradients_match(model, feeds, wrt, seeded, samples=1, together=True, tolerance=1e-5)
    return op


def test_gradients_match_finite_differences(cases):
    chosen = [
        case
        for case in cases
        if len(case.model.graph.node) == 1
        and element_types(case.model) <= ORDINARY - {TensorProto.FLOAT16, TensorProto.BFLOAT16}
        and not any(is_listed(case, e) for e in [EXCEPTIONS["random"], *EXCEPTIONS["refused"]])
    ]
    names = tally(chosen, check_gradients)
    names.pop(None)
    print(len(names), "operators in", sum(map(len, names.values())), "cases")
    assert len(names) >= 129


def test_backend_interface():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    a, b = np.arange(3.0), np.ones(3)
    np.testing.assert_array_equal(backend.run_node(node, [a, b])["difference"], a - b)
    model = onnx.parser.parse_model(
        '<opset_import: ["": 21]> g (double[N] a, double[N] b) => (double[N] y) { y = Sub(a, b) }'
    )
    prepared = backend.prepare(model, providers=["cpu"])
    np.testing.assert_array_equal(prepared.run({"b": b, "a": a[::-1]})[0], a[::-1] - b)
    with pytest.raises(ValueError, match="takes the inputs"):
        prepared.run({"a": a})
    with pytest.raises(RuntimeError, match="takes 2 inputs"):
        prepared.run([a])
    assert backend.supports_device("CUDA") == (providers.why_absent("cuda") is None)
    with pytest.raises(NotImplementedError, match="TPU"):
        backend.prepare(model, "TPU")
