"""Compares one wrapper with eager in float64, over many shapes and placements in memory."""

import copy
import os

import torch
from harness import stateless, strict, tensors_in
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import profile, report

TOLERANCES = {torch.bfloat16: 2**-8, torch.float32: 2e-6, torch.float64: 1e-13}
INSTRUCTIONS = os.environ.get("ONEDNN_MAX_CPU_ISA", torch.backends.cpu.get_cpu_capability())
# Whether the packed products, Winograd's method and generated code are chosen.
IS_TUNED = INSTRUCTIONS in ("AVX2", "AVX512")


def inset(x):
    """The same values at an offset, with NaNs between the rows and between the matrices."""
    if not x.is_floating_point():
        return x
    return F.pad(x.detach(), [1, 2] * x.ndim, value=torch.nan)[(slice(1, -2),) * x.ndim]


def by_columns(x):
    return inset(x.mT.contiguous()).mT if x.ndim > 1 else inset(x)


# Each placement costs a capture of its own.
EVERY_PLACEMENT = (by_columns, inset, torch.clone)


def assert_near(actual, expected, what=""):
    assert actual.shape == expected.shape, what
    if actual.is_floating_point():
        error = (actual - expected).norm()
        assert error <= TOLERANCES[actual.dtype] * expected.norm(), what
    else:
        assert torch.equal(actual, expected), what


class Checker:
    """Calls one wrapper with many shapes, and compares it with eager in float64."""

    def __init__(self, function, placements=(inset, torch.clone)):
        module = function if isinstance(function, nn.Module) else stateless(function)
        self.eager, self.ours = copy.deepcopy(module).double(), strict(module)
        self.placements = placements
        self._events = []

    def __call__(self, *inputs):
        """Leaves the outputs and gradients of the last placement in `results`."""
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        expected = self._step(self.eager, wide, inputs)
        for place in self.placements:
            with profile(self.ours) as recorded:
                self._events = recorded._events
                self.results = self._step(self.ours, map(place, inputs), inputs)
            for index, pair in enumerate(zip(self.results, expected, strict=True)):
                shapes = [tuple(x.shape) for x in inputs]
                assert_near(*pair, f"result {index} for {shapes}, placed by {place.__name__}")
        assert not report(self.ours).aten_ops
        return self

    def steps(self, op, forward_only=False):
        """The descriptions of the last run's kernel calls for this operator."""
        events = self._forward_events if forward_only else self._events
        return [description for name, description, *_ in events if name == op]

    def _step(self, module, values, like):
        pairs = zip(values, like, strict=True)
        leaves = [x.detach().requires_grad_(given.requires_grad) for x, given in pairs]
        outputs = tensors_in(module(*leaves))
        self._forward_events = list(self._events)
        seeded = [y for y in outputs if y.requires_grad]
        generator = torch.Generator().manual_seed(1)
        # The output gradients have a nonzero mean, so their sums do not cancel to rounding errors.
        seeds = [(torch.randn(y.shape, generator=generator) + 0.5).to(y.dtype) for y in seeded]
        wrt = [t for t in (*leaves, *module.parameters()) if t.requires_grad]
        return [*outputs, *torch.autograd.grad(seeded, wrt, seeds)]
