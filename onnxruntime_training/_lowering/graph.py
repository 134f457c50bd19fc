"""An ONNX graph under construction, with values that read like tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx
import torch
from onnx import helper

from .. import _C
from .. import _torch_private as private
from .._element_types import ONNX_TYPES
from .._operators import Operators, binary

END = 2**63 - 1
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual"})

Size: TypeAlias = "int | Value"
Operand: TypeAlias = "float | Value"


@dataclasses.dataclass(frozen=True, eq=False)
class Value(Operators):
    """A tensor, or a traced size as a scalar. An operator casts its other operand to this type."""

    graph: Graph
    name: str
    dtype: torch.dtype
    requires_grad: bool = False
    # Only a rule's arguments have these: the traced fake tensor, and the `Reference` to its memory.
    example: Any = None
    reference: Any = None

    __mod__, __rmod__ = binary("Mod"), binary("Mod", swapped=True)
    maximum, minimum = binary("Max"), binary("Min")

    def __floordiv__(self, other: Size) -> Value:
        """For integers. Div truncates, so its result is 1 too high where the two Mods differ."""
        divisor = self.graph.tensor(other, self.dtype)
        is_too_high = ~(self % divisor).equals(self.apply("Mod", divisor, fmod=1))
        return self / divisor - is_too_high

    def _like(self, operand: Operand) -> Value:
        return self.graph.tensor(operand, self.dtype)

    def apply(self, op: str, *others: Value | None, **attributes: Any) -> Value:
        return self.graph.op(op, self, *others, **attributes)

    def shown_as(self, example: Any, reference: Any = None) -> Value:
        return Value(self.graph, self.name, self.dtype, self.requires_grad, example, reference)

    @property
    def rank(self) -> int:
        return int(self.example.dim())

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def size(self, dim: int) -> Size:
        fixed = None if self.example is None else private.fixed_size(self.example.shape[dim])
        if fixed is not None:
            return fixed
        return self.shape().apply("Gather", self.graph.tensor(dim, torch.int64))

    def sizes(self) -> list[Size]:
        return [self.size(dim) for dim in range(self.rank)]

    def shape(self) -> Value:
        return self.apply("Shape", dtype=torch.int64)

    def count(self) -> Value:
        return self.shape().apply("ReduceProd", keepdims=0)

    def to(self, dtype: torch.dtype) -> Value:
        return (
            self if dtype == self.dtype else self.apply("Cast", to=ONNX_TYPES[dtype], dtype=dtype)
        )

    def detach(self) -> Value:
        if not self.requires_grad:
            return self
        return dataclasses.replace(self.apply("ortt::Detach"), requires_grad=False)

    def reshape(self, shape: Sequence[Size] | Value) -> Value:
        return self.apply("Reshape", self.graph.integers(shape), allowzero=1)

    def flatten(self) -> Value:
        return self.reshape([self.count()])

    def expand(self, shape: Sequence[Size] | Value) -> Value:
        return self.apply("Expand", self.graph.integers(shape))

    def permute(self, order: Sequence[int]) -> Value:
        return self.apply("Transpose", perm=list(order)) if order else self.apply("Identity")

    def unsqueeze(self, *axes: int) -> Value:
        return self.apply("Unsqueeze", self.graph.integers(axes))

    def squeeze(self, *axes: int) -> Value:
        return self.apply("Squeeze", self.graph.integers(axes))

    def slice(self, axis: int, start: Size, end: Size = END, step: Size = 1) -> Value:
        return self.apply("Slice", *(self.graph.integers([x]) for x in (start, end, axis, step)))

    def flip(self, axis: int) -> Value:
        return self.slice(axis, -1, -END, -1)

    def reduce(self, op: str, axes: Sequence[int] | None = None, keep: bool = False) -> Value:
        """Over `axes`, or over all of them if that is None."""
        if axes is None:
            return self.apply(op, keepdims=int(keep))
        return self.apply(op, self.graph.integers(axes), keepdims=int(keep), noop_with_empty_axes=1)

    def where(self, yes: Operand, no: Operand, dtype: torch.dtype | None = None) -> Value:
        dtype = dtype or next(x.dtype for x in (yes, no) if isinstance(x, Value))
        return self.apply(
            "Where", self.graph.tensor(yes, dtype), self.graph.tensor(no, dtype), dtype=dtype
        )

    def require(self, message: str, *, is_index: bool = False) -> None:
        """Fails the run unless all of this is true, as eager would fail."""
        self.graph.requirements.add(message)
        self.assume(message, is_index=is_index)

    def assume(self, message: str, *, is_index: bool = False) -> None:
        """Like `require`, for a condition that the trace needs and eager may not."""
        self.apply("ortt::Assert", message=message, is_index=int(is_index))


class Graph:
    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="forward")
        self.node_name = ""
        self.streams = 0  # How many random draws there are so far.
        self.read: set[str] = set()  # The values whose contents some node reads.
        self.differentiable: dict[str, torch.dtype] = {}  # The values in use that take a gradient.
        self.requirements: set[str] = set()  # The messages of the checks that eager makes too.
        self.branch_starts: list[int] = []  # The first node of each branch not yet in an If.
        self.moved: set[str] = set()  # The values whose nodes have been copied into an If.
        # By an input's position, a further input that views it as bytes. None if there can be none.
        self.byte_views: dict[int, Value] | None = None
        self.may_borrow = False  # Whether torch will be at hand to lend its kernels.
        self._opset = _C.OPSET
        self._value_count = 0
        self._constants: dict[object, Value] = {}
        self._seed: Value | None = None

    def declare(self, name: str, dtype: torch.dtype, requires_grad: bool = False) -> Value:
        self.proto.input.append(helper.make_tensor_value_info(name, ONNX_TYPES[dtype], None))
        return Value(self, name, dtype, requires_grad)

    def declare_byte_views(self, position: int) -> None:
        for offset, view in enumerate((self.byte_views or {}).values()):
            info = helper.make_tensor_value_info(view.name, ONNX_TYPES[view.dtype], None)
            self.proto.input.insert(position + offset, info)

    def draw(self) -> tuple[Value, int]:
        """The seed, which is the graph's last input, and a new stream number for one draw."""
        if self._seed is None:
            self._seed = self.declare("seed", torch.int64)
        self.streams += 1
        return self._seed, self.streams

    def ops(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[torch.dtype],
        *,
        since: int = 0,
        **attributes: Any,
    ) -> list[Value]:
        """`since` is the opset of an operator that is newer than the usual one."""
        self._opset = max(self._opset, since)
        sources = {v.name: v.dtype for v in inputs if v is not None and v.requires_grad}
        self.differentiable |= sources
        outputs = [
            Value(self, self._new_name(), d, bool(sources) and d.is_floating_point) for d in dtypes
        ]
        domain, _, op_type = op.rpartition("::")
        node = self.proto.node.add(op_type=op_type, domain=domain, name=self.node_name)
        node.input.extend("" if value is None else value.name for value in inputs)
        if op != "Shape":
            self.read.update(node.input)
        node.output.extend(value.name for value in outputs)
        for name, value in attributes.items():
            if value != []:
                node.attribute.append(helper.make_attribute(name, value))
            elif name != "input_constants":
                node.attribute.add(name=name, type=onnx.AttributeProto.INTS)
        return outputs

    def op(
        self,
        op: str,
        first: Value,
        *others: Value | None,
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Value:
        dtype = dtype or (torch.bool if op in _COMPARISONS else first.dtype)
        return self.ops(op, [first, *others], [dtype], **attributes)[0]

    def constant(self, tensor: torch.Tensor) -> Value:
        value = Value(self, self._new_name(), tensor.dtype)
        # As bytes, since NumPy has no bfloat16.
        contents = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        self.proto.initializer.add(
            name=value.name,
            data_type=ONNX_TYPES[tensor.dtype],
            dims=tensor.shape,
            raw_data=contents,
        )
        return value

    def tensor(self, operand: Operand | Sequence[int], dtype: torch.dtype) -> Value:
        if isinstance(operand, Value):
            return operand.to(dtype)
        key = (repr(operand), dtype)
        if key not in self._constants:
            exact = torch.float64 if isinstance(operand, float) else torch.int64
            self._constants[key] = self.constant(
                torch.tensor(operand, dtype=exact, device="cpu").to(dtype)
            )
        return self._constants[key]

    def integers(self, sizes: Sequence[Size] | Value) -> Value:
        if isinstance(sizes, Value):
            return sizes
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) == len(sizes):
            return self.tensor(known, torch.int64)
        parts = [s.unsqueeze(0) if isinstance(s, Value) else self.integers([s]) for s in sizes]
        return self.concat(parts, 0)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def full(self, shape: Sequence[Size] | Value, fill: Operand, dtype: torch.dtype) -> Value:
        return self.tensor(fill, dtype).expand(shape)

    def arange(self, end: Size) -> Value:
        return self.op("Range", *(self.tensor(x, torch.int64) for x in (0, end, 1)))

    def model(self, outputs: Sequence[Value]) -> onnx.ModelProto:
        self.proto.output.extend(
            helper.make_tensor_value_info(v.name, ONNX_TYPES[v.dtype], None) for v in outputs
        )
        self.differentiable |= {v.name: v.dtype for v in outputs if v.requires_grad}
        if self.moved:
            self._drop_moved_nodes()
        imports = [helper.make_opsetid("", self._opset), helper.make_opsetid(_C.DOMAIN, 1)]
        return helper.make_model(self.proto, opset_imports=imports, producer_name="ort-training")

    def _drop_moved_nodes(self) -> None:
        nodes = self.proto.node
        others = [name for node in nodes for name in node.output if name not in self.moved]
        needed = sources_of(self.proto, [*others, *(value.name for value in self.proto.output)])
        for index in reversed(range(len(nodes))):
            if needed.isdisjoint(nodes[index].output):
                del nodes[index]

    def _new_name(self) -> str:
        self._value_count += 1
        return f"{self.node_name}:{self._value_count}"


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def sources_of(graph: onnx.GraphProto, names: Iterable[str]) -> set[str]:
    """`names`, and all the values that they are computed from."""
    found = set(names)
    for node in reversed(graph.node):
        if not found.isdisjoint(node.output):
            found.update(inputs_of(node))
    return found
