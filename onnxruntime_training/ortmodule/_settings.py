"""All that a wrapper was asked for, by its arguments and by the environment."""

import dataclasses
from collections.abc import Sequence

from . import _variables as variables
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

    @classmethod
    def of(
        cls,
        options: DebugOptions,
        is_strict: bool,
        memory_budget: int | None,
        providers: Sequence[str] | None,
    ) -> "Settings":
        level = variables.choice("MEMORY_OPT_LEVEL", _MEMORY_LEVELS, None)
        return cls(options, policy_for(is_strict), memory_budget or level, providers)

    def for_piece(self, number: int) -> "Settings":
        prefix = f"{self.options.onnx_prefix}_piece{number}"
        return dataclasses.replace(
            self,
            options=dataclasses.replace(self.options, onnx_prefix=prefix),
            memory=None if isinstance(self.memory, int) else self.memory,
        )
