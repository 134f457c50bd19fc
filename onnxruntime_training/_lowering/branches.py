"""torch.cond. A trace has both branches in line, between markers, and they become an If."""

import dataclasses
from collections.abc import Sequence

import onnx
import torch

from .._element_types import ONNX_TYPES
from .._errors import CaptureError
from .graph import Value, inputs_of
from .table import Call, lowers


@lowers("ortt::branch")
def _branch(c: Call, _condition: Value) -> Value:
    c.graph.branch_starts.append(len(c.graph.proto.node))
    return c.promoted(0)


def _body(
    nodes: Sequence[onnx.NodeProto], results: Sequence[Value], suffix: str
) -> onnx.GraphProto:
    """Copies of `nodes`, with their values renamed."""
    own = {name for node in nodes for name in node.output}
    body = onnx.GraphProto(name=suffix, node=nodes)
    for index, value in enumerate(results):
        name = f"result {index}{suffix}"
        body.node.add(op_type="Identity", input=[value.name], output=[name])
        body.output.append(onnx.helper.make_tensor_value_info(name, ONNX_TYPES[value.dtype], None))

    def rename(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            if node.op_type in ("ATen", "PythonOp"):
                raise CaptureError(
                    "a branch of torch.cond has an operator that calls back to torch"
                )
            for names in (node.input, node.output):
                names[:] = [name + suffix if name in own else name for name in names]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    rename(attribute.g)

    rename(body)
    return body


@lowers("ortt::merge")
def _merge(
    c: Call, condition: Value, _tokens: list[Value], yes: list[Value], no: list[Value]
) -> list[Value]:
    graph = c.graph
    nodes = graph.proto.node
    middle, start = graph.branch_starts.pop(), graph.branch_starts.pop()
    bodies = {
        "then_branch": _body(nodes[start:middle], yes, f"/{graph.node_name}/then"),
        "else_branch": _body(nodes[middle:], no, f"/{graph.node_name}/else"),
    }
    # Later nodes may reuse a size that was first computed in a branch, so the branches' nodes stay
    # in the outer graph until it is complete.
    graph.moved.update(name for node in nodes[start:] for name in node.output)
    results = graph.ops("If", [condition.to(torch.bool)], [v.dtype for v in yes], **bodies)
    graph.read.update(inputs_of(nodes[-1]))
    return [
        dataclasses.replace(result, requires_grad=a.requires_grad or b.requires_grad)
        for result, a, b in zip(results, yes, no, strict=True)
    ]
