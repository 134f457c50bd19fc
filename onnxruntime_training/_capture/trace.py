"""Traces one call: a torch graph, and how its inputs and results relate to Python state."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .. import _torch_private as private
from .._errors import CaptureError, raising_line
from .arguments import Arguments, snapshot_of
from .functions import Recording
from .markers import FunctionSite
from .observer import Abandon, Observer
from .snapshot import ATOMS, Scope, Snapshot
from .template import Template, TemplateMaker
from .tracer import Tracer, why_unusable
from .watches import ContainerWatch, Watch

# torch.export sets process-wide flags while it runs.
_EXPORTING = threading.RLock()


class ExportError(CaptureError):
    """Export failed for a reason that may be the user's own error, which eager would raise too."""


class SideEffectError(CaptureError):
    """Forward changes Python state, so the next call may well need another trace."""


@dataclasses.dataclass
class Trace:
    program: torch.export.ExportedProgram
    # The program's inputs: first the call's tensors, then tensors of the module's state.
    inputs: list[torch.Tensor]
    placeholders: tuple[torch.Tensor, ...]
    used: set[int]  # The ids of the inputs that forward looked at.
    objects: list[object]  # What the templates mean by an object's index.
    # Of forward's result and the (module, name, tensor) to assign, around the program's outputs.
    result: Template
    sites: list[FunctionSite]
    reads_data: bool


def snapshot_of_module(module: nn.Module, scope: Scope) -> Snapshot:
    return Snapshot({"self": module, "global hooks": private.GLOBAL_HOOKS}, scope)


def forward_line(module: nn.Module) -> str | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def trace(
    module: nn.Module, arguments: Arguments, scope: Scope, recording: Recording | None
) -> Trace:
    """Leaves the module, the arguments and the random state as they were, and widens `scope`."""
    for name, member in module.named_modules(prefix="self"):
        if private.has_backward_hooks(member):
            raise CaptureError(f"{name} has a backward hook", forward_line(member))
    for tensor in arguments.tensors:
        if reason := why_unusable(tensor):
            raise CaptureError(f"an argument is {reason}")
    if recording:
        scope.volatile.update(recording.volatile)
    attempt = functools.partial(_Attempt, module, arguments, scope, recording)
    # A first attempt may meet tensors through names that were not in the scope at its start.
    result = (first := attempt()).run() or (first := attempt()).run()
    if result is None:
        cause = "forward uses a tensor that the module, its arguments and its globals do not hold"
        raise CaptureError(cause, forward_line(module))
    return _after_settings(result, first.settings, attempt) if first.settings else result


class _Setting(NamedTuple):
    """An attribute that was unset, and that forward gave a constant, as lazy set-up does."""

    watch: ContainerWatch
    key: object
    value: object
    error: SideEffectError


def _after_settings(
    before: Trace, settings: list[_Setting], attempt: Callable[[], "_Attempt"]
) -> Trace:
    """Keeps the settings, which the call would make anyway, if they leave the graph as it is."""
    for watch, key, value, _ in settings:
        watch.container[key] = value
    again = attempt()
    with contextlib.suppress(CaptureError):
        after = again.run()
        if after and not again.settings and _listing(after) == _listing(before):
            return after
    for setting in settings:
        setting.watch.restore()
    raise settings[0].error


