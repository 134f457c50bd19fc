"""Tensors with symbolic sizes and no contents. This is imported lazily, as it takes a second."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from .arithmetic import Arithmetic
from .dispatch import without_python_dispatcher
from .names import SharedPatch, find

_SHAPES = "torch.fx.experimental.symbolic_shapes"
_FAKES = "torch._subclasses.fake_tensor"
_FakeTensor = find(f"{_FAKES}:FakeTensor")
_FakeTensorMode = find(f"{_FAKES}:FakeTensorMode")
_as_meta_tensors = find(f"{_FAKES}:in_kernel_invocation_manager")
_ShapeEnv = find(f"{_SHAPES}:ShapeEnv")
_SymbolicContext = find(f"{_SHAPES}:StatelessSymbolicContext")
_FREE, _FIXED = (find(f"{_SHAPES}:DimDynamic.{name}") for name in ("DYNAMIC", "STATIC"))
_Source = find("torch._dynamo.source:LocalSource")
_without_fakes = find("torch._C:_DisableTorchDispatch")
# In a newer torch each thread has its own flag.
_thread_flags = find("torch.compiler:_session_flags", is_needed=False)
_COMPILING = find(f"torch.compiler:{'_IS_COMPILING' if _thread_flags else '_is_compiling_flag'}")
_FLAG = SharedPatch(torch.compiler, _is_compiling_flag=True)
_Stance = find("torch._dynamo.eval_frame:DynamoStance")
_BACKEND_SWITCHES = [
    (find(f"torch._C:_get_{name}_enabled"), find(f"torch._C:_set_{name}_enabled"))
    for name in ("mkldnn", "nnpack", "cudnn")
]
_Undecided = find(f"{_SHAPES}:GuardOnDataDependentSymNode")
_Unknowable = find(f"{_FAKES}:DataDependentOutputException")
tensor_of_symbols: Callable[..., torch.Tensor] = find("torch._refs:tensor")
for _name in ("produce_guards", "evaluate_guards_expression", "guard_or_defer_runtime_assert"):
    find(f"{_SHAPES}:ShapeEnv.{_name}")

_DEVICE = torch.ops.prim.device.default
_DETACH = torch.ops.aten.detach.default
_BINCOUNT = torch.ops.aten.bincount.default
_READS_DATA = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)

Expression = Any  # A sympy expression over the symbols of a trace.


class Listener(Protocol):
    def decide(self, expression: Expression) -> Expression:
        """Evaluates an expression on the real data. The trace then assumes that value."""

    def on_check(self, condition: Expression, message: str) -> None:
        """The trace assumes `condition` from here on, so each run must check it."""

    def on_arithmetic(self, condition: Expression, message: str) -> None:
        """Python's arithmetic agrees with the trace's only if this holds."""

    def on_shallow_copy(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Reports a detach that bypasses the dispatcher, as that of a factory's result does."""

    def while_guarding(self) -> contextlib.AbstractContextManager[object]:
        """A context around each evaluation of a condition on sizes, which can be slow."""


class _Sizes(_ShapeEnv):  # type: ignore[misc,valid-type]
    listener: Listener | None = None

    def evaluate_expr(self, expression: Expression, *args: Any, **kwargs: Any) -> Expression:
        if not self.listener:
            return super().evaluate_expr(expression, *args, **kwargs)
        with self.listener.while_guarding():
            try:
                return super().evaluate_expr(expression, *args, **kwargs)
            except _Undecided:
                return self.listener.decide(expression)

    def guard_or_defer_runtime_assert(
        self, condition: Expression, message: str, *args: Any, **kwargs: Any
    ) -> bool:
        before = self.num_deferred_runtime_asserts
        holds: bool = super().guard_or_defer_runtime_assert(condition, message, *args, **kwargs)
        if self.listener and self.num_deferred_runtime_asserts > before:
            self.listener.on_check(condition, message)
        return holds

    def _get_user_frame(self) -> types.FrameType | None:
        """Skips this file too. torch looks in the frame for an `assert`, which it assumes holds."""
        frame: types.FrameType | None = sys._getframe()
        while frame and (
            frame.f_code.co_filename == __file__
            or frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
        ):
            frame = frame.f_back
        return frame


