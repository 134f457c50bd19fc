"""The GPU kernels at the sizes where their method changes, which the tables are too small for."""

import itertools

import graphs
import numpy as np
import pytest
import torch
from harness import Twins, observe_step, stateless, strict, variable
from torch.nn import functional as F

from onnxruntime_training import ORTModule, report

pytestmark = pytest.mark.usefixtures("gpu")


def wide(*shape):
    return variable(*shape, dtype=torch.float64)


def on_device(twins):
    assert "cpu" not in twins.report.nodes_by_provider
    assert not twins.report.aten_ops


def test_reductions_of_few_and_of_many_terms():
    twins = Twins(stateless(lambda x: [x.sum(0), x.sum(1), x.sum(), x.amax(0), x.argmin(1)]))
    for shape in ((2, 2), (3, 9001), (9001, 3), (257, 33), (70000, 2), (300, 300)):
        on_device(twins.step(wide(*shape)))


def test_rows_that_are_short_and_long():
    def rows(x, labels):
        return [x.softmax(1), x.log_softmax(1), F.cross_entropy(x, labels), x.cumsum(1)]

    twins = Twins(stateless(rows))
    for shape in ((300, 2), (9, 33), (3, 257), (2, 5000)):
        on_device(twins.step(wide(*shape), torch.randint(shape[1], shape[:1])))


@pytest.mark.parametrize("disabled", ["", "narrow-indices"])
def test_many_updates_to_few_rows(monkeypatch, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)
    twins = Twins(stateless(lambda table, ids: F.embedding(ids, table).sin()))
    for count, rows in ((5, 7), (64, 1), (65, 1), (257, 3), (5000, 2), (5000, 900)):
        on_device(twins.step(wide(rows + 1, 3), torch.randint(rows, (count,))))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_with_repeated_indices(reduction):
    random = np.random.default_rng(0)
    feeds = {"x": random.integers(-9, 9, 5), "at": random.integers(-5, 4, 4500)}
    feeds["new"] = random.integers(-999, 999, 4500) | 1
    expected = feeds["x"].copy()
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    if reduction == "none":
        for index, value in zip(feeds["at"], feeds["new"], strict=True):
            expected[index] = value
    else:
        combine[reduction].at(expected, feeds["at"], feeds["new"])
    scatter = graphs.node("ScatterElements", list(feeds), ["y"], reduction=reduction)
    (actual,) = graphs.compiled(graphs.model([scatter], feeds, ["y"]))(feeds.values())
    np.testing.assert_array_equal(actual, expected)


def test_transposing_copies():
    twins = Twins(stateless(lambda x: [x.permute(2, 0, 1).flatten(), x.transpose(1, 2).flatten()]))
    for shape in ((2, 16, 16), (3, 17, 35), (9, 40, 8)):
        on_device(twins.step(variable(*shape)))


def test_products_in_each_layout():
    def products(a, b):
        return [
            a @ b,
            a[:, :1] @ b,
            (b.mT @ a.mT).mT,
            a.transpose(0, 1) @ b[0, 0],
            a[0, 0] @ b[..., ::2],
        ]

    twins = Twins(stateless(products), rtol=1e-4, atol=1e-4)
    for m, k, n in ((5, 7, 6), (70, 33, 130)):
        on_device(twins.step(variable(2, 3, m, k), variable(2, 3, k, n)))


def test_chain_with_more_operands_than_a_kernel_can_take():
    twins = Twins(stateless(lambda *xs: sum(a * b for a, b in itertools.pairwise(xs))))
    on_device(twins.step(*(wide(2, 3, 2 if i % 2 else 1, 2) for i in range(24))))


def test_dropout_draws_what_the_cpu_draws():
    def dropped(q, k):
        weights = {"dropout_p": 0.3, "is_causal": True, "enable_gqa": True}
        return F.dropout(F.scaled_dot_product_attention(q, k, k.sin(), **weights), 0.4)

    results, inputs = [], (wide(2, 4, 37, 8), wide(2, 2, 37, 8))
    for module in (ORTModule(stateless(dropped), fallback="error"), strict(stateless(dropped))):
        torch.manual_seed(1)
        results.append(observe_step(module, inputs, {}))
    assert "cpu" not in report(module).nodes_by_provider
    assert 0.3 < (results[1]["outputs"][0] == 0).double().mean() < 0.5
    torch.testing.assert_close(*results)
