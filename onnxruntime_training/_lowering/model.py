"""A whole trace as an ONNX model, with what it takes to call that model in forward's place."""

import dataclasses
from collections.abc import Sequence

import onnx
import torch

from .. import _torch_private as private
from .._capture.trace import Trace
from .._element_types import ONNX_TYPES, carrier_of
from .._errors import CaptureError
from .graph import Graph
from .host import HostCall
from .interpreter import Interpreter
from .memory import Reference
from .results import Results


@dataclasses.dataclass
class Lowered:
    model: onnx.ModelProto
    inputs: list[int]  # For each input of the model but the seed, its index among the trace's.
    trainable: list[str]
    has_complex_inputs: bool
    takes_seed: bool
    is_random: bool
    results: Results
    host_calls: list[HostCall]


def lower(trace: Trace, names: Sequence[str]) -> Lowered:
    """`names` are those of the trace's inputs."""
    graph = Graph()
    interpreter = Interpreter(graph, trace)
    inputs = [index for index, tensor in enumerate(trace.inputs) if id(tensor) in trace.used]
    references = {}
    for position, index in enumerate(inputs):
        tensor = trace.inputs[index]
        value = graph.declare(names[index], carrier_of(tensor.dtype), tensor.requires_grad)
        references[index] = Reference.fresh(value, trace.placeholders[index], position)
    trainable = [r.read().name for r in references.values() if r.read().requires_grad]

    module = trace.program.graph_module
    specs = trace.program.graph_signature.input_specs
    constants = [_constant(graph, trace, spec.target) for spec in specs if spec.target]
    outputs = interpreter.run(module, [*constants, *map(references.get, range(len(trace.inputs)))])
    results = Results(outputs, [reference.storage for reference in references.values()], graph.read)
    model = graph.model(results.take_values())
    hosts = interpreter.hosts
    is_complex = any(trace.inputs[index].is_complex() for index in inputs)
    return Lowered(
        model,
        inputs,
        trainable,
        is_complex,
        graph.streams > 0,
        hosts.is_random,
        results,
        hosts.calls,
    )


def _constant(graph: Graph, trace: Trace, name: str) -> Reference:
    """A tensor that forward writes out, as in `torch.tensor([1, 2])`."""
    tensor = trace.program.constants.get(name)
    if (
        not isinstance(tensor, torch.Tensor)
        or tensor.requires_grad
        or tensor.dtype not in ONNX_TYPES
    ):
        raise CaptureError("forward makes a constant that the runtime cannot hold")
    if any(tensor.numel() and private.share_storage(tensor, known) for known in trace.inputs):
        raise CaptureError("forward reads a tensor in a way that bypasses __torch_function__")
    return Reference.fresh(graph.constant(tensor), tensor)
