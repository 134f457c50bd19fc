"""Decides what to do with each call of a module. `ModuleRunner` carries the decisions out."""

import dataclasses
from typing import Any

from torch import nn

from .. import _torch_private as private
from .._capture.arguments import Arguments
from .._capture.effects import SideEffectError
from .._capture.guards import StateGuard, call_key
from .._capture.selection import Selection
from .._capture.snapshot import Scope, Snapshot
from .._capture.terms import Branch, Terms
from .._capture.trace import TracingError, snapshot_of_module
from .._errors import CaptureError, NeedsPythonError
from .._torch_private import dynamo
from ._bridge import Executable
from ._captures import Cache, Capture, Refusal
from ._cuts import Job, current_job
from ._devices import is_capturing_cuda_graph
from ._fallback import survives
from ._heuristics import Allowance, Backlog, Deferral, Specialization
from ._host import Journal
from ._options import Switches
from ._recording import CheckpointHold, may_be_repeated
from ._settings import Settings
from ._split import GraphPiece

# A capture takes far longer than a step, so captures are rate-limited. Each costs one credit, and
# each call earns a fraction of one.
_MOST_CREDITS = 16.0
_CREDITS_PER_CALL = 1 / 64
_SIDE_EFFECT_COST = 5.0
_DOES_NOT_HOLD = "the captured graph does not hold for a call's data"


