"""What a module has done since it was wrapped."""

import dataclasses


@dataclasses.dataclass
class Report:
    """Counts since wrapping, where a call is one forward; and the nodes of the graphs last run.

    A call runs as one graph (`runtime_calls`), as `pieces` graphs with Python between them
    (`piecewise_calls`), or in eager PyTorch (`fallback_calls`). `fallback_reasons` explains the
    last two. `deferred_calls` ran eagerly too, but only because a capture would not yet have paid.
    """

    captures: int = 0
    runtime_calls: int = 0
    fallback_calls: int = 0
    fallback_reasons: list[str] = dataclasses.field(default_factory=list)
    python_ops: dict[str, int] = dataclasses.field(default_factory=dict)
    aten_ops: dict[str, int] = dataclasses.field(default_factory=dict)
    nodes_by_provider: dict[str, int] = dataclasses.field(default_factory=dict)
    piecewise_calls: int = 0
    pieces: int = 0
    copies: int = 0  # Between the host and the device.
    deferred_calls: int = 0
    capture_seconds: float = dataclasses.field(default=0.0, compare=False)
    # In the graphs, forward and backward. On a GPU it is the host's time.
    step_seconds: float = dataclasses.field(default=0.0, compare=False)

    def __str__(self) -> str:
        in_pieces = [("calls in pieces", self.piecewise_calls), ("pieces", self.pieces)]
        rows = [
            ("captures", self.captures),
            ("calls in the runtime", self.runtime_calls),
            *(in_pieces if self.piecewise_calls else []),
            ("calls in eager PyTorch", self.fallback_calls),
            *(
                [("further eager calls, deferred", self.deferred_calls)]
                if self.deferred_calls
                else []
            ),
            ("seconds capturing", f"{self.capture_seconds:.2f}"),
            ("seconds in the runtime", f"{self.step_seconds:.2f}"),
            *((f"nodes on {name}", count) for name, count in self.nodes_by_provider.items()),
            *([("copies to and from the device", self.copies)] if self.copies else []),
            *((f"PythonOp {name}", count) for name, count in self.python_ops.items()),
            *((f"ATen {name}", count) for name, count in self.aten_ops.items()),
        ]
        width = max(len(label) for label, _ in rows)
        lines = [f"{label:<{width}}  {count:>7}" for label, count in rows]
        return "\n".join([*lines, *(f"not one graph: {cause}" for cause in self.fallback_reasons)])
