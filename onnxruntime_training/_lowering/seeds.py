"""Gives each random draw a seed of its own, in place of a stream of the shared seed.

Layers that differed only in their stream numbers are then equal, and the runtime plans them once.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# An odd number with no pattern in its bits, so that close seeds do not share a draw.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def separate_seeds(graph: onnx.GraphProto, seed: str) -> None:
    """The draws of torch's kernels, and those in the bodies of control flow, keep their streams."""
    draws = [n for n in graph.node if seed in n.input and n.op_type != "TorchAttention"]
    if len(draws) < 2:
        return
    spread = (np.arange(1, len(draws) + 1, dtype=np.uint64) * _SPREAD).view(np.int64)
    graph.initializer.append(numpy_helper.from_array(spread, f"{seed}:spread"))
    nodes = [helper.make_node("BitwiseXor", [seed, f"{seed}:spread"], [f"{seed}:all"], seed)]
    for index, draw in enumerate(draws):
        own, position = f"{seed}:own{index}", f"{seed}:position{index}"
        graph.initializer.append(numpy_helper.from_array(np.array(index, np.int64), position))
        nodes.append(helper.make_node("Gather", [f"{seed}:all", position], [own], seed))
        draw.input[list(draw.input).index(seed)] = own
        next(attribute for attribute in draw.attribute if attribute.name == "stream").i = 0
    for node in reversed(nodes):
        graph.node.insert(0, node)
