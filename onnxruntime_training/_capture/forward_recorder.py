"""Records the user's forward: adds branches on data, source lines and a time limit to Recorder."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .._errors import current_line
from .._signals import allow_interrupt
from .observer import BRANCHES_ON_DATA, Paused
from .precedents import Precedents
from .recorder import Recorder
from .tape import Slot
from .terms import Branch, Terms, TooSlowError
from .tracer import Tracer

# Each step extends the time limit by this much, so that a model is not refused just for its size.
_SECONDS_PER_STEP = 0.001


class ForwardRecorder(Recorder):
    def __init__(
        self,
        precedents: Precedents,
        reals: Sequence[torch.Tensor],
        placeholders: Sequence[torch.Tensor],
        tracer: Tracer,
        terms: Terms,
    ) -> None:
        super().__init__(precedents, placeholders)
        self.assumptions: dict[str, Branch] = {}  # Keyed by the message of each branch's check.
        self._reals = reals
        self._tracer = tracer
        self._observer = tracer.observer
        self._terms = terms
        self._started = time.thread_time()
        self._replay: Any = None
        self._is_in_function = False

    @contextlib.contextmanager
    def in_function(self) -> Iterator[None]:
        """Records steps with the caller's grad mode, though torch turns it off in a Function."""
        self._is_in_function = True
        try:
            yield
        finally:
            self._is_in_function = False

    def decide(self, expression: Any) -> Any:
        import sympy

        from .replay import Replay

        place, value = current_line(), None
        if self._terms.doubted is not None and place not in self._terms.doubted:
            with self._really():
                self._replay = self._replay or Replay(self.tape, self._reals)
                value = self._replay.value_of(expression)
        if value is None:
            self._observer.leave_to_python(BRANCHES_ON_DATA)
        message = f"the data took another way than when it was captured (at {place})"
        if self._replay.follows_chance(expression):
            self.assumptions[message] = Branch(place, follows_chance=True)
        self.assumptions.setdefault(message, Branch(place, follows_chance=False))
        if value.is_Integer:
            self._fakes.assume(sympy.Eq(expression, value), message)
        else:
            self._fakes.assume(expression if value else ~expression, message)
        return value

    def on_arithmetic(self, condition: Any, message: str) -> None:
        if not self._is_in_operator:
            self.on_check(condition, message)

    def while_guarding(self) -> contextlib.AbstractContextManager[object]:
        self._keep_to_time()
        return Paused()

    def _keep_to_time(self) -> None:
        allow_interrupt()
        limit = self._terms.seconds + _SECONDS_PER_STEP * len(self.tape.entries)
        if time.thread_time() - self._started > limit:
            self._observer.refuse(f"tracing had not finished after {limit:.0f} s", TooSlowError)

    def _origin(self) -> tuple[bool, str | None, str]:
        grad_mode = self._tracer.grad_mode if self._is_in_function else torch.is_grad_enabled()
        path = self._observer.state.path_of.get(id(private.running_module()), "")
        return grad_mode, current_line(), path.removeprefix("self").removeprefix(".")

    def _on_operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with Paused():
            # Such an operator returns before its result is ready, and a graph would not wait.
            if "c10d" in op.namespace:
                self._observer.leave_to_python("forward uses an asynchronous collective")
            self._keep_to_time()
            return super()._on_operator(op, args, kwargs)

    def _slot_of_real(self, real: torch.Tensor) -> Slot:
        """Handles a real tensor that bypassed the tracer, as in TorchScript or a C++ extension."""
        if self._tracer.has_placeholder(real):
            return self._slot_of(self._tracer.swap(real))  # type: ignore[no-any-return]
        if real.numel() and any(private.share_storage(real, known) for known in self._reals):
            self._observer.refuse(
                "forward reads a tensor in a way that bypasses __torch_function__"
            )
        return super()._slot_of_real(real)
