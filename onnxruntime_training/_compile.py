"""The backend of `torch.compile(model, backend="ortt")`, which torch finds by its entry point."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ._torch_private import dynamo
from .ortmodule._pieces import PiecewiseRunner, backend
from .ortmodule._runner import ModuleRunner
from .ortmodule._settings import Settings

_NUMBERS = itertools.count(1)


def ortt(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are ORTModule's keyword arguments, and apply to each graph."""
    if mode is not None:
        raise ValueError(f'the backend "ortt" has no modes, so mode cannot be {mode!r}')
    if options and options.get("memory_budget"):
        raise ValueError("a memory budget needs one whole graph, so use ORTModule for it")
    if not dynamo.is_usable():
        warnings.warn(
            f'the backend "ortt" runs eagerly with torch {torch.__version__}', stacklevel=1
        )
        return graph.forward
    pieces = PiecewiseRunner(
        ModuleRunner, Settings.of(**options or {}).for_part(f"graph{next(_NUMBERS)}")
    )
    return backend(lambda: pieces, graph, examples)
