"""Checks gradients against finite differences in float64."""

import graphs
import numpy as np

from onnxruntime_training import differentiate

STEP = 1e-6


def seeds_for(model, feeds, seeded):
    random = np.random.default_rng(1)
    results = named(model, graphs.compiled(model)(feeds.values()))
    return {name: random.standard_normal(results[name].shape) for name in seeded}


def named(model, results):
    return dict(zip((value.name for value in model.graph.output), results, strict=True))


def directions(x, samples):
    """The directions to perturb `x` in: one for each element, or else `samples` random ones."""
    if samples is None:
        return np.eye(x.size).reshape(x.size, *x.shape)
    return np.random.default_rng(2).standard_normal((samples, *x.shape))


def assert_gradients_match(model, feeds, wrt, seeded, samples=None, together=False, tolerance=1e-6):
    """Differentiates one input at a time, so no rule can rely on another gradient being wanted."""
    forward = graphs.compiled(model)
    seeds = seeds_for(model, feeds, seeded)

    def change(name, step):
        up, down = (
            named(model, forward((feeds | {name: feeds[name] + s}).values())) for s in (step, -step)
        )
        return sum(((up[y] - down[y]) * seed).sum() for y, seed in seeds.items())

    for names in [wrt] if together else [[name] for name in wrt]:
        backward = graphs.compiled(differentiate(model, names, seeded))
        gradients = backward([*feeds.values(), *seeds.values()])[-len(names) :]
        for name, gradient in zip(names, gradients, strict=True):
            assert gradient.shape == feeds[name].shape
            along = directions(feeds[name], samples)
            actual = [(gradient * direction).sum() for direction in along]
            expected = [change(name, direction * STEP) / (2 * STEP) for direction in along]
            np.testing.assert_allclose(
                actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=False, err_msg=name
            )


def with_backward(model, feeds, wrt, seeded):
    """The same four arguments for the differentiated model, to check its second derivatives."""
    first = differentiate(model, wrt, seeded)
    names = [value.name for value in first.graph.input][len(feeds) :]
    seeds = dict(zip(names, seeds_for(model, feeds, seeded).values(), strict=True))
    gradients = [value.name for value in first.graph.output][-len(wrt) :]
    return first, feeds | seeds, [*wrt, *seeds], gradients
