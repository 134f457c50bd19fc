"""Decides how each call runs: on a capture that it has, on a new one, in pieces, or eagerly."""

import contextlib
import dataclasses
import functools
import gc
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _C
from .. import _torch_private as private
from .._capture.applications import NeedsRecordingError
from .._capture.arguments import Arguments
from .._capture.effects import SideEffectError
from .._capture.functions import Recording
from .._capture.guards import StateGuard, call_key
from .._capture.snapshot import Scope, Snapshot
from .._capture.terms import Branch, TooSlowError
from .._capture.trace import Trace, TracingError, snapshot_of_module, trace
from .._errors import CaptureError, NeedsPythonError, forward_line, summary
from .._signals import held_back
from .._torch_private import dynamo
from ._captures import Cache, Capture, Refusal
from ._cuts import Job, current_job
from ._devices import is_capturing_cuda_graph
from ._fallback import survives
from ._host import Journal, ResizeError, SurpriseError
from ._options import LogLevel, Switches, log
from ._pieces import Pieces
from ._profile import Meter
from ._recording import CheckpointHold, may_be_repeated, run_eagerly
from ._report import Report
from ._settings import Settings
from ._split import Piece
from ._thrift import Allowance, Generality, Patience
from ._turns import Turns
from ._verify import verify

# Captures take far longer than steps, so they are paid for from a budget that each call tops up.
_FULL_BUDGET = 16.0
_BUDGET_PER_CALL = 1 / 64
_SIDE_EFFECT_COST = 5.0
_DOES_NOT_HOLD = "the captured graph does not hold for a call's data"


@dataclasses.dataclass
class _Call:
    arguments: Arguments
    key: object
    journal: Journal = dataclasses.field(default_factory=Journal)
    # The captures that it began on, whose assumptions its data broke.
    unfit: list[Capture] = dataclasses.field(default_factory=list)
    has_captured: bool = False


