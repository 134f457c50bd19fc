"""Times loading, differentiating and planning on graphs of two sizes, to show how they grow."""

import argparse
import time
from collections.abc import Callable, Iterable

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxruntime_training import Trainer, differentiate

WIDTH = 4


def _model(nodes: Iterable[NodeProto]) -> onnx.ModelProto:
    """A model from x to the last node's output. Each name that starts with "w" is a weight."""
    listed = list(nodes)
    listed.append(helper.make_node("Identity", listed[-1].output, ["y"]))
    names = sorted({name for node in listed for name in node.input if name.startswith("w")})
    weights = [numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32), name) for name in names]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH]) for name in "xy")
    graph = helper.make_graph(listed, "graph", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def _repeated(*block: tuple[str, str], join: bool = False) -> Callable[[int], onnx.ModelProto]:
    """Each entry is an operator and its inputs: `h` is the last result, and `w#` a new weight."""

    def build(size: int) -> onnx.ModelProto:
        nodes, last = [], "x"
        for index in range(size):
            op, inputs = block[index % len(block)]
            names = [last if n == "h" else n.replace("#", str(index)) for n in inputs.split()]
            nodes.append(helper.make_node(op, names, [last := f"v{index}"]))
        if join:
            nodes.append(helper.make_node("Sum", [node.output[0] for node in nodes], ["sum"]))
        return _model(nodes)

    return build


SHAPES = {
    "layers": _repeated(("MatMul", "h w#"), ("Tanh", "h")),
    "shared weight": _repeated(("MatMul", "h w"), ("Add", "h x"), ("Softmax", "h")),
    "element-wise": _repeated(("Mul", "h w"), ("Sin", "h")),
    "views": _repeated(("Add", "h w"), *[("Transpose", "h")] * 1000),
    "branches": _repeated(("MatMul", "x w#"), join=True),
}


def _seconds(model: onnx.ModelProto) -> tuple[float, float, float]:
    serialized = model.SerializeToString()
    batch = dict.fromkeys(("x", "target"), np.ones((WIDTH, WIDTH), np.float32) / 8)
    times = [time.perf_counter()]
    differentiate(model, [weight.name for weight in model.graph.initializer])
    times.append(time.perf_counter())
    trainer = Trainer(serialized, loss="mse")
    times.append(time.perf_counter())
    trainer.step(batch)
    times.append(time.perf_counter())
    return times[1] - times[0], times[2] - times[1], times[3] - times[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=(5000, 50000), metavar="NODES")
    parser.add_argument("--shape", choices=SHAPES, action="append", help="by default, all")
    arguments = parser.parse_args()
    print("| graph | `differentiate` s | `Trainer` s | first step s |\n| --- | --: | --: | --: |")
    for name in arguments.shape or SHAPES:
        pairs = zip(*(_seconds(SHAPES[name](size)) for size in arguments.sizes), strict=True)
        print(f"| {name} | " + " | ".join(f"{a:.2f}, {b:.2f}" for a, b in pairs) + " |", flush=True)


if __name__ == "__main__":
    main()
