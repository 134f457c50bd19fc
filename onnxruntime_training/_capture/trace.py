"""Traces one call: a torch graph, and how its inputs and results relate to Python state."""

import contextlib
import dataclasses
import functools
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _torch_private as private
from .._element_types import why_unusable
from .._errors import CaptureError, NeedsPythonError, current_line, forward_line, raising_line
from .applications import Applications, NeedsRecordingError
from .arguments import Arguments, snapshot_of
from .effects import Effects
from .functions import Recording
from .markers import FunctionSite
from .observer import BRANCHES_ON_DATA, Abandon, Observer
from .snapshot import Scope, Snapshot
from .template import Template, TemplateMaker
from .tracer import ANCHOR, CHANGES_REQUIRES_GRAD, Tracer, error_for

# torch.export sets process-wide flags while it runs.
_EXPORTING = threading.RLock()


class ExportError(CaptureError):
    """Export failed for a reason that may be the user's own error, which eager would raise too."""


@dataclasses.dataclass
class Trace:
    program: torch.export.ExportedProgram
    # The program's inputs: first the call's tensors, then tensors of the module's state.
    inputs: list[torch.Tensor]
    placeholders: tuple[torch.Tensor, ...]
    used: set[int]  # The ids of the inputs that forward looked at.
    objects: list[object]  # What the templates mean by an object's index.
    # Of forward's result and its Assignments, around the program's outputs.
    result: Template
    sites: list[FunctionSite]
    reads_data: bool
    has_checkpoints: bool  # Non-reentrant ones, which the graph takes in.


def snapshot_of_module(module: nn.Module, scope: Scope) -> Snapshot:
    roots = {"self": module, "global hooks": private.GLOBAL_HOOKS, "new leaves": ANCHOR}
    return Snapshot(roots, scope)


def trace(
    module: nn.Module, arguments: Arguments, scope: Scope, recording: Recording | None
) -> Trace:
    """Leaves the module, the arguments and the random state as they were, and widens `scope`."""
    if cause := private.why_unsupported():
        raise CaptureError(cause)
    for name, member in module.named_modules(prefix="self"):
        # An ORTModule is listed in place of its module, and either may have the hook.
        if any(map(private.has_backward_hooks, (member, vars(member).get("module", member)))):
            raise CaptureError(f"{name} has a backward hook", forward_line(member))
    for tensor in arguments.tensors:
        if reason := why_unusable(tensor):
            raise error_for(tensor)(f"an argument is {reason}")
    if recording:
        scope.volatile.update(recording.volatile)
    attempt = functools.partial(_Attempt, module, arguments, scope, recording)
    # A first attempt may meet tensors through names that were not in the scope at its start.
    result = (first := attempt()).run() or (first := attempt()).run()
    if result is None:
        cause = "forward uses a tensor that the module, its arguments and its globals do not hold"
        raise CaptureError(cause)
    if first.effects.set_up_error is None:
        return result
    # The call would do its set-up anyway. It may be done now, if the graph is the same after it.
    first.effects.redo_set_up()
    again = attempt()
    with contextlib.suppress(CaptureError, NeedsRecordingError):
        after = again.run()
        if after and not again.effects.set_up_error and _listing(after) == _listing(result):
            return after
    first.effects.undo()
    raise first.effects.set_up_error


def _graphs(program: torch.export.ExportedProgram) -> list[torch.fx.GraphModule]:
    return [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]


def _listing(traced: Trace) -> object:
    graphs = [graph.code for graph in _graphs(traced.program)]
    constants = [
        c.tolist() for c in traced.program.constants.values() if isinstance(c, torch.Tensor)
    ]
    return graphs, repr(constants), list(map(id, traced.inputs))


