"""torch's convolutions and fused attention as steps of a plan.

On the CPU these are torch's real kernels. On the stand-in for a card they take the CUDA forms.
"""

import copy

import providers
import pytest
import torch
from harness import Lambda, NearTwins, Twins, stateless, strict, variable, weight
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import _torch_kernels, profile, report

attend = F.scaled_dot_product_attention


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def device(request, monkeypatch):
    monkeypatch.setattr(_torch_kernels, "DEVICE_TYPES", {request.param})
    monkeypatch.setattr(providers, "device", request.param)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def borrowed(twins, *inputs):
    """Takes a step beside eager, and returns the descriptions of the steps that torch ran."""
    with profile(twins.ours) as recorded:
        twins.step(*inputs)
    assert not twins.report.aten_ops
    return [e.description for e in recorded._events if "using torch" in e.description]


CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(4, 6, 3), 2),
    "pointwise": (lambda: nn.Conv2d(4, 1, 1, bias=False), 2),
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), (3, 2), (1, 0), (1, 2), groups=2), 2),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), 2),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), 2),
    "one axis": (lambda: nn.Conv1d(4, 3, 3, 2), 1),
    "three axes": (lambda: nn.Conv3d(4, 3, 2, (1, 2, 3)), 3),
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    make, axes = CONVOLUTIONS[name]
    twins = NearTwins(nn.Sequential(make(), nn.Tanh()))
    for batch, side in ((2, 7), (3, 9)):
        assert len(borrowed(twins, variable(batch, 4, *[side] * axes))) == 3


@pytest.mark.usefixtures("device")
def test_uneven_padding():
    twins = NearTwins(nn.Conv2d(4, 6, 2, padding="same"))
    for batch in (2, 3):
        twins.step(variable(batch, 4, 5, 5))


def test_callers_autocast_does_not_reach_a_float32_convolution(device):
    def forward(m, x):
        with torch.autocast(device, enabled=False):
            return F.conv2d(x, m.filters)

    module = Lambda(forward, filters=weight(3, 4, 3, 3)).to(device)
    ours = strict(module)
    for batch in (2, 3):
        x = torch.randn(batch, 4, 6, 6, device=device)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(ours(x), module(x))


def heads_of(x):
    """Slices of one projection, as a transformer has them."""
    return [part.unflatten(2, (2, -1)).transpose(1, 2) for part in x.chunk(3, 2)]


def spelled_out_triangle(x):
    positions = torch.arange(x.shape[1], device=x.device)
    return (positions <= positions[:, None])[None, None]


ATTENTIONS = {
    "plain": lambda x: attend(*heads_of(x)),
    "causal": lambda x: attend(*heads_of(x), is_causal=True, scale=0.2),
    "row-major": lambda x: attend(*(part.contiguous().sin() for part in heads_of(x))),
    "padding": lambda x: attend(*heads_of(x), (x[:, None, None, :, 0] > -0.5)),
    "added mask": lambda x: attend(*heads_of(x), x[0, :, :1].detach()),
    "triangle": lambda x: attend(*heads_of(x), spelled_out_triangle(x)),
    "other triangle": lambda x: attend(*heads_of(x), spelled_out_triangle(x).mT),
    "unaligned": lambda x: attend(*heads_of(F.pad(x, [1, 7])[..., 1:-7])),
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, dtype):
    twins = NearTwins(stateless(ATTENTIONS[name]))
    # The first mask is small enough to be folded into a constant, and the second is not.
    for batch, length in ((2, 9), (3, 131)):
        steps = borrowed(twins, variable(batch, length, 48, dtype=dtype))
        assert len(steps) == 2
        if "triangle" in name:
            has_mask = [f"[1, 1, {length}, {length}]" in step for step in steps]
            assert has_mask == [name != "triangle"] * 2


@pytest.mark.usefixtures("device")
def test_shapes_that_torch_refuses_get_our_kernels():
    twins = NearTwins(stateless(lambda q, k, v: attend(q, k, v, is_causal=True)))
    for length in (9, 5):
        inputs = variable(2, 2, length, 5), variable(2, 2, 7, 5), variable(2, 2, 7, 3)
        assert not borrowed(twins, *inputs)


@pytest.mark.usefixtures("device")
def test_trained_mask_gets_our_kernels():
    twins = NearTwins(stateless(lambda x, mask: attend(*heads_of(x), mask)))
    for length in (9, 5):
        assert not borrowed(twins, variable(2, length, 48), variable(length, length))


@pytest.mark.usefixtures("device")
def test_mask_that_is_wider_than_the_query_is_not_rounded():
    twins = NearTwins(stateless(lambda x, mask: attend(*heads_of(x), mask)))
    for length in (9, 5):
        x, mask = variable(2, length, 48, dtype=torch.bfloat16), torch.randn(length, length) + 700
        assert not borrowed(twins, x, mask)


@pytest.mark.cuda_tensors
def test_efficient_serves_where_flash_refuses(monkeypatch):
    monkeypatch.setattr(providers, "device", "cuda")
    twins = NearTwins(stateless(lambda q, k, v: attend(q, k, v, is_causal=True)))
    for shapes in ([(9, 8), (7, 8), (7, 8)], [(5, 8), (5, 8), (5, 16)]):
        inputs = (variable(2, 2, *shape, dtype=torch.bfloat16) for shape in shapes)
        assert len(borrowed(twins, *inputs)) == 2


