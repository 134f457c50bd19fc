"""ONNX fixes no generator, so its random operators are checked by their distributions."""

import graphs
import numpy as np
import pytest
from graphs import node
from scipy import stats

from onnxruntime_training import differentiate

COUNT = 20000
ONES = np.ones(COUNT, np.float32)


def draw(op, *inputs, **attributes):
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}
    model = graphs.model([node(op, list(feeds), ["y"], seed=1.0, **attributes)], feeds, ["y"])
    return graphs.compiled(model)(inputs)[0]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "distribution"),
    [
        ("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 3.0}, stats.uniform(-1, 4)),
        ("RandomUniformLike", [ONES], {"dtype": 11}, stats.uniform()),
        ("RandomNormal", [], {"shape": [COUNT], "mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
        ("RandomNormalLike", [ONES], {}, stats.norm()),
    ],
)
def test_continuous_distribution(op, inputs, attributes, distribution):
    assert stats.kstest(draw(op, *inputs, **attributes), distribution.cdf).pvalue > 1e-3


def test_discrete_distributions():
    assert stats.binomtest(int(draw("Bernoulli", ONES * 0.3).sum()), COUNT, 0.3).pvalue > 1e-3
    shares = np.array([[0.2, 0.5, 0.3]])
    (samples,) = draw("Multinomial", np.log(shares * 7).astype(np.float32), sample_size=COUNT)
    assert stats.chisquare(np.bincount(samples), shares[0] * COUNT).pvalue > 1e-3


def dropout(training, **attributes):
    constants = {"ratio": np.array(0.25, np.float32), "training": np.array(training)}
    nodes = [node("Dropout", ["x", "ratio", "training"], ["y", "mask"], **attributes)]
    return differentiate(graphs.model(nodes, {"x": ONES}, ["y", "mask"], constants), ["x"])


def test_dropout_and_its_gradient_share_a_new_mask_on_each_run():
    run = graphs.compiled(dropout(True))
    y, mask, gradient = run([ONES, ONES * 2])
    assert abs(mask.mean() - 0.75) < 0.02
    np.testing.assert_allclose(y, mask / 0.75, rtol=1e-6)
    np.testing.assert_allclose(gradient, y * 2, rtol=1e-6)
    assert (run([ONES, ONES])[1] != mask).any()


def test_a_seed_attribute_repeats_the_sequence_of_masks():
    runs = [graphs.compiled(dropout(True, seed=seed)) for seed in (5, 5, 6)]
    first, same, other = ([run([ONES, ONES])[1] for _ in range(2)] for run in runs)
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*first)


def test_dropout_that_does_not_train_draws_nothing():
    assert {n.op_type for n in dropout(False).graph.node}.isdisjoint({"Seed", "Dropout"})
