"""Divides backward for a distributed job, so that communication can go on between its stages.

An output that feeds others ends a stage. So a cut is made by adding outputs: every value that
carries a gradient across it. Torch then runs the stages on either side in eager's order.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import torch
from onnx import GraphProto, helper
from torch import distributed

from .. import _torch_private as private
from .._element_types import ONNX_TYPES
from .._lowering import Lowered
from .._lowering.graph import inputs_of
from .._lowering.host import HostCall

# Each stage costs a call from Python and a copy of a gradient, so there is a limit to them.
_STAGES_PER_BUCKET = 4
_MOST_STAGES = 32


@dataclasses.dataclass(frozen=True)
class Job:
    """The distributed job that a call is part of."""

    bucket_bytes: int | None  # What DistributedDataParallel reduces at once, if it makes the call.


def current_job(last: Job | None) -> Job | None:
    """A checkpoint repeats a call outside DistributedDataParallel, and needs the same capture."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    return Job(private.ddp_bucket_bytes() or (last.bucket_bytes if last else None))


def add_cuts(lowered: Lowered, inputs: list[torch.Tensor], job: Job) -> None:
    """`inputs` are examples of the model's."""
    graph = lowered.model.graph
    flow = _Flow(graph, lowered.differentiable)
    cuts = set(flow.around_functions(lowered.host_calls))
    if job.bucket_bytes:
        pairs = zip(graph.input, inputs, strict=False)
        weights = {value.name: t.nbytes for value, t in pairs if t.is_leaf and t.requires_grad}
        least = max(job.bucket_bytes // _STAGES_PER_BUCKET, sum(weights.values()) // _MOST_STAGES)
        cuts.update(flow.between_weights(weights, least))
    crossing = {name for cut in cuts for name in flow.crossing[cut]}
    for name in sorted(crossing - {value.name for value in graph.output}):
        dtype = ONNX_TYPES[lowered.differentiable[name]]
        graph.output.append(helper.make_tensor_value_info(name, dtype, None))


class _Flow:
    """The nodes that gradients pass through. Cut `i` comes just before the `i`th of them."""

    def __init__(self, graph: GraphProto, differentiable: Mapping[str, object]) -> None:
        wanted = {value.name for value in graph.output} & differentiable.keys()
        given = {value.name for value in graph.input}
        read: set[str] = set()
        self.nodes = []
        self.crossing: list[frozenset[str]] = [frozenset()]
        for node in reversed(graph.node):
            if wanted.isdisjoint(node.output):
                continue
            sources = differentiable.keys() & inputs_of(node)
            wanted |= sources
            read = (read - set(node.output)) | (sources - given)
            self.nodes.append(node)
            self.crossing.append(frozenset(read))
        self.nodes.reverse()
        self.crossing.reverse()

    def around_functions(self, calls: list[HostCall]) -> Iterator[int]:
        """A Function may be a collective, which must keep its place among the all-reduces.

        Otherwise a rank with another capture, or with none, would issue them in another order.
        """
        for index, node in enumerate(self.nodes):
            if any(a.name == "call_id" and calls[a.i].may_communicate for a in node.attribute):
                yield from (index, index + 1)

    def between_weights(self, sizes: dict[str, int], least: int) -> Iterator[int]:
        """The narrowest cuts that give each stage once to twice `least` bytes of weights."""
        unseen = dict(sizes)
        firsts = (sum(unseen.pop(name, 0) for name in inputs_of(node)) for node in self.nodes)
        before = [0, *itertools.accumulate(firsts)]
        # The nodes of one torch operator share a name, and the planner may fuse them.
        cuts = [
            index
            for index, (a, b) in enumerate(itertools.pairwise(self.nodes), 1)
            if a.name != b.name and before[index] < before[-1]
        ]
        done = 0
        while cuts := [cut for cut in cuts if before[cut] >= done + least]:
            near = [cut for cut in cuts if before[cut] <= before[cuts[0]] + least]
            best = min(near, key=lambda cut: (len(self.crossing[cut]), before[cut], -cut))
            done = before[best]
            yield best