class Runner:
    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        meter: Meter | None = None,
        allowance: Allowance | None = None,
    ) -> None:
        """A piece shares the last two with the module that it is part of."""
        self.module = module
        self.settings = settings
        self.meter = meter or Meter()
        self._job: Job | None = None
        self._pieces: Pieces | None = None
        self._cache = Cache()
        self._recording = Recording()
        self._hold = CheckpointHold()
        self._counts = Report()
        self._latest: Capture | Pieces | None = None
        self._budget = _FULL_BUDGET
        self._generality = Generality(is_dynamic=settings.is_dynamic)
        self._patience = Patience(allowance)
        self._allowance = allowance or Allowance()
        self._turns = Turns()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, since captures are tied to the original's objects."""
        return Runner, (self.module, self.settings)

    def report(self) -> Report:
        counts = dataclasses.replace(
            self._counts, fallback_reasons=[*self._counts.fallback_reasons]
        )
        counts.step_seconds = self.meter.seconds
        if self._pieces:
            counts.capture_seconds += self._allowance.spent
            self._pieces.add_to(counts, with_nodes=self._latest is self._pieces)
        if isinstance(self._latest, Capture):
            executable = self._latest.executable
            counts.python_ops = executable.host_counts(of_functions=True)
            counts.aten_ops = executable.host_counts(of_functions=False)
            counts.nodes_by_provider = executable.program.nodes_by_provider()
            counts.copies = executable.program.copies()
        return counts

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._turns.take():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if cause := private.why_unsupported():  # Even describing a call takes private names.
            self._survive(CaptureError(cause))
            self._note_cause(cause)
            self._counts.fallback_calls += 1
            return self.module(*args, **kwargs)
        self._job = current_job(self._job)
        self._patience.note_call(self.module.training)
        call = self._begin(args, kwargs)
        self._budget = min(self._budget + _BUDGET_PER_CALL, _FULL_BUDGET)
        if private.is_transformed():
            cause = "the call is inside torch.func, forward-mode differentiation or a tracer"
            return self._fall_back(call, CaptureError(cause))
        if is_capturing_cuda_graph():  # Each replay would use this call's seed.
            return self._fall_back(call, CaptureError("a CUDA graph is capturing the call"))
        if self._hold.is_active and self._hold.holds():
            return self.module(*args, **kwargs)
        entry = self._cache.find(call.key, call.arguments)
        if entry is None:
            return self._meet_new_kind(call)
        if isinstance(entry, Refusal):
            return self._fall_back(call, entry.kind(entry.cause))
        return self._run(entry, call)

    def _meet_new_kind(self, call: _Call, branch: Branch | None = None) -> Any:
        """`branch` is given if the way that it goes is what is new."""
        may_wait = self.settings.is_dynamic and self._may_give_up() and not may_be_repeated()
        wait = self._patience.wait_for(call.arguments, self.module.training, branch)
        if wait and may_wait and not call.journal.functions():
            started = time.perf_counter()
            result = self._run_eagerly(call)
            wait.calls += 1
            wait.seconds += time.perf_counter() - started
            self._counts.deferred_calls += 1
            return result
        if branch and self._may_give_up():
            self._generality.note_variant(branch.place)
            self._cache.remove_assuming(self._generality.doubted)
        return self._capture_and_run(call)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        arguments = Arguments(args, kwargs)
        return _Call(arguments, (call_key(arguments, Switches.allows_functions), self._job))

    def _run(self, capture: Capture, call: _Call) -> Any:
        inputs, objects = capture.bind(call.arguments)
        executable = capture.budget.fit(inputs) if capture.budget else capture.executable
        if executable.changed_inputs and _overlaps(inputs, executable.changed_inputs):
            cause = "forward changes a tensor that shares memory with another"
            return self._fall_back(call, CaptureError(cause))
        if self.settings.options.verify and not capture.is_verified:
            verify(self.module, capture, call.arguments, is_distributed=self._job is not None)
            capture.is_verified = True
        try:
            with self._turns.take():
                leaves = executable.run(inputs, objects, call.journal, self.meter)
        except ResizeError:
            self._counts.deferred_calls += 1
            return self._run_eagerly(call)
        except SurpriseError:
            return self._adapt(capture, call)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            if not call.journal.is_spent and (branch := capture.broken_assumption(error)):
                return self._try_another_way(capture, call, branch, error)
            if call.journal.is_spent or not call.journal.can_finish_eagerly():
                raise
            if executable.is_unsafe_in_eager(error):
                raise
            return self._retry_eagerly(call, error)
        if executable.host_calls and not capture.state.is_untouched():
            self._check_changes_by_functions(capture)
        self._counts.runtime_calls += 1
        self._latest = capture
        result, assignments = capture.result(leaves, objects)
        for owner, name, value in assignments:
            setattr(owner, name, value)
        return result

    def _adapt(self, capture: Capture, call: _Call) -> Any:
        """Starts the call again on a trace that allows for what its last Function returned."""
        self._cache.remove(capture)
        for done in call.journal.finished:
            if done.outcome and done.call.ordinal is not None:
                self._recording.note(done.call.ordinal, done.outcome)
        result = self._capture_and_run(call)
        if self._budget < 0 and isinstance(self._latest, Capture) and self._may_give_up():
            self._cache.remove(self._latest)  # Or each call would begin on it, and be surprised.
        return result

    def _try_another_way(
        self, capture: Capture, call: _Call, branch: Branch, error: Exception
    ) -> Any:
        """Starts the call again, since its data takes another way at a branch."""
        if branch.follows_chance:
            # Starting again draws again. If that went on, it would favour the way that was assumed.
            self._generality.doubted.add(branch.place)
            self._cache.remove_assuming(self._generality.doubted)
            return self._capture_and_run(call)
        call.unfit.append(capture)
        entry = self._cache.find(call.key, call.arguments, call.unfit)
        if isinstance(entry, Capture):
            return self._run(entry, call)
        if entry:
            return self._fall_back(call, entry.kind(entry.cause))
        if call.has_captured:  # The trace rounded otherwise.
            return self._retry_eagerly(call, error)
        return self._meet_new_kind(call, branch)

    def _retry_eagerly(self, call: _Call, error: Exception) -> Any:
        """Eager raises its own error for bad data, and gets past what only the trace assumed."""
        result = self._run_eagerly(call)
        cause = f"{_DOES_NOT_HOLD}: {error}"
        if not self._may_give_up():
            raise CaptureError(cause) from error
        if not any(known.startswith(_DOES_NOT_HOLD) for known in self._counts.fallback_reasons):
            self._note_cause(cause)
        self._counts.fallback_calls += 1
        return result

    def _check_changes_by_functions(self, capture: Capture) -> None:
        self._recording.note_changes(capture.state.snapshot)
        if not (changed := self._recording.untraceable):
            return
        self._cache.remove(capture)
        raise RuntimeError(
            f"a custom autograd Function changed {changed}, which forward may have read "
            "afterwards, and this call could not see the change. Later calls will run eagerly."
        )

    def _capture_and_run(self, call: _Call) -> Any:
        if self._budget < 1 and self._may_give_up() and not call.journal.functions():
            return self._fall_back(call, self._cache.why_unsettled(call.key, self.module))
        scope = Scope()
        self._recording.is_in_doubt = False
        outcome = self._try_capture(call, scope)
        if isinstance(outcome, Capture):
            return self._run(outcome, call)
        if outcome is None or self._recording.is_in_doubt:
            return self._record(call, scope)
        state = snapshot_of_module(self.module, scope)
        if not (isinstance(outcome, TracingError) or call.unfit):
            self._refuse(call, state, outcome)
            return self._fall_back(call, outcome)
        result = self._run_eagerly(call)  # If the fault is the user's, this raises their error.
        self._refuse(call, state, outcome)
        self._note_cause(str(outcome), in_pieces=self._can_divide(call, outcome))
        self._counts.fallback_calls += 1
        return result

    def _try_capture(self, call: _Call, scope: Scope) -> Capture | CaptureError | None:
        """None if it takes a recording of the module's Functions first."""
        if changed := self._recording.untraceable:
            cause = f"a custom autograd Function changes {changed}, which forward can read"
            return CaptureError(cause, forward_line(self.module))
        started = time.perf_counter()
        try:
            capture = self._capture(call, scope)
        except NeedsRecordingError:
            return None
        except _C.UnsupportedError as error:
            return CaptureError(str(error))
        except CaptureError as error:
            self._budget -= _SIDE_EFFECT_COST if isinstance(error, SideEffectError) else 1
            return error.located(forward_line(self.module))
        finally:
            seconds = time.perf_counter() - started
            self._counts.capture_seconds += seconds
            if isinstance(self.module, Piece):
                self._allowance.spend(seconds)
        log(self.settings.options, f"captured {type(self.module).__name__} in {seconds:.2f} s")
        self._patience.note_capture(call.arguments, self.module.training, seconds)
        call.has_captured = True
        self._budget -= 1
        self._counts.captures += 1
        self._latest = capture
        if capture.executable.changed_inputs:
            self._turns.begin(self.module)
        self._cache.add(capture)
        if self.settings.options.save_onnx:
            capture.save(self.settings.options, self._counts.captures)
        return capture

    @held_back()
    def _capture(self, call: _Call, scope: Scope) -> Capture:
        # A checkpoint around this call must not count what the trace saves.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t), _no_collection():
            traced = self._trace(call, scope)
            state = snapshot_of_module(self.module, scope)
            try:
                return Capture(traced, state, call.arguments, call.key, self.settings, self._job)
            except (CaptureError, MemoryError, _C.UnsupportedError):
                raise
            except Exception as error:
                raise CaptureError(f"building its graph raised {summary(error)}") from error

    def _trace(self, call: _Call, scope: Scope) -> Trace:
        recording = self._recording if Switches.allows_functions else None
        chosen = (
            self.module.free_axes(call.arguments.args) if isinstance(self.module, Piece) else {}
        )
        terms = self._generality.terms(call.arguments, chosen, may_give_up=self._may_give_up())
        try:
            return trace(self.module, call.arguments, scope, recording, terms)
        except TooSlowError as error:
            if not self._generality.is_dynamic:
                raise
            log(self.settings.options, f"fixing every size, because {error}")
            self._generality.is_dynamic = False
        return self._trace(call, scope)

    def _record(self, call: _Call, scope: Scope) -> Any:
        """Takes the step eagerly, to see what its Functions return, and captures for the next."""
        self._hold.begin()
        state = snapshot_of_module(self.module, scope)
        result = run_eagerly(state, self.module, call.arguments, self._recording, call.journal)
        # The step may have left an argument needing a gradient, which the next call's may not.
        call = self._begin(call.arguments.args, call.arguments.kwargs)
        failure = self._try_capture(call, scope)
        if isinstance(failure, CaptureError):
            self._refuse(call, snapshot_of_module(self.module, scope), failure)
            self._note_cause(str(failure), in_pieces=self._can_divide(call, failure))
            self._counts.fallback_calls += 1
        return result

    def _may_give_up(self) -> bool:
        return survives(self.settings.policy, CaptureError)

    def _survive(self, failure: CaptureError) -> None:
        if not survives(self.settings.policy, type(failure)):
            raise failure

    def _refuse(self, call: _Call, state: Snapshot, failure: CaptureError) -> None:
        self._survive(failure)
        self._cache.add(Refusal(call.key, StateGuard(state), type(failure), str(failure)))

    def _fall_back(self, call: _Call, failure: CaptureError) -> Any:
        self._survive(failure)
        in_pieces = self._can_divide(call, failure)
        self._note_cause(str(failure), in_pieces=in_pieces)
        if in_pieces:
            return self._run_in_pieces(call)
        self._counts.fallback_calls += 1
        return self._run_eagerly(call)

    def _can_divide(self, call: _Call, failure: CaptureError) -> bool:
        """Only an eager call can resume after Functions that have run already."""
        is_fresh = not call.journal.functions() and not isinstance(self.module, Piece)
        return isinstance(failure, NeedsPythonError) and is_fresh and dynamo.is_usable()

    def _run_in_pieces(self, call: _Call) -> Any:
        make_runner = functools.partial(Runner, meter=self.meter, allowance=self._allowance)
        self._latest = self._pieces = self._pieces or Pieces(make_runner, self.settings)
        is_repeated = self._patience.expects_same_draws(self.module.training) or may_be_repeated()
        with self._allowance.calling(is_waived=is_repeated):
            given = call.arguments
            result = self._pieces.call(self.module, given.args, given.kwargs, self._allowance)
        if self._pieces.has_run:
            self._counts.piecewise_calls += 1
        else:
            self._counts.fallback_calls += 1
        return result

    def _run_eagerly(self, call: _Call) -> Any:
        if call.journal.functions():
            state = snapshot_of_module(self.module, Scope())
            return run_eagerly(state, self.module, call.arguments, self._recording, call.journal)
        return self.module(*call.arguments.args, **call.arguments.kwargs)

    def _note_cause(self, cause: str, *, in_pieces: bool = False) -> None:
        if cause in self._counts.fallback_reasons:
            return
        self._counts.fallback_reasons.append(cause)
        if self.settings.options.log_level <= LogLevel.WARNING:
            how = "the module in pieces" if in_pieces else "eager PyTorch"
            warnings.warn(f"ORTModule is running {how}, because {cause}", stacklevel=1)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A capture makes enough objects to set off full collections, each as slow as a step."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _overlaps(inputs: Sequence[torch.Tensor], changed: Sequence[int]) -> bool:
    """Whether one of the `changed` inputs shares memory with another input."""
    starts = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    if len(set(starts)) == len(starts):
        return False
    spans = list(map(_span, inputs))
    return any(
        i != j and max(spans[i][0], other[0]) < min(spans[i][1], other[1])
        for i in changed
        for j, other in enumerate(spans)
    )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(
        tensor.numel()
    )
