"""FusedAdam against torch's optimizers, and against the formula of transformers' AdamW."""

import copy

import pytest
import torch
from torch import nn

from onnxruntime_training.optim import AdamWMode, FusedAdam


def parameters(dtype=torch.float32):
    values = [torch.randn(5, 70), torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)]
    values += [torch.randn(6, 8)[:, ::2], torch.randn(()), torch.randn(0, 3), torch.randn(300, 300)]
    return [nn.Parameter(value.to(dtype)) for value in values]


def step_both(ours, theirs):
    for mine, other in zip(*(o.param_groups[0]["params"] for o in (ours, theirs)), strict=True):
        mine.grad = torch.randn(mine.shape).to(mine.dtype)
        other.grad = mine.grad.to(other.dtype, copy=True)
    ours.step()
    theirs.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("mode", "reference"),
    [
        (AdamWMode.ADAMW_TORCH, torch.optim.AdamW),
        (AdamWMode.ADAM_L2_REGULARIZATION, torch.optim.Adam),
    ],
)
def test_matches_torch(mode, reference, dtype):
    mine = parameters(dtype)
    others = copy.deepcopy(mine)
    options = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
    ours, theirs = FusedAdam(mine, adam_w_mode=mode, **options), reference(others, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
    for _ in range(4):
        step_both(ours, theirs)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(mine, others)
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(ours.state[mine[0]][name], theirs.state[others[0]][name])


@pytest.mark.parametrize("corrects", [True, False])
def test_default_mode(corrects):
    weight = nn.Parameter(torch.tensor([1.0], dtype=torch.float64))
    weight.grad = torch.full_like(weight, 2)
    FusedAdam([weight], 0.1, corrects, (0.5, 0.75), eps=1, weight_decay=0.5).step()
    # The mean is 1 and so is the mean square. The correction is sqrt(0.25) / 0.5, which is 1 too.
    assert weight.item() == pytest.approx((1 - 0.1 * 1 / (1 + 1)) * (1 - 0.1 * 0.5))
    optimizer = FusedAdam([weight], 0.1, corrects, (0.5, 0.0), eps=0)
    before = weight.item()
    optimizer.step()
    assert before - weight.item() == pytest.approx(0.1 if corrects else 0.05)


def test_half_parameters_keep_float32_moments_through_a_state_dict():
    mine = parameters(torch.bfloat16)
    wide = [nn.Parameter(p.detach().float()) for p in mine]
    ours, theirs = FusedAdam(mine, 0.1), FusedAdam(wide, 0.1)
    step_both(ours, theirs)
    torch.testing.assert_close(mine, [p.bfloat16() for p in wide], rtol=0, atol=0)
    resumed = FusedAdam(copy.deepcopy(mine))
    resumed.load_state_dict(ours.state_dict())
    step_both(ours, resumed)
    torch.testing.assert_close(resumed.param_groups[0]["params"], mine, rtol=0, atol=0)


def test_step_is_seen_by_autograd_and_skips_what_has_no_gradient():
    used, idle = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = FusedAdam([used, idle], weight_decay=0.5)
    loss = (used * used).sum()
    assert optimizer.step(lambda: loss.backward(retain_graph=True) or 7) == 7
    assert (idle == 1).all()
    assert idle not in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.zero_grad(set_to_none=False)
    assert used.grad is None
    used.grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="dense"):
        optimizer.step()
    elsewhere = nn.Parameter(torch.ones(3, device="meta"))
    elsewhere.grad = torch.ones_like(elsewhere)
    with pytest.raises(RuntimeError, match="not on meta"):
        FusedAdam([elsewhere]).step()
