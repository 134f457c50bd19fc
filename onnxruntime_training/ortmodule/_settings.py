"""A wrapper's settings, from its arguments and from the environment."""

import dataclasses
from collections.abc import Iterable, Sequence

from .._capture.selection import Selection, checked_selection
from .._environment import checked, with_providers
from . import _env_vars as env_vars
from ._budget import MemoryLevel
from ._fallback import _FallbackPolicy, policy_for
from ._options import DebugOptions

_MEMORY_LEVELS = {"0": None, "1": MemoryLevel.MODERATE, "2": MemoryLevel.LEAST}


@dataclasses.dataclass(frozen=True)
class Settings:
    options: DebugOptions
    policy: _FallbackPolicy
    memory: int | MemoryLevel | None  # A number is a budget in bytes.
    providers: Sequence[str] | None
    # Settings that an earlier release pickled may lack these, and then read the defaults.
    is_dynamic: bool = True
    training_outputs: Selection | None = None

    @classmethod
    def of(
        cls,
        debug_options: DebugOptions | None = None,
        *,
        providers: Sequence[str] | None = None,
        fallback: str = "warn",
        memory_budget: int | None = None,
        dynamic: bool = True,
    ) -> "Settings":
        """Checks ORTModule's arguments."""
        if not isinstance(debug_options, DebugOptions | None):
            raise TypeError(f"debug_options must be a DebugOptions, not {debug_options!r}")
        if fallback not in ("warn", "error"):
            raise ValueError(f'fallback must be "warn" or "error", not {fallback!r}')
        if memory_budget is not None and not 1 <= memory_budget < 2**63:
            raise ValueError(f"memory_budget must be a number of bytes, not {memory_budget!r}")
        if not isinstance(dynamic, bool):
            raise TypeError(f"dynamic must be True or False, not {dynamic!r}")
        with_providers(providers)  # An absent device is an error now, and never a fallback.
        env_vars.warn_of_the_rest()
        level = env_vars.choice("MEMORY_OPT_LEVEL", _MEMORY_LEVELS, None)
        memory = int(memory_budget) if memory_budget else level
        policy = policy_for(is_strict=fallback == "error")
        return cls(debug_options or DebugOptions(), policy, memory, checked(providers), dynamic)

    def keeping(self, training_outputs: Iterable[str | int] | None) -> "Settings":
        """Apart from `of`, whose arguments are also torch.compile's options for each graph."""
        return dataclasses.replace(self, training_outputs=checked_selection(training_outputs))

    def for_part(self, name: str) -> "Settings":
        prefix = f"{self.options.onnx_prefix}_{name}"
        return dataclasses.replace(
            self,
            options=dataclasses.replace(self.options, onnx_prefix=prefix),
            memory=None if isinstance(self.memory, int) else self.memory,
        )
