"""FusedAdam on CUDA parameters, against torch's optimizers: on a card, or on the stand-in."""

import copy

import pytest
import stand_in
import torch
from torch import nn

from onnxruntime_training.optim import AdamWMode, FusedAdam

pytestmark = pytest.mark.cuda_tensors

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}


def values(dtype=torch.float32):
    found = [torch.randn(5, 70), torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)]
    return [value.to(dtype) for value in (*found, torch.randn(()), torch.randn(0, 3))]


def parameters_of(optimizer):
    return optimizer.param_groups[0]["params"]


def step_both(ours, theirs):
    for mine, other in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        gradient = torch.randn(mine.shape).to(mine.dtype)
        mine.grad, other.grad = gradient.to(mine, copy=True), gradient.to(other, copy=True)
    ours.step()
    theirs.step()


def assert_same_parameters(ours, theirs, **tolerances):
    torch.testing.assert_close(
        parameters_of(ours), parameters_of(theirs), check_device=False, **tolerances
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("mode", "reference"),
    [
        (AdamWMode.ADAMW_TORCH, torch.optim.AdamW),
        (AdamWMode.ADAM_L2_REGULARIZATION, torch.optim.Adam),
    ],
)
def test_group_on_both_devices_matches_torch(mode, reference, dtype):
    start = values(dtype)
    mine = [nn.Parameter(value.cuda()) for value in start]
    mine += [nn.Parameter(torch.randn(6, 8, dtype=dtype).cuda()[:, ::2])]
    mine[1:1] = map(nn.Parameter, start)
    ours = FusedAdam(mine, adam_w_mode=mode, **OPTIONS)
    theirs = reference([nn.Parameter(p.detach().to("cpu", copy=True)) for p in mine], **OPTIONS)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
    for _ in range(4):
        step_both(ours, theirs)
        for schedule in schedules:
            schedule.step()
    assert_same_parameters(ours, theirs)
    for p, other in zip(mine, parameters_of(theirs), strict=True):
        for name, moment in ours.state[p].items():
            torch.testing.assert_close(moment, theirs.state[other][name].to(p.device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_are_updated_in_float32(dtype):
    start = values(dtype)
    ours = FusedAdam(
        [nn.Parameter(value.cuda()) for value in start],
        adam_w_mode=AdamWMode.ADAMW_TORCH,
        **OPTIONS,
    )
    theirs = torch.optim.AdamW([nn.Parameter(value.float()) for value in start], **OPTIONS)
    for _ in range(3):
        step_both(ours, theirs)
        for mine, wide in zip(parameters_of(ours), parameters_of(theirs), strict=True):
            torch.testing.assert_close(mine.cpu(), wide.to(dtype))
            for name, moment in ours.state[mine].items():
                torch.testing.assert_close(moment.cpu(), theirs.state[wide][name])
            wide.data.copy_(mine)


def test_state_dict_goes_to_the_parameters_device():
    start = values(torch.bfloat16)
    on_cpu = FusedAdam(map(nn.Parameter, start), 0.1)
    step_both(on_cpu, copy.deepcopy(on_cpu))
    ours = FusedAdam([nn.Parameter(p.detach().cuda()) for p in parameters_of(on_cpu)])
    ours.load_state_dict(on_cpu.state_dict())
    moments = [moment for state in ours.state.values() for moment in state.values()]
    assert {(moment.is_cuda, moment.dtype) for moment in moments} == {(True, torch.float32)}
    step_both(ours, on_cpu)
    assert_same_parameters(ours, on_cpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_step_is_in_place_on_the_current_stream_and_does_not_wait(dtype):
    start = [torch.randn(300, 300).to(dtype), *values(dtype)]
    ours = FusedAdam([nn.Parameter(value.cuda()) for value in start])
    theirs = FusedAdam(map(nn.Parameter, start))
    step_both(ours, theirs)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert not stand_in.IS_ACTIVE or not stand_in.used_only(side)
        torch.cuda._sleep(1 << 30)
        busy = side.record_event()
        ours.step()
        assert not busy.query()
        assert not stand_in.IS_ACTIVE or stand_in.used_only(side)
    assert torch.cuda.max_memory_allocated() - before < start[0].nbytes / 8
    side.synchronize()
    theirs.step()
    assert_same_parameters(ours, theirs)


def test_cuda_graph_cannot_capture_a_step():
    weight = nn.Parameter(torch.ones(3).cuda())
    weight.grad = torch.ones_like(weight)
    optimizer = FusedAdam([weight])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="each replay"):
        optimizer.step()
    assert "step" not in optimizer.param_groups[0]