def _listing(traced: Trace) -> object:
    graphs = [
        m.code for m in traced.program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    ]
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
        self.settings: list[_Setting] = []
        self.observer = Observer(self.state)
        self.tracer = Tracer(self.observer, self._find_object, recording)
        self.placeholders: tuple[torch.Tensor, ...] = ()
        self.result: Template = lambda _: None

    def run(self) -> Trace | None:
        for hazard in self.state.hazards + self.argument_state.hazards:
            raise CaptureError(hazard, forward_line(self.module))
        numpy_state = np.random.get_state()
        try:
            program = self._export()
        except (Exception, Abandon) as error:
            if self.tracer.strangers and not self.observer.failure:
                return None  # Perhaps for want of them.
            raise self.observer.failure or self._explain(error) from error
        finally:
            for watch in dict.fromkeys(watch for watch, *_ in self._changes()):
                watch.restore()
            drew = not all(map(np.array_equal, numpy_state, np.random.get_state()))
            np.random.set_state(numpy_state)
        if self.observer.failure:
            raise self.observer.failure
        if drew:
            raise CaptureError("forward draws a NumPy random number", forward_line(self.module))
        self._check_volatile_objects()
        if self.tracer.strangers:
            return None
        tracer = self.tracer
        return Trace(
            program,
            self.inputs,
            self.placeholders,
            tracer.used,
            self.objects,
            self.result,
            tracer.sites,
            tracer.reads_data,
        )

    def _export(self) -> torch.export.ExportedProgram:
        private.load_tracing()
        attempt = self

        class Shim(nn.Module):
            """All that export sees, so that it leaves the user's module alone."""

            def forward(self, *placeholders: torch.Tensor) -> list[Any]:
                return attempt.forward(placeholders)

        given = len(self.arguments.tensors)
        examples = [_example(t, is_leaf=index >= given) for index, t in enumerate(self.inputs)]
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
            private.intercept_functions(self.tracer.apply_function),
            self.observer.watching(),
        ):
            result = self.module(*self.arguments.args, **self.arguments.kwargs)
        assignments = [a for change in self._changes() if (a := self._assignment(*change))]
        maker = TemplateMaker(self._find_object)
        self.result = maker((result, assignments))
        return list(self.tracer.swap(maker.leaves))

    def _changes(self) -> list[tuple[Watch, object, object]]:
        return [*self.state.changes(), *self.argument_state.changes()]

    def _assignment(
        self, watch: Watch, key: object, value: object
    ) -> tuple[object, object, object] | None:
        """The one change that a later call can repeat: a computed tensor stored on a module."""
        if isinstance(watch, ContainerWatch) and isinstance(watch.owner, nn.Module):
            stores = (vars(watch.owner), private.buffers_of(watch.owner))
            if private.is_fake(value) and any(watch.container is store for store in stores):
                return watch.owner, key, value
        place = self.observer.assigned_at.get((id(watch.owner), key)) or forward_line(self.module)
        error = SideEffectError(f"forward changes {watch.describe(key)}", place)
        is_constant_attribute = (
            isinstance(value, ATOMS) and watch.owner is not None and watch in self.state.watches
        )
        if not (
            is_constant_attribute and isinstance(watch, ContainerWatch) and watch.was_unset(key)
        ):
            raise error
        self.settings.append(_Setting(watch, key, value, error))
        return None

    def _find_object(self, value: object) -> int | None:
        if id(value) not in self.state.index and id(value) not in self.argument_state.index:
            return None
        self.objects.append(value)
        return len(self.objects) - 1

    def _check_volatile_objects(self) -> None:
        for value in self.objects:
            if id(value) in self.state.scope.volatile and id(value) not in self.observer.sealed:
                cause = f"a Function changes a {type(value).__name__} that forward can read"
                raise CaptureError(cause, forward_line(self.module))

    def _explain(self, error: BaseException) -> CaptureError:
        if isinstance(error, CaptureError):
            return error
        if private.is_data_dependence(error):
            return CaptureError("forward branches on a tensor's values", raising_line(error))
        summary = str(error).strip().partition("\n")[0]
        return ExportError(f"tracing raised {type(error).__name__}: {summary}", raising_line(error))


def _example(tensor: torch.Tensor, is_leaf: bool) -> torch.Tensor:
    """A tensor like this one, but free of its history and of whatever it is a view of."""
    with torch.inference_mode(False), torch.enable_grad():
        example = torch.empty_strided(tensor.shape, plain_strides(tensor), dtype=tensor.dtype)
        if not tensor.requires_grad or is_leaf:
            return example.requires_grad_(tensor.requires_grad)
        # In-place changes to an argument are traced, and refused later if it is a leaf.
        return _NotLeaf.apply(torch.empty((), requires_grad=True), [example])  # type: ignore[no-any-return]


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
