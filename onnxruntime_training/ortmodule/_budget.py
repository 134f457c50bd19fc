"""Chooses, for each call's shapes, a form of the program that fits the memory budget."""

import enum
from typing import Any

import torch

from .. import _C
from .. import _torch_private as private
from .._element_types import carried
from .._lowering import Lowered
from ._bridge import Executable
from ._devices import DeviceContext as Site


class Budget:
    def __init__(self, lowered: Lowered, site: Site, budget: int) -> None:
        self._lowered = lowered
        self._site = site
        self._forms = _C.Budget(
            lowered.model.SerializeToString(), lowered.trainable, site.environment(), budget
        )
        self._executables: dict[_C.Program, Executable] = {}

    def fit(self, inputs: list[torch.Tensor]) -> Executable:
        program = self._site.run(self._forms.fit, self._capsules(inputs), torch.get_num_threads())
        if program not in self._executables:
            self._executables[program] = Executable(self._lowered, self._site, program)
        return self._executables[program]

    def least(self, inputs: list[torch.Tensor]) -> int:
        return self._site.run(self._forms.least, self._capsules(inputs), torch.get_num_threads())

    def _capsules(self, inputs: list[torch.Tensor]) -> list[Any]:
        seed = [torch.zeros((), dtype=torch.int64, device="cpu")] * self._lowered.takes_seed
        return [private.to_capsule(carried(tensor)) for tensor in (*inputs, *seed)]


class MemoryLevel(enum.Enum):
    """A budget as a multiple of the least that a step can take."""

    MODERATE = 1.25
    LEAST = 1.0

    def fit(self, lowered: Lowered, site: Site, inputs: list[torch.Tensor]) -> Executable:
        """A form that is chosen for these shapes, and that serves any."""
        least = Budget(lowered, site, 1).least(inputs)
        return Budget(lowered, site, int(least * self.value)).fit(inputs)