class _Mode(_FakeTensorMode):  # type: ignore[misc,valid-type]
    shortcut: Callable[..., torch.Tensor] | None = None
    has_read_data = False

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.shortcut and op is not _DEVICE:
            return self.shortcut(*args)
        self.has_read_data |= any(tag in _READS_DATA for tag in op.tags)
        result = super().__torch_dispatch__(op, kinds, args, kwargs or {})
        if op is _DETACH and self.shape_env.listener:
            self.shape_env.listener.on_shallow_copy(args[0], result)
        if op is _BINCOUNT:  # An older torch gives it the type of the indices.
            return result.new_empty(result.shape, dtype=_type_of_bins(*args[1:2]))
        return result


def _type_of_bins(weights: torch.Tensor | None = None) -> torch.dtype:
    if weights is None:
        return torch.int64
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


class Fakes:
    """Makes the tensors of one trace, and knows what the trace has assumed about their sizes."""

    def __init__(self) -> None:
        self._sizes = _Sizes(trace_asserts=True)
        self.mode: Any = _Mode(
            shape_env=self._sizes, static_shapes=True, allow_non_fake_inputs=True
        )
        self.mode._allow_unsafe_data_ptr_access = False
        # `Precedents` caches results already, so torch's cache would cost more than it saves.
        self.mode.cache_enabled = False
        self._arithmetic = Arithmetic()
        self._free: dict[int, tuple[Any, Any]] = {}  # Sizes and strides, by position.
        self.has_met_data = False  # Whether any of its symbols stands for something in data.
        self._anchor = self.fixed((), (), torch.float32, torch.device("cpu")).requires_grad_()

    @contextlib.contextmanager
    def active(self, listener: Listener) -> Iterator[None]:
        outer, self._sizes.listener = self._sizes.listener, listener
        try:
            with self.mode, self._arithmetic.active(listener.on_arithmetic):
                yield
        finally:
            self._sizes.listener = outer

    def fixed(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with _without_fakes():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return _FakeTensor(self.mode, meta, device)  # type: ignore[no-any-return]

    def free(self, like: torch.Tensor, axes: Sequence[bool], position: int) -> torch.Tensor:
        """A fake of `like` with symbolic sizes on `axes`. Guards refer to it by `position`."""
        if position not in self._free:
            context = _SymbolicContext(dynamic_sizes=[_FREE if free else _FIXED for free in axes])
            self._free[position] = self._sizes.create_symbolic_sizes_strides_storage_offset(
                like, _Source(f"t{position}"), symbolic_context=context
            )[:2]
        return self.fixed(*self._free[position], like.dtype, like.device)

    def new(self, layout: "Layout") -> torch.Tensor:
        with _without_fakes(), without_python_dispatcher():
            memory = torch.empty([layout.capacity], dtype=layout.dtype, device="meta")
            meta = memory.as_strided(layout.shape, layout.strides, layout.offset)
        return _FakeTensor(self.mode, meta, layout.device)  # type: ignore[no-any-return]

    def as_result(self, fake: torch.Tensor) -> torch.Tensor:
        """Gives `fake` an autograd history, so that it needs a gradient and is not a leaf."""
        return self._through_autograd(lambda *_: fake, torch.Tensor.clone, self._anchor)

    def view(self, source: torch.Tensor, layout: "Layout") -> torch.Tensor:
        def make(*args: Any) -> Any:
            with _as_meta_tensors(self.mode):
                meta = torch.as_strided(*args)
            return _FakeTensor(self.mode, meta, layout.device)

        _ = source.grad_fn  # After a write, autograd makes the view again, with other operators.
        geometry = layout.shape, layout.strides, layout.offset
        return self._through_autograd(make, torch.as_strided, source, *geometry)

    def _through_autograd(
        self, make: Callable[..., torch.Tensor], op: Callable[..., torch.Tensor], *args: Any
    ) -> torch.Tensor:
        self.mode.shortcut = make
        try:
            with without_python_dispatcher():
                return op(*args)
        finally:
            self.mode.shortcut = None

    def run(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, bool, list[Expression]]:
        """Returns the operator's results, whether they depend on data, and any new symbols."""
        symbols = self._sizes.var_to_range
        before, self.mode.has_read_data = len(symbols), False
        results = op(*args, **kwargs)
        new = list(symbols)[before:] if len(symbols) > before else []
        self.has_met_data |= bool(new)
        return results, self.mode.has_read_data or bool(new), new

    def forget_contents(self) -> None:
        """Fake tensors remember their `item()` and `nonzero()` until their version changes."""
        self.mode.epoch += 1

    def assume(self, condition: Expression, message: str) -> None:
        self._sizes.guard_or_defer_runtime_assert(condition, message)

    def guards(self, arguments: Sequence[torch.Tensor]) -> list[str]:
        """All that was assumed about `arguments`, in Python, where they are `L['t0']` and so on.

        Not `produce_guards_expression`: it joins them with `and` and no parentheses, so one that
        holds an `or` makes the others void.
        """
        sources = [_Source(f"t{position}") for position in range(len(arguments))]
        return list(self._sizes.produce_guards(arguments, sources, ignore_static=False))

    def compile_guards(self, arguments: Sequence[torch.Tensor]) -> Callable[[Sequence[Any]], bool]:
        """A function that tells whether the guards on `arguments` hold for other tensors."""
        if not (guards := self.guards(arguments)):
            return lambda _: True
        code = compile(" and ".join(f"({guard})" for guard in guards), "<shape guard>", "eval")
        return lambda tensors: bool(_ShapeEnv.evaluate_guards_expression(None, code, tensors))


class Layout:
    """A fake tensor's metadata, without its identity or its autograd history."""

    def __init__(self, fake: torch.Tensor) -> None:
        self.shape, self.strides, self.offset = fake.shape, fake.stride(), fake.storage_offset()
        self.dtype, self.device = fake.dtype, fake.device
        self._bytes = fake.untyped_storage().nbytes()

    @functools.cached_property
    def capacity(self) -> Any:
        return self._bytes // self.dtype.itemsize


def has_known_contents(fake: Any) -> bool:
    return fake.constant is not None


def added_attributes(fake: Any) -> dict[str, Any]:
    """The Python attributes that forward has set on a fake tensor."""
    with _without_fakes():
        blank = _FakeTensor(fake.fake_mode, torch.empty(0, device="meta"), torch.device("cpu"))
    return {name: value for name, value in vars(fake).items() if name not in vars(blank)}


def as_if_compiling() -> contextlib.AbstractContextManager[object]:
    """Makes `torch.compiler.is_compiling()` true, so that libraries skip their checks on data.

    The flag for exporting stays off, since it makes libraries take slower code that rounds
    differently.
    """
    return _thread_flags(_COMPILING) if _thread_flags else _FLAG


@functools.cache
def _without_dynamo() -> SharedPatch:
    """Not `set_stance`, which raises under a compiled function."""
    return SharedPatch(torch._dynamo.eval_frame, _stance=_Stance("force_eager"))


@contextlib.contextmanager
def without_backends() -> Iterator[None]:
    """Stops torch from choosing kernels by a tensor's size, and runs compiled functions eagerly."""
    with _without_dynamo(), contextlib.ExitStack() as stack:
        for is_enabled, enable in _BACKEND_SWITCHES:
            stack.callback(enable, is_enabled())
            enable(False)
        yield


def forget_traces() -> None:
    """Caches on ShapeEnv's methods would keep a finished trace alive."""
    for method in vars(_ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def is_data_dependence(error: BaseException) -> bool:
    return isinstance(error, (_Undecided, _Unknowable))


# This code runs when the trace asks for the value of a symbol that depends on data.
DATA_DEPENDENCE_CODE: types.CodeType = _Undecided.__init__.__code__
