"""The seconds in `report`, `profile`, and our kernels in torch's profiler."""

import json

import pytest
import torch
from harness import Lambda, strict, variable
from torch import nn

from onnxruntime_training import ORTModule, profile, report


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 2)))


def step(module, rows=3):
    module(variable(rows, 4)).sum().backward()


def test_report_has_the_seconds_of_captures_and_of_both_passes():
    module = strict(network())
    assert (report(module).capture_seconds, report(module).step_seconds) == (0, 0)
    loss = module(variable(3, 4)).sum()
    after_forward = report(module)
    loss.backward()
    assert report(module).step_seconds > after_forward.step_seconds > 0
    step(module, 5)
    assert report(module).capture_seconds == after_forward.capture_seconds > 0


def test_profile_has_what_ran_inside_it_by_operator_and_by_layer(tmp_path):
    module = strict(network())
    step(module)
    with profile(module) as recorded:
        step(module, 5)
    step(module)
    operators, layers = recorded.by_operator(), recorded.by_layer()
    assert {"0", "1.0", "1.1"} <= layers.keys()
    assert sum(layers.values()) == pytest.approx(sum(operators.values()))
    assert list(operators.values()) == sorted(operators.values(), reverse=True)
    assert "  MatMul\n" in f"{recorded}\n"

    recorded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    products = [event["args"]["layer"] for event in events if event["name"] == "MatMul"]
    assert products == ["0", "1.1", "1.1", "1.1", "0", "0"]


def test_profile_takes_in_pieces_and_says_if_nothing_ran():
    module = ORTModule(Lambda(lambda m, x: (x.detach().numpy(), m.net(x))[1], net=network()))
    with profile(module) as recorded:
        assert str(recorded) == "No call ran in the runtime."
        with pytest.warns(UserWarning, match="in pieces"):
            step(module)
    assert "MatMul" in recorded.by_operator()
    assert report(module).step_seconds > 0


def test_kernels_show_in_torchs_profiler():
    module = strict(network())
    step(module)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        step(module, 5)
    assert {event.key: event.count for event in seen.key_averages()}["ortt::MatMul"] == 6
