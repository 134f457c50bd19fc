"""Runs Python that cannot be captured whole: Dynamo finds its graphs, and each is captured."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import fx, nn

from .._torch_private import dynamo
from ._heuristics import Allowance
from ._report import Report
from ._settings import Settings
from ._split import Function, GraphPiece, split


class PieceRunner(Protocol):
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def report(self) -> Report: ...


class PiecewiseRunner:
    """The captures of the pieces of one module, or of one graph from torch.compile."""

    def __init__(
        self, make_runner: Callable[[GraphPiece, Settings], PieceRunner], settings: Settings
    ) -> None:
        self._settings = settings
        self._make_runner = make_runner
        self._runners: dict[GraphPiece, PieceRunner] = {}
        self._latest: set[PieceRunner] = set()
        self._compiled: Function | None = None

    def run(self, piece: GraphPiece, inputs: Sequence[Any]) -> Any:
        if piece not in self._runners:
            settings = self._settings.for_part(f"piece{len(self._runners) + 1}")
            self._runners[piece] = self._make_runner(piece, settings)
        runner = self._runners[piece]
        self._latest.add(runner)
        return runner(piece.arguments(inputs), {})

    def call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], allowance: Allowance
    ) -> Any:
        if self._compiled is None:
            # Dynamo keeps its graphs as long as the code lives, and must not keep our captures.
            weak_backend = functools.partial(backend, weakref.ref(self))
            self._compiled = dynamo.compile_faithfully(module, weak_backend, allowance)
        self._latest = set()
        return self._compiled(*args, **kwargs)

    @property
    def has_run(self) -> bool:
        """Whether the latest call met any piece."""
        return bool(self._latest)

    def add_to(self, report: Report, *, with_nodes: bool) -> None:
        for runner in list(self._runners.values()):
            part = runner.report()
            report.captures += part.captures
            known = report.fallback_reasons
            known += [cause for cause in part.fallback_reasons if cause not in known]
            if with_nodes and runner in self._latest and part.runtime_calls:
                report.pieces += 1
                report.copies += part.copies
                _add(report.aten_ops, part.aten_ops)
                _add(report.nodes_by_provider, part.nodes_by_provider)


def _add(totals: dict[str, int], counts: dict[str, int]) -> None:
    totals.update({name: totals.get(name, 0) + count for name, count in counts.items()})


def backend(owner: Callable[[], Any], graph: fx.GraphModule, _examples: Sequence[Any]) -> Function:
    """The backend that Dynamo calls. `owner` returns the runner that keeps the captures."""

    def checkpoint(block: Function, *operands: Any) -> Any:
        """Not Dynamo's checkpoint, which relies on the compiler to repeat the random draws."""
        until_backward = owner()
        return torch.utils.checkpoint.checkpoint(
            lambda *values, _kept=until_backward: block(*values), *operands, use_reentrant=False
        )

    return split(graph, lambda piece, inputs: owner().run(piece, inputs), checkpoint)
