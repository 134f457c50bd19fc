"""The wrapper, which looks like its module in everything but how forward runs."""

import contextlib
import inspect
import os
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from .. import _torch_private as private
from .._capture.selection import select
from .._errors import ORTModuleTorchModelException
from .._export import export
from ._options import DebugOptions
from ._profile import Profile
from ._report import Report
from ._runner import ModuleRunner
from ._settings import Settings

_OWN = "_ortt_runner"
# These are set on the wrapper and not on the module, since they wrap the call. Accelerate keeps the
# forward that it replaces in `_original_forward`.
_CALLS = ("forward", "_original_forward", private.COMPILED_CALL)
_HIDING = ("module", "export")


def _delegated(name: str) -> Callable[..., Any]:
    def method(self: "ORTModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    method.__name__ = name
    return method


class _Forward:
    """Gives the wrapper's forward the module's signature, which libraries inspect."""

    def __get__(self, wrapper: "ORTModule | None", _owner: type) -> Callable[..., Any]:
        if wrapper is None:
            return ORTModule._ortt_forward

        def forward(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
            return self._ortt_forward(*args, **kwargs)

        # Not functools.wraps: Accelerate would follow `__wrapped__`, and bind what it found.
        original = wrapper.module.forward
        forward.__doc__ = original.__doc__
        if not torch.compiler.is_dynamo_compiling():
            with contextlib.suppress(ValueError):  # A built-in may have no signature.
                signature = inspect.signature(original)
                first = inspect.Parameter("_wrapper", inspect.Parameter.POSITIONAL_ONLY)
                parameters = [first, *signature.parameters.values()]
                vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        return types.MethodType(forward, wrapper)


class ORTModule(nn.Module):
    """Runs `module`'s forward and backward in the runtime, on the module's own parameters.

    It has the module's attributes and methods, and passes for an instance of the module's class.

    Args:
        module: The model. It stays usable, and shares all its state with the wrapper.
        debug_options: Aids for seeing what a capture does.
        providers: Names in order of preference, from "cuda", "opencl" and "cpu". The CPU takes
            whatever is left. None follows the tensors.
        fallback: What a call that cannot be captured does. "warn" runs it in pieces, or else in
            eager PyTorch, and says why, once; "error" raises a RuntimeError.
        memory_budget: The bytes that forward and backward may take beyond the parameters and the
            inputs, gradients included. Saved tensors are recomputed until they fit. A call that
            cannot fit raises, and says the least that it can take.
        dynamic: Whether one capture may serve many sizes. With False, each new shape is captured.
        training_outputs: The keys or positions of the results that a call in training mode must
            compute, such as ["loss"]. The others are None, and a capture leaves out the work that
            only they need. In evaluation mode, or with None, every result is returned.

    Attributes:
        module: The wrapped module itself.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        debug_options: DebugOptions | None = None,
        *,
        providers: Sequence[str] | None = None,
        fallback: Literal["warn", "error"] = "warn",
        memory_budget: int | None = None,
        dynamic: bool = True,
        training_outputs: Sequence[str | int] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not a {type(module).__name__}")
        settings = Settings.of(
            debug_options,
            providers=providers,
            fallback=fallback,
            memory_budget=memory_budget,
            dynamic=dynamic,
        ).keeping(training_outputs)
        super().__init__()
        del vars(self)["training"]
        vars(self).update(
            {
                name: value
                for name, value in vars(module).items()
                if name in private.SHARED_MODULE_STATE
            }
        )
        vars(self)["module"] = module
        vars(self)[_OWN] = ModuleRunner(module, settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # torch's call would run the global hooks here, as well as on the module itself.
        if private.has_call_hooks(self):
            return super().__call__(*args, **kwargs)
        is_plain = type(self) is ORTModule and "forward" not in self.__dict__
        return (self._ortt_forward if is_plain else self.forward)(*args, **kwargs)

    forward: Any = _Forward()

    def _ortt_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        runner = getattr(self, _OWN)  # As an attribute, so that a parent's capture guards it.
        selection = runner.settings.training_outputs
        if selection and not self.module.training:
            selection = None
        # Inside a parent's capture or torch.compile, this module becomes part of the outer graph.
        if torch.compiler.is_dynamo_compiling() or private.interception.handler is not None:
            result = self.module(*args, **kwargs)
        else:
            result = runner(args, kwargs, selection)
        # Every path ends here, so the result looks the same however the call ran.
        return select(result, selection) if selection else result

    def export(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes forward, backward and the weights as one model, for `Trainer` and `ortt train`.

        `args` and `kwargs` are those of an example call. Its tensors become inputs that are named
        after forward's parameters, and everything else is fixed. The weights keep their
        `state_dict` names.
        """
        if private.has_call_hooks(self):
            raise RuntimeError("the wrapper's hooks cannot be exported; register them on .module")
        export(self.module, Path(path), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying and pickling must not find the module's own special methods.
        if _OWN not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        module = self.module
        value = getattr(module, name)
        # Methods are rebound to the wrapper, so that `self(x)` in one such as Lightning's
        # training_step runs in the runtime. `generate` is not, since it changes its cache on every
        # call. Nor is any method of a module that has attributes which the wrapper's own would
        # hide.
        is_method = isinstance(value, types.MethodType) and value.__self__ is module
        if is_method and name != "generate" and not any(hasattr(module, n) for n in _HIDING):
            return types.MethodType(value.__func__, self)
        return value

    @property
    def __class__(self) -> type:
        """Libraries ask `isinstance`, and read the class's name, to decide how to treat a model."""
        return self.module.__class__ if _OWN in vars(self) else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self.module.__class__ = kind

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        # The default would read `__class__`, and rebuild the module's class in place of the
        # wrapper.
        return _blank, (type(self),), self.__getstate__()  # type: ignore[no-untyped-call]

    def named_modules(self, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """The wrapper takes the module's place, since FSDP looks for its state on the wrapper."""
        for name, member in self.module.named_modules(*args, **kwargs):
            yield name, self if member is self.module else member

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module":
            raise AttributeError("an ORTModule's module cannot be replaced; wrap the new one")
        if name == "forward" and _is_rebound(value, self):  # The module switches its own forward.
            self.module.forward = types.MethodType(value.__func__, self.module)
        elif _OWN not in vars(self) or name in vars(self) or name in _CALLS:
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _CALLS and name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.module)})

    def __repr__(self) -> str:
        return f"ORTModule({self.module!r})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload,no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    __setitem__ = _delegated("__setitem__")


# A module may override any of these.
for _name in (
    *("train", "eval", "apply", "requires_grad_", "zero_grad", "state_dict", "load_state_dict"),
    *("parameters", "named_parameters", "buffers", "named_buffers", "get_submodule"),
    *("to", "to_empty", "cpu", "cuda", "type", "float", "double", "half", "bfloat16"),
):
    setattr(ORTModule, _name, _delegated(_name))


def _refuse_replication(_wrapper: ORTModule) -> NoReturn:
    raise ORTModuleTorchModelException(
        "ORTModule does not support DataParallel. Use DistributedDataParallel."
    )


private.override_module_methods(ORTModule, delegated=_delegated, replicate=_refuse_replication)


def _is_rebound(value: object, wrapper: ORTModule) -> bool:
    """Whether this is a method of the module's class, with the wrapper as its `self`."""
    if not isinstance(value, types.MethodType) or value.__self__ is not wrapper:
        return False
    return getattr(type(wrapper.module), value.__name__, None) is value.__func__


def _blank(kind: type[ORTModule]) -> ORTModule:
    return kind.__new__(kind)


def runner_of(module: ORTModule) -> ModuleRunner:
    if not isinstance(module, ORTModule):
        raise TypeError(f"expected an ORTModule, not a {type(module).__name__}")
    runner: ModuleRunner = vars(module)[_OWN]
    return runner


def report(ort_module: ORTModule) -> Report:
    """What the module has done since it was wrapped. Printing the result gives a table."""
    return runner_of(ort_module).report()


@contextlib.contextmanager
def profile(ort_module: ORTModule) -> Iterator[Profile]:
    """Times each kernel that the module runs inside the block. Printing the value gives tables."""
    open_profiles = runner_of(ort_module).meter.profiles
    open_profiles.append(recorded := Profile())
    try:
        yield recorded
    finally:
        open_profiles.remove(recorded)