class Call:
    """One call of the module, and what the attempts to run it have done so far."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], selection: Selection | None
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self.selection = selection
        self.journal = Journal()
        self.unfit: list[Capture] = []  # The captures whose assumptions its data broke.
        self.has_captured = False
        self.met_unexpected_result = False

    def describe(self, job: Job | None) -> None:
        """Computes the cache key. This uses private names, which a release of torch may lack."""
        self.job = job
        self.arguments = Arguments(self.args, self.kwargs)
        self.key = call_key(self.arguments, Switches.allows_functions), job, self.selection


class Action:
    """The next thing to do with a call."""


@dataclasses.dataclass
class Run(Action):
    capture: Capture


class MakeCapture(Action):
    pass


@dataclasses.dataclass
class Record(Action):
    """Run eagerly to see what the custom Functions return, and then capture for later calls."""

    scope: Scope


class Bypass(Action):
    """Run eagerly to match a recorded call that a checkpoint repeats. This is not counted."""


@dataclasses.dataclass
class Defer(Action):
    """Run eagerly for now. This is no failure: a later call may be captured."""

    backlog: Backlog = dataclasses.field(default_factory=Backlog)  # The call is added to it.


@dataclasses.dataclass
class FallBack(Action):
    """Run in pieces or eagerly, or raise `failure` if the settings forbid that."""

    failure: CaptureError
    # Later calls with this key, and with the module in this state, fall back without a trace.
    refused_state: Snapshot | None = None
    # The fault may be the user's. Eager then runs first, so that they get eager's own error.
    tries_eager_first: bool = False
    topic: str | None = None  # Only the first failure on a topic is reported.


class CallPolicy:
    """Holds a module's captures, and chooses each action from the outcome of the one before."""

    def __init__(self, module: nn.Module, settings: Settings, allowance: Allowance | None) -> None:
        """`allowance` is given for a piece, and is that of the whole module."""
        self._module = module
        self._settings = settings
        self._may_fall_back = survives(settings.policy, CaptureError)
        self._job: Job | None = None
        self._cache = Cache()
        self._hold = CheckpointHold()
        self._credits = _MOST_CREDITS
        self._specialization = Specialization(is_dynamic=settings.is_dynamic)
        self._deferral = Deferral(allowance)

    def first_action(self, call: Call) -> Action:
        if cause := private.why_unsupported():
            return FallBack(CaptureError(cause))
        self._job = current_job(self._job)
        self._deferral.note_call(self._module.training)
        call.describe(self._job)
        self._credits = min(self._credits + _CREDITS_PER_CALL, _MOST_CREDITS)
        if private.is_transformed():
            cause = "the call is inside torch.func, forward-mode differentiation or a tracer"
            return FallBack(CaptureError(cause))
        if is_capturing_cuda_graph():  # Each replay would use this call's seed.
            return FallBack(CaptureError("a CUDA graph is capturing the call"))
        if self._hold.is_active and self._hold.holds():
            return Bypass()
        return self._cached(call) or self._on_cache_miss(call)

    def after_run_error(
        self, call: Call, capture: Capture, executable: Executable, error: Exception
    ) -> Action | None:
        """None if the call cannot be tried again, so that `error` must be raised."""
        if call.journal.is_spent:
            return None
        if branch := capture.broken_assumption(error):
            return self._after_other_branch(call, capture, branch, error)
        if not call.journal.can_finish_eagerly() or executable.is_unsafe_in_eager(error):
            return None
        return _retry_eagerly(error)

    def after_unexpected_result(self, call: Call, capture: Capture) -> Action:
        """A Function has returned something other than what the trace assumed."""
        call.met_unexpected_result = True
        self.discard(capture)
        return self._capture_if_affordable(call)

    def after_failed_capture(self, call: Call, scope: Scope, failure: CaptureError) -> FallBack:
        state = snapshot_of_module(self._module, scope)
        may_be_users_fault = isinstance(failure, TracingError) or bool(call.unfit)
        return FallBack(failure, state, tries_eager_first=may_be_users_fault)

    def _cached(self, call: Call) -> Action | None:
        entry = self._cache.find(call.key, call.arguments, call.unfit)
        if isinstance(entry, Refusal):
            return FallBack(entry.kind(entry.cause))
        return Run(entry) if entry else None

    def _on_cache_miss(self, call: Call, branch: Branch | None = None) -> Action:
        """`branch` is given if the miss is because the data went another way at that branch."""
        may_defer = self._settings.is_dynamic and self._may_fall_back and not may_be_repeated()
        backlog = self._deferral.backlog_for(call.arguments, self._module.training, branch)
        if backlog and may_defer and not call.journal.functions():
            return Defer(backlog)
        if branch and self._may_fall_back:
            self._specialization.note_variant(branch.place)
            self._cache.remove_assuming(self._specialization.doubted)
        return self._capture_if_affordable(call)

    def _after_other_branch(
        self, call: Call, capture: Capture, branch: Branch, error: Exception
    ) -> Action:
        if branch.follows_chance:
            # A retry draws new random numbers, so retrying until a capture fits would bias the
            # branch towards the side that was assumed. It is left to Python from now on.
            self._specialization.doubted.add(branch.place)
            self._cache.remove_assuming(self._specialization.doubted)
            return self._capture_if_affordable(call)
        call.unfit.append(capture)
        if action := self._cached(call):
            return action
        if call.has_captured:  # The trace and the run rounded differently on the same data.
            return _retry_eagerly(error)
        return self._on_cache_miss(call, branch)

    def _capture_if_affordable(self, call: Call) -> Action:
        if self._credits < 1 and self._may_fall_back and not call.journal.functions():
            return FallBack(self._cache.why_unsettled(call.key, self._module))
        return MakeCapture()

    def trace_terms(self, call: Call) -> Terms:
        chosen = self._module.free_axes(call.args) if isinstance(self._module, GraphPiece) else {}
        terms = self._specialization.terms(call.arguments, chosen, may_give_up=self._may_fall_back)
        return dataclasses.replace(terms, selection=call.selection)

    def fix_sizes(self) -> bool:
        """Makes later traces fix every size. Returns False if they already did."""
        was_dynamic, self._specialization.is_dynamic = self._specialization.is_dynamic, False
        return was_dynamic

    def note_capture(self, call: Call, capture: Capture, seconds: float) -> None:
        self._deferral.note_capture(call.arguments, self._module.training, seconds)
        call.has_captured = True
        self._credits -= 1
        self._cache.add(capture)

    def note_failed_capture(self, failure: CaptureError) -> None:
        self._credits -= _SIDE_EFFECT_COST if isinstance(failure, SideEffectError) else 1

    def note_recording(self) -> None:
        self._hold.begin()

    def note_recovery(self, latest: Capture) -> None:
        """A call that met an unexpected result has ended, and `latest` is the last capture used.

        Once a Function has run, a call recaptures even without credit. A Function whose results
        keep changing would so cause a capture on every call, unless no capture is left to start on.
        """
        if self._credits < 0 and self._may_fall_back:
            self.discard(latest)

    def discard(self, capture: Capture) -> None:
        self._cache.remove(capture)

    def accept(self, call: Call, fallback: FallBack) -> None:
        """Raises the failure unless the settings allow a fallback, and caches any refusal."""
        failure, state = fallback.failure, fallback.refused_state
        if not survives(self._settings.policy, type(failure)):
            raise failure
        if state is not None:
            self._cache.add(Refusal(call.key, StateGuard(state), type(failure), str(failure)))

    def can_run_in_pieces(self, call: Call, failure: CaptureError) -> bool:
        """Only an eager call can resume after Functions that have already run."""
        if call.journal.functions() or isinstance(self._module, GraphPiece):
            return False
        return isinstance(failure, NeedsPythonError) and dynamo.is_usable()

    def expects_repeat(self) -> bool:
        """Whether the caller may repeat the present call, and need it to run in the same way."""
        return self._deferral.expects_same_draws(self._module.training) or may_be_repeated()


def _retry_eagerly(error: Exception) -> FallBack:
    """Eager raises its own error for bad data, and succeeds where only an assumption failed."""
    failure = CaptureError(f"{_DOES_NOT_HOLD}: {error}")
    failure.__cause__ = error
    return FallBack(failure, tries_eager_first=True, topic=_DOES_NOT_HOLD)
