"""Seeded random graphs with random shapes and broadcasts.

The optimised run, in which nodes fuse, share memory and become strides, must equal ONNX's reference
and our own run of one node at a time. Gradients must equal finite differences.
"""

import graphs
import numpy as np
import pytest
from differences import assert_gradients_match, seeds_for
from onnx.reference import ReferenceEvaluator

from onnxruntime_training import differentiate


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.feeds, self.constants, self.shapes = [], {}, {}, {}
        self.input([self.size() for _ in range(self.random.integers(1, 5))])
        steps = [self.unary, self.binary, self.binary, self.select, self.reduce, self.transpose]
        steps += [self.reshape, self.slice, self.concat, self.gather, self.matmul, self.softmax]
        while len(self.nodes) < 14:
            x = self.pick(list(self.shapes)[-4:])
            self.pick(steps)(x, self.shapes[x])
        self.outputs = list(dict.fromkeys([self.nodes[-1].output[0], self.pick(list(self.shapes))]))
        self.outputs = [name for name in self.outputs if name not in self.feeds]
        self.model = graphs.model(self.nodes, self.feeds, self.outputs, self.constants)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def size(self):
        return self.pick([1, 2, 2, 3, 3, 5, 17])

    def axis(self, shape):
        return int(self.random.integers(-len(shape), len(shape)))

    def input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(self.random.standard_normal(shape))
        if shape:
            self.shapes[name] = tuple(shape)
        return name

    def integers(self, values):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(values, np.int64)
        return name

    def add(self, op, inputs, shape, **attributes):
        """Adds a node. Later nodes may use its result unless it is scalar, empty or too large."""
        name = f"v{len(self.nodes)}"
        self.nodes.append(graphs.node(op, inputs, [name], **attributes))
        if shape and 0 < np.prod(shape) < 20000:
            self.shapes[name] = tuple(map(int, shape))
        return name

    def partner(self, shape):
        """An earlier value or a new input, which broadcasts with `shape`."""
        fitting = [
            name
            for name, other in self.shapes.items()
            if all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False))
        ]
        if self.random.random() < 0.5:
            name = self.pick(fitting)
            return name, np.broadcast_shapes(shape, self.shapes[name])
        tail = shape[self.random.integers(len(shape) + 1) :]
        other = [self.pick([1, size, size if size > 1 else self.size()]) for size in tail]
        return self.input(other), np.broadcast_shapes(shape, other)

    def unary(self, x, shape):
        self.add(self.pick(["Tanh", "Sigmoid", "Sin", "Neg", "Atan", "Softplus"]), [x], shape)

    def binary(self, x, shape):
        y, shape = self.partner(shape)
        self.add(self.pick(["Add", "Sub", "Mul"]), self.pick([[x, y], [y, x]]), shape)

    def select(self, x, shape):
        y, shape = self.partner(shape)
        condition = f"c{len(self.constants)}"
        self.constants[condition] = self.random.random(shape[-1]) < 0.5
        self.add("Where", [condition, x, y], shape)

    def reduce(self, x, shape):
        axis, keep = self.axis(shape), self.pick([0, 1])
        result = np.empty(shape, bool).all(axis, keepdims=bool(keep)).shape
        op = self.pick(["ReduceSum", "ReduceMean", "ReduceLogSumExp"])
        self.add(op, [x, self.integers([axis])], result, keepdims=keep)

    def transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        self.add("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def reshape(self, x, shape):
        cut = self.random.integers(len(shape))
        target = [*self.random.permutation(shape[cut:]), np.prod(shape[:cut], dtype=int)]
        self.add("Reshape", [x, self.integers(target)], target)

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1, -3])
        start, end = self.pick([0, 1, -1]), self.pick([99, -99, -1, 2])
        result = list(shape)
        result[axis] = len(range(shape[axis])[start:end:step])
        self.add("Slice", [x, *(self.integers([n]) for n in (start, end, axis, step))], result)

    def concat(self, x, shape):
        axis, result = self.axis(shape), list(shape)
        result[axis] *= 2
        twin = self.pick([name for name, other in self.shapes.items() if other == shape])
        self.add("Concat", [x, twin], result, axis=axis)

    def gather(self, x, shape):
        axis, result = self.axis(shape), list(shape)
        result[axis] = self.size()
        indices = self.random.integers(-shape[axis], shape[axis], result[axis])
        self.add("Gather", [x, self.integers(indices)], result, axis=axis)

    def matmul(self, x, shape):
        width = self.size()
        self.add("MatMul", [x, self.input([shape[-1], width])], [*shape[:-1], width])

    def softmax(self, x, shape):
        self.add(self.pick(["Softmax", "LogSoftmax"]), [x], shape, axis=self.axis(shape))


def node_by_node(model, feeds):
    """Each node as a model of its own, so that nothing is optimised across nodes."""
    values = feeds | {t.name: graphs.numpy_helper.to_array(t) for t in model.graph.initializer}
    for node in model.graph.node:
        inputs = {name: values[name] for name in node.input if name}
        results = graphs.compiled(graphs.model([node], inputs, node.output))(inputs.values())
        values |= zip(node.output, results, strict=True)
    return [values[value.name] for value in model.graph.output]


@pytest.mark.parametrize("seed", range(100))
def test_random_graph(seed):
    graph = RandomGraph(seed)
    model, feeds = graph.model, graph.feeds
    assert_gradients_match(model, feeds, list(feeds), graph.outputs, samples=1, together=True)

    trained = differentiate(model, list(feeds))
    seeds = {f"{y}_grad": np.asarray(s) for y, s in seeds_for(model, feeds, graph.outputs).items()}
    optimised = graphs.compiled(trained)((feeds | seeds).values())
    for plain in (ReferenceEvaluator(model).run(None, feeds), node_by_node(trained, feeds | seeds)):
        for ours, theirs in zip(optimised, plain, strict=False):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)
