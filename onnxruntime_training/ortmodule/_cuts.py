"""Divides backward into stages in a distributed job, so that communication can run between them.

A stage ends at each graph output that other outputs depend on. So a cut is made by turning every
value whose gradient crosses it into an output. Torch then runs the stages in eager's order.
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

# The number of stages is limited, since each costs a call from Python and a copy of a gradient.
_STAGES_PER_BUCKET = 4
_MOST_STAGES = 32


@dataclasses.dataclass(frozen=True)
class Job:
    """The distributed job that a call is part of."""

    bucket_bytes: int | None  # The size of a bucket, if DistributedDataParallel makes the call.


def current_job(last: Job | None) -> Job | None:
    """The job that the present call is part of, if there is one.

    It keeps the bucket size of `last`, because a checkpoint repeats a call outside
    DistributedDataParallel and needs the same capture.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    return Job(private.ddp_bucket_bytes() or (last.bucket_bytes if last else None))


def add_cuts(lowered: Lowered, inputs: list[torch.Tensor], job: Job) -> None:
    """Adds the outputs that make the cuts. `inputs` are example inputs of the model."""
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
        """Cuts on both sides of each Function, since it may be a collective.

        A collective must keep its place among the all-reduces. Otherwise a rank with another
        capture, or with none, would issue them in another order.
        """
        for index, node in enumerate(self.nodes):
            if any(a.name == "call_id" and calls[a.i].may_communicate for a in node.attribute):
                yield from (index, index + 1)

    def between_weights(self, sizes: dict[str, int], least: int) -> Iterator[int]:
        """The narrowest cuts that give each stage between `least` and `2 * least` weight bytes."""
        unseen = dict(sizes)
        firsts = (sum(unseen.pop(name, 0) for name in inputs_of(node)) for node in self.nodes)
        before = [0, *itertools.accumulate(firsts)]
        # No cut divides the nodes of one torch operator, which share a name, since the planner may
        # fuse them.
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