class _Attempt:
    def __init__(
        self, module: nn.Module, arguments: Arguments, scope: Scope, recording: Recording | None
    ) -> None:
        self.module = module
        self.arguments = arguments
        self.state = snapshot_of_module(module, scope)
        self.argument_state = snapshot_of(arguments.args, arguments.kwargs)
        given = set(map(id, arguments.tensors))
        held = [t for t in self.state.tensors if id(t) not in given and not why_unusable(t)]
        self.inputs = arguments.tensors + held
        self.objects: list[object] = []
        self.observer = Observer(self.state)
        self.effects = Effects(self.observer, self.argument_state)
        self.tracer = Tracer(self.observer)
        self.applications = Applications(self.tracer, self._find_object, recording)
        self.placeholders: tuple[torch.Tensor, ...] = ()
        self.result: Template = lambda _: None

    def run(self) -> Trace | None:
        """None if forward used tensors that had no placeholder."""
        for hazard in self.state.hazards + self.argument_state.hazards:
            raise NeedsPythonError(hazard)
        try:
            program = self._export()
        except (Exception, Abandon) as error:
            if self.tracer.strangers and not self.observer.failure:
                return None  # It may have failed for want of them.
            raise self.observer.failure or _explain(error) from error
        finally:
            self.effects.undo()
            private.release_trace(self.placeholders)
        if self.observer.failure:
            raise self.observer.failure
        if self.tracer.raised:
            raise _explain(self.tracer.raised)
        if self.tracer.strangers:
            return None
        # Such an operator returns before its result is there, and a graph would not wait for it.
        if any("c10d" in str(n.target) for m in _graphs(program) for n in m.graph.nodes):
            raise NeedsPythonError("forward uses an asynchronous collective")
        tracer = self.tracer
        return Trace(
            program,
            self.inputs,
            self.placeholders,
            tracer.used,
            self.objects,
            self.result,
            self.applications.sites,
            tracer.reads_data,
            self.observer.has_seen_checkpoint,
        )

    def _export(self) -> torch.export.ExportedProgram:
        attempt = self

        class Shim(nn.Module):
            """All that export sees, so that it leaves the user's module alone."""

            def forward(self, *placeholders: torch.Tensor) -> list[Any]:
                return attempt.forward(placeholders)

        given = len(self.arguments.tensors)
        examples = _examples(self.inputs, given)
        dim: Any = torch.export.Dim
        free = [[dim.AUTO if i < given else dim.STATIC] * t.dim() for i, t in enumerate(examples)]
        with _EXPORTING, _quiet(), torch.random.fork_rng(devices=[]):
            shapes = (tuple(free),) if examples else None
            return torch.export.export(Shim(), tuple(examples), dynamic_shapes=shapes, strict=False)

    def forward(self, placeholders: tuple[torch.Tensor, ...]) -> list[Any]:
        self.placeholders = placeholders
        self.tracer.bind(self.inputs, placeholders)
        with (
            self.tracer,
            private.intercept_functions(self.applications),
            self.observer.watching(),
        ):
            result = self.module(*self.arguments.args, **self.arguments.kwargs)
        assignments = self.effects.assignments()
        maker = TemplateMaker(self._find_object)
        self.result = maker((result, assignments))
        if not set(map(id, maker.leaves)).isdisjoint(map(id, self.tracer.new_leaves)):
            self.observer.refuse(f"{CHANGES_REQUIRES_GRAD}, and lets the caller see its gradient")
        return list(self.tracer.swap(maker.leaves))

    def _find_object(self, value: object) -> int | None:
        if id(value) not in self.state.index and id(value) not in self.argument_state.index:
            return None
        self.objects.append(value)
        return len(self.objects) - 1


def _explain(error: BaseException) -> CaptureError:
    if isinstance(error, CaptureError):
        return error
    place = raising_line(error) or current_line()
    if private.is_data_dependence(error):
        return NeedsPythonError(BRANCHES_ON_DATA, place)
    summary = str(error).strip().partition("\n")[0]
    return ExportError(f"tracing raised {type(error).__name__}: {summary}", place)


def _examples(tensors: list[torch.Tensor], given: int) -> list[torch.Tensor]:
    """Tensors like these, but with no memory, no history and nothing that they are views of."""
    kinds = [(t.shape, plain_strides(t), t.dtype, t.device, t.requires_grad) for t in tensors]
    examples = []
    with torch.inference_mode(False), torch.enable_grad(), private.without_memory():
        for index, (shape, strides, dtype, device, requires_grad) in enumerate(kinds):
            example = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            # In-place changes to an argument are traced, and refused later if it is a leaf.
            if requires_grad and index < given:
                examples.append(_NotLeaf.apply(torch.empty((), requires_grad=True), [example]))
            else:
                examples.append(example.requires_grad_(requires_grad))
    return examples


class _NotLeaf(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, _anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]


def plain_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides, without the arbitrary ones that a contiguous tensor has on axes of size 1."""
    if tensor.is_contiguous():
        return torch.empty(tensor.shape, device="meta").stride()
    return tensor.stride()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides what torch says about tracing, since a failure is reported in our own words."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith("torch.")]
    loggers = [logger for logger in map(logging.getLogger, names) if not logger.disabled]
    for logger in loggers:
        logger.disabled = True
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.filterwarnings("ignore", module="torch")
            yield
    finally:
        for logger in loggers:
            logger.disabled = False
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