@pytest.mark.cuda_tensors
def test_choice_of_kernels_inside_forward_and_around_a_later_call():
    def borrows(module):
        with profile(module) as recorded:
            module(torch.randn(2, 5, 48).cuda())
        return any("using torch" in event.description for event in recorded._events)

    def exactly(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return ATTENTIONS["plain"](x)

    assert not borrows(strict(stateless(exactly)))
    assert borrows(plain := strict(stateless(ATTENTIONS["plain"])))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert not borrows(plain)


def test_second_derivative_of_attention(device):
    def penalty(function, x):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0].cpu()

    ours = strict(stateless(ATTENTIONS["triangle"]))
    for length in (5, 7):
        x = variable(2, length, 48)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            expected = penalty(ours.module, x)
        torch.testing.assert_close(penalty(ours, x.to(device)), expected, rtol=1e-4, atol=1e-3)


def test_export_has_no_operator_of_torchs(device, tmp_path):
    module = Lambda(lambda m, x: attend(*heads_of(x * m.scale)), scale=weight(48)).to(device)
    strict(module).export(tmp_path / "model.onnx", torch.randn(2, 5, 48, device=device))
    assert b"TorchAttention" not in (tmp_path / "model.onnx").read_bytes()


def test_error_in_a_kernel_leaves_the_module_usable(device, monkeypatch):
    twins = Twins(nn.Conv1d(2, 2, 1)).step(variable(2, 2, 3))
    with monkeypatch.context() as patch:
        patch.setattr(_torch_kernels, "_block", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            twins.ours(torch.ones(2, 2, 3, device=device))
    twins.step(variable(3, 2, 4))


def dropped(x, mask):
    """With the identity as values, the result shows the weights that dropout kept."""
    values = torch.eye(16, dtype=x.dtype, device=x.device).expand(2, 2, -1, -1) + 0 * x
    return attend(x.sin(), x.cos(), values, mask, dropout_p=0.5)


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("has_mask", [False, True], ids=["flash", "efficient"])
def test_backward_drops_what_forward_dropped(has_mask):
    ours = strict(stateless(dropped))
    x = torch.randn(2, 2, 16, 16, dtype=torch.float16).cuda().requires_grad_()
    mask = torch.ones(16, 16, dtype=torch.bool).cuda() if has_mask else None
    results = []
    for seed in (1, 2, 1):
        torch.cuda.manual_seed(seed)
        with profile(ours) as recorded:
            results.append(y := ours(x, mask))
        assert any("using torch" in event.description for event in recorded._events)
        assert torch.cuda.initial_seed() == seed
        wide = x.float()
        expected = (wide.sin() @ wide.cos().mT / 4).softmax(3) * (y != 0) * 2
        dy = torch.randn(y.shape).cuda()
        pair = (torch.autograd.grad(r, x, dy.to(r.dtype))[0] for r in (y, expected))
        torch.testing.assert_close(*pair, rtol=0, atol=3e-3)
    assert [torch.equal(results[0], y) for y in results] == [True, False, True]


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_that_a_budget_repeats_draws_the_same_mask(has_mask):
    """The mask is too large to fold, so only forward can see that it is causal."""

    def forward(x):
        mask = spelled_out_triangle(x[:, 0]) if has_mask else None
        for _ in range(6):
            x = attend(x, x, x, mask, dropout_p=0.3, scale=0.01)
        return x.float().square().sum()

    x = torch.randn(2, 2, 136, 16).half().cuda().requires_grad_()
    with pytest.raises(RuntimeError, match="least that it can take") as refusal:
        strict(stateless(forward), memory_budget=1)(x)
    gradients, calls = [], []
    for options in ({}, {"memory_budget": int(str(refusal.value).split()[-2])}):
        torch.cuda.manual_seed(1)
        with profile(ours := strict(stateless(forward), **options)) as recorded:
            gradients.append(torch.autograd.grad(ours(x), x))
        calls.append(sum(event.operator == "ortt::Attention" for event in recorded._events))
    assert calls[1] > calls[0] == 6
    plain, repeated = (gradient[0].float() for gradient in gradients)
    assert (plain - repeated).norm() < 0.01 * plain.norm()


@pytest.mark.cuda_tensors
def test_second_derivative_through_torchs_dropout_is_refused(monkeypatch):
    def slope(module):
        return torch.autograd.grad(module(x, None).square().sum(), x, create_graph=True)[0]

    x, module = torch.randn(2, 2, 16, 16).cuda().requires_grad_(), stateless(dropped)
    with pytest.raises(NotImplementedError, match="ORTT_DISABLE=torch-kernels"):
        slope(strict(copy.deepcopy(module))).sum().backward()
    monkeypatch.setenv("ORTT_DISABLE", "torch-kernels")
    slope(ours := strict(module)).sum().backward()
    assert (report(ours).runtime_calls, x.grad.isfinite().all()) == (1, True)
