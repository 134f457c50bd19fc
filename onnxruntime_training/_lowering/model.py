"""A whole trace as an ONNX model, with what it takes to call that model in forward's place."""

import dataclasses
from collections.abc import Sequence

import onnx
import torch

from .._capture.trace import Trace
from .._element_types import carrier_of
from .graph import Graph
from .host import HostCall
from .memory import Reference, unusual_order
from .results import Results
from .seeds import separate_seeds
from .translator import Translator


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
    differentiable: dict[str, torch.dtype]
    requirements: set[str]
    inputs_on_cpu: set[int]  # Indices among the model's inputs.
    permuted_inputs: list[int]  # Likewise, those whose axes lie in an unusual order.
    byte_views: range  # Likewise, those that are given as bytes, whatever the tensor's type.


class TranslatedTrace:
    """A trace's nodes in a graph that has no outputs yet. `names` names the trace's inputs.

    A graph that is `for_torch` runs only under ORTModule, and is never exported.
    """

    def __init__(self, trace: Trace, names: Sequence[str], *, for_torch: bool = False) -> None:
        self.graph = graph = Graph()
        graph.byte_views = {} if for_torch else None
        graph.may_borrow = for_torch
        self.references: dict[int, Reference] = {}  # By index among the trace's inputs.
        for index, tensor in enumerate(trace.inputs):
            if id(tensor) in trace.used:
                value = graph.declare(names[index], carrier_of(tensor.dtype), tensor.requires_grad)
                position = len(self.references)
                self.references[index] = Reference.fresh(value, trace.placeholders[index], position)
        values = [reference.read() for reference in self.references.values()]
        self.trainable = [value.name for value in values if value.requires_grad]

        translator = Translator(graph, trace)
        self.leaves = translator.run(list(map(self.references.get, range(len(trace.inputs)))))
        self.hosts = translator.hosts


def lower(trace: Trace, names: Sequence[str]) -> Lowered:
    """Lowers a whole trace. `names` names the trace's inputs."""
    done = TranslatedTrace(trace, names, for_torch=True)
    graph, hosts, inputs, trainable = done.graph, done.hosts, list(done.references), done.trainable
    graph.declare_byte_views(len(inputs))
    inputs += [inputs[position] for position in graph.byte_views or ()]
    results = Results(done.leaves, [r.storage for r in done.references.values()], graph.read)
    model = graph.model(results.take_values())
    if graph.streams:
        separate_seeds(model.graph, model.graph.input[-1].name)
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
        graph.differentiable,
        graph.requirements,
        {position for position, index in enumerate(inputs) if trace.inputs[index].is_cpu},
        [at for at, index in enumerate(inputs) if unusual_order(trace.placeholders[index])],
        range(len(done.references), len(inputs)),
    )
