"""Random modules agree with eager. `hunt.py` tries more seeds."""

import pytest
import torch
from hunt import Difference, compare, hunt, shrink
from programs import Call, Program

from onnxruntime_training._lowering.table import RULES


@pytest.mark.parametrize("first", range(0, 80, 10))
def test_seeds(first):
    outcomes = [outcome for seed in range(first, first + 10) for outcome in hunt(seed)]
    assert outcomes.count("same") >= 0.75 * len(outcomes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_wrong_gradient_is_found_and_shrunk(precision, monkeypatch):
    error = 50 * torch.finfo(getattr(torch, precision)).eps
    wrong = lambda c, x: x.apply("Sin").apply("ortt::WithGradientOf", x.apply("Sin") * (1 + error))
    monkeypatch.setitem(RULES, "sin", wrong)
    lines = ("v0 = y.tanh()", "v1 = x.sin()", "v2 = v0 * 2")
    calls = tuple(Call(rows, 5, 4, precision, "dense", 1, 0) for rows in (2, 3))
    program = Program(lines, ("v1", "v2"), ("v1", "v2"), calls)
    with pytest.raises(Difference, match="gradient 0 differs") as caught:
        compare(program)
    least = shrink(program, caught.value)
    assert ("sin" in least, "tanh" in least, least.count("Call(")) == (True, False, 1)
