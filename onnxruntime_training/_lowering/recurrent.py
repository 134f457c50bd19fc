"""GRU and LSTM layers, over sequences that are equally long or padded."""

import dataclasses

import torch

from .creation import dropout
from .graph import Value
from .network import affine
from .table import Call, lowers


@dataclasses.dataclass
class _Direction:
    """The weights of one direction of one recurrent layer."""

    input_weight: Value
    state_weight: Value
    input_bias: Value | None = None
    state_bias: Value | None = None

    def scan(self, cell: str, x: Value, initial: list[Value]) -> list[Value]:
        """The history of each state over all steps, starting with its initial value."""
        graph = x.graph
        bias = self.input_bias
        if cell == "gru":
            state_bias = (
                graph.full([self.state_weight.size(0)], 0, x.dtype)
                if self.state_bias is None
                else self.state_bias
            )
            inputs = [affine(x, self.input_weight, bias), self.state_weight, *initial, state_bias]
            return graph.ops("ortt::GruScan", inputs, [x.dtype] * 2)[:1]
        if bias is not None and self.state_bias is not None:
            bias = bias + self.state_bias
        inputs = [affine(x, self.input_weight, bias), self.state_weight, *initial]
        return graph.ops("ortt::LstmScan", inputs, [x.dtype] * 3)[:2]


class _Steps:
    """The first axis of [steps, batch, features], where a sequence may end before the last step."""

    def __init__(self, x: Value, lengths: Value | None) -> None:
        self._lengths = lengths
        if lengths is not None:
            self._count = lengths.size(0)
            self._step = x.graph.arange(x.shape().apply("Gather", x.graph.tensor(0, torch.int64)))

    def reversed(self, x: Value) -> Value:
        """Reverses each sequence, and leaves its padding at the end."""
        if self._lengths is None:
            return x.flip(0)
        step = self._step.unsqueeze(1)
        return self._at(x, (step < self._lengths).where(self._lengths - 1 - step, step))

    def last(self, states: Value) -> Value:
        """Each sequence's final state. `states` begins with the initial state."""
        if self._lengths is None:
            return states.slice(0, -1)
        return self._at(states, self._lengths.unsqueeze(0))

    def _at(self, x: Value, steps: Value) -> Value:
        rows = steps * self._count + x.graph.arange(self._count)
        return x.apply("Flatten", axis=2).apply("Gather", rows)


@lowers("ortt::recurrent")
def _recurrent(
    c: Call,
    cell: str,
    x: Value,
    lengths: Value | None,
    initial: list[Value],
    weights: list[Value],
    has_biases: bool,
    layers: int,
    ratio: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Value]:
    stride = 4 if has_biases else 2
    directions = (_Direction(*weights[i : i + stride]) for i in range(0, len(weights), stride))
    x = x.permute([1, 0, 2]) if is_batch_first else x
    steps = _Steps(x, lengths)
    finals: list[list[Value]] = []
    for layer in range(layers):
        x = dropout(c, x, ratio, is_training and layer > 0)
        halves = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            start = [state.slice(0, len(finals), len(finals) + 1).squeeze(0) for state in initial]
            states = next(directions).scan(cell, steps.reversed(x) if is_reversed else x, start)
            finals.append([steps.last(state) for state in states])
            outputs = states[0].slice(0, 1)
            halves.append(steps.reversed(outputs) if is_reversed else outputs)
        x = c.graph.concat(halves, 2)
    stacked = [c.graph.concat(parts, 0) for parts in zip(*finals, strict=True)]
    return [x.permute([1, 0, 2]) if is_batch_first else x, *stacked]
