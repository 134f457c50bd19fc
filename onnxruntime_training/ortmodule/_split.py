"""Divides a graph from Dynamo into pieces to capture, and nodes that torch runs between them."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .. import _torch_private as private
from .._capture.tape import SYMBOLS
from .._torch_private import dynamo

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
Function = Callable[..., Any]


class GraphPiece(nn.Module):
    """A sequence of tensor operations, as a module.

    A capture treats the Python numbers among its arguments as constants. So where it can,
    `arguments` encodes a number as a tensor or as a tensor's size, and forward decodes it.
    """

    def __init__(self, nodes: Sequence[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]):
        super().__init__()
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        self.function = fx.GraphModule({}, graph).forward
        self.axes = _axes(inputs)
        self.is_free = {
            index: [isinstance(size, torch.SymInt) for size in example.shape]
            for index, example in enumerate(map(dynamo.example_of, inputs))
            if isinstance(example, torch.Tensor) and not example.is_nested
        }
        self.symbols = {i: _symbol(node) for i, node in enumerate(inputs) if _is_number(node)}
        self.operands = {
            i for i in self.symbols if all(map(_is_arithmetic, inputs[i].users.keys() & nodes))
        }

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        values = list(inputs)
        for index, symbol in self.symbols.items():
            number = inputs[index]
            tensor, axis = self.axes.get(symbol, (None, 0))
            if tensor is not None and inputs[tensor].shape[axis : axis + 1] == (number,):
                values[index] = None
            elif index in self.operands:
                dtype = torch.float64 if isinstance(number, float) else None
                values[index] = torch.tensor(number, dtype=dtype, device="cpu")
            # Passed as a tensor's length, since a trace can branch on a size.
            elif type(number) is int and number >= 0:
                device = next((t.device for t in inputs if getattr(t, "ndim", 0)), "cpu")
                values[index] = torch.empty_strided([number], [0], device=device)
        return tuple(values)

    def free_axes(self, arguments: Sequence[Any]) -> dict[int, list[bool]]:
        """The dynamic axes, by tensor id. If another axis changes, Dynamo makes a new piece."""
        return {id(arguments[index]): axes for index, axes in self.is_free.items()}

    def forward(self, *arguments: Any) -> Any:
        values = list(arguments)
        for index, symbol in self.symbols.items():
            value = values[index]
            if value is None:
                tensor, axis = self.axes[symbol]
                values[index] = values[tensor].shape[axis]
            elif isinstance(value, torch.Tensor):
                values[index] = value.shape[0] if value.ndim else value.item()
        return self.function(*values)

    __call__ = forward  # The user's global hooks are not for this module.


def split(
    module: fx.GraphModule, run: Callable[[GraphPiece, Sequence[Any]], Any], checkpoint: Function
) -> Function:
    """A function like `module` that calls `run` for a piece, and `checkpoint` for such a block."""
    outer = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    pending: list[fx.Node] = []
    given = [node for node in module.graph.nodes if node.op == "placeholder"]
    axes = _axes(given)
    # Python's own numbers, such as a counter, as opposed to sizes.
    plain = {
        node
        for node in given
        if dynamo.is_wrapped_number(node) or (_is_number(node) and _symbol(node) not in axes)
    }

    def end_piece() -> None:
        inside = set(pending)
        inputs = [n for node in pending for n in node.all_input_nodes if n not in inside]
        inputs = list(dict.fromkeys(inputs))
        outputs = [node for node in pending if not inside.issuperset(node.users)]
        piece = GraphPiece(pending, inputs, outputs)
        results = outer.call_function(
            lambda *values: run(piece, values), tuple(copies[node] for node in inputs), name="piece"
        )
        for index, node in enumerate(outputs):
            copies[node] = outer.call_function(operator.getitem, (results, index))
        pending.clear()

    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if sources and plain.issuperset(sources) and _is_bookkeeping(node):
            plain.add(node)
        elif node.op not in ("placeholder", "get_attr"):
            if _is_capturable(node) and (pending or _computes(node)):
                pending.append(node)
                continue
            if pending:
                end_piece()
        if dynamo.is_checkpoint(node.target):
            body: Any = node.args[0]
            block = split(getattr(module, body.target), run, checkpoint)
            operands = fx.node.map_arg(node.args[1:], copies.__getitem__)
            copies[node] = outer.call_function(_bound(checkpoint, block), operands)
        else:
            copies[node] = outer.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, outer).forward


def _bound(checkpoint: Function, block: Function) -> Function:
    """Not functools.partial, since fx needs a function with a name."""

    def checkpointed(*operands: Any) -> Any:
        return checkpoint(block, *operands)

    return checkpointed


def _is_number(node: fx.Node) -> bool:
    return isinstance(dynamo.example_of(node), SYMBOLS)


def _symbol(node: fx.Node) -> str:
    return str(dynamo.example_of(node))


def _axes(nodes: Sequence[fx.Node]) -> dict[str, tuple[int, int]]:
    """For each symbolic size, the index of a node that has it, and the axis."""
    return {
        str(size): (index, axis)
        for index, example in enumerate(map(dynamo.example_of, nodes))
        if isinstance(example, torch.Tensor) and not example.is_nested
        for axis, size in enumerate(example.shape)
        if isinstance(size, torch.SymInt)
    }


def _is_arithmetic(node: fx.Node) -> bool:
    return node.target in _ARITHMETIC and not _is_number(node)


def _is_bookkeeping(node: fx.Node) -> bool:
    return _is_number(node) or node.target is torch.scalar_tensor


def _computes(node: fx.Node) -> bool:
    """Whether a piece is worth starting at this node. Unpacking a tuple is not worth it."""
    first = node.all_input_nodes[:1]
    return node.target is not operator.getitem or all(
        isinstance(dynamo.example_of(source), torch.Tensor) for source in first
    )


def _is_capturable(node: fx.Node) -> bool:
    """False for a change of mode, a collective, or a call with subgraphs such as a Function's."""
    if node.op not in ("call_function", "call_method") or private.is_higher_order(node.target):
        return False
    origin = f"{getattr(node.target, '__module__', '')} {node.target}"
    if "c10d" in origin or "torch.distributed" in origin or _has_sparse_gradient(node):
        return False
    results, _ = private.flatten(dynamo.example_of(node))
    is_data = any(isinstance(result, (torch.Tensor, *SYMBOLS)) for result in results)
    return is_data or node.target is operator.setitem


def _has_sparse_gradient(node: fx.Node) -> bool:
    given = node.kwargs
    if node.target in (F.embedding, F.embedding_bag):
        given = inspect.signature(node.target).bind(*node.args, **given).arguments
    return bool(given.get("sparse") or given.get("sparse_grad"))
