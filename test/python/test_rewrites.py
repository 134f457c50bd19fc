"""Each rewrite on and off against eager in float64, with near misses that it must leave alone."""

import copy

import pytest
import torch
from harness import Lambda, observe_step, stateless, strict, variable, weight
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import profile

REWRITES = "fuse-elementwise fuse-bias merge-scatters merge-steps recompute in-place"
REWRITES += " packed-products skip-zero-rows winograd factor-sums share-plans half-products"
REWRITES += " skip-unneeded-rows generate-code fuse-addend move-scales large-tiles"


def assert_matches_float64(module, *inputs):
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    reference, ours = copy.deepcopy(module).double(), strict(module)
    seed = None
    results = []
    for model, arguments in ((reference, wide), (ours, inputs)):
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in arguments]
        y = model(*leaves)
        seed = torch.randn_like(y) if seed is None else seed
        wrt = [t for t in (*leaves, *model.parameters()) if t.requires_grad]
        results.append([y, *torch.autograd.grad(y, wrt, seed.to(y.dtype))])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= 5e-6 * expected.norm()


def everything(m, x, ids, keep):
    image = F.relu6(m.norm(m.conv(x)))
    tokens = m.table(ids) + image.flatten(2).transpose(1, 2)
    first, second = m.up(tokens).chunk(2, -1)
    return F.linear(first.relu() * second, m.table.weight) * keep


@pytest.mark.parametrize("disabled", ["", "all", *REWRITES.split()])
def test_with_each_rewrite_off(monkeypatch, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)
    layers = {"conv": nn.Conv2d(32, 40, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(40)}
    module = Lambda(everything, table=nn.Embedding(70, 40), up=nn.Linear(40, 80), **layers)
    keep = torch.arange(81)[:, None] < torch.tensor([81, 30, 1, 0])[:, None, None]
    assert_matches_float64(module, variable(4, 32, 9, 9), torch.randint(70, (4, 81)), keep)


def test_switch_takes_effect_and_an_unknown_one_is_refused(monkeypatch):
    def kernel_calls(disabled):
        monkeypatch.setenv("ORTT_DISABLE", disabled)
        module = strict(stateless(lambda x: (x * 2).exp().sin()))
        with profile(module) as recorded:
            module(torch.ones(3))
        return len(recorded._events)

    assert (kernel_calls(""), kernel_calls("winograd,fuse-elementwise")) == (1, 3)
    with pytest.raises(RuntimeError, match="'fusion', which is no rewrite"):
        kernel_calls("fusion")


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1030, 515), (7, 300, 257), (151, 259, 35), (293, 9, 1100), (13, 9000, 5), (2100, 17, 15)],
)
def test_products_of_awkward_sizes_in_each_layout(threads, rows, depth, columns):
    def products(m, a, b):
        plain = F.linear(a, m.w, m.bias)
        return plain + a @ m.w.t().contiguous() + b.t() @ m.w.t() + (m.w @ b).t()

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        module = Lambda(products, w=weight(columns, depth), bias=weight(columns))
        assert_matches_float64(module, variable(rows, depth), variable(depth, rows))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y - y * x + (x * y + -(x * y)),
        lambda x, y: (shared := x * y) + shared * y,
        lambda x, y: x.clamp(min=0).clamp(max=1) + F.hardtanh(y) + (x * y).relu(),
        lambda x, y: torch.where(x < y, x, 0.0) + torch.where(x < y, y, 1.0),
        lambda x, y: torch.where(x <= y, 0.0, y) * torch.where((x < y) & (y <= 1), x, 0.0),
    ],
)
def test_merged_steps_change_no_bit(monkeypatch, function):
    special = torch.tensor([0.0, -0.0, 1, -1, 0.3, torch.nan, torch.inf, -torch.inf, 1e-30, 1 / 3])
    inputs = [
        column.clone().requires_grad_() for column in torch.cartesian_prod(special, special).T
    ]
    results = []
    for disabled in ("generate-code", "generate-code,merge-steps"):
        monkeypatch.setenv("ORTT_DISABLE", disabled)
        results.append(observe_step(strict(stateless(function)), inputs, {}))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_results_repeat_bit_for_bit():
    layers = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Flatten(2), nn.Linear(196, 64)
    module = nn.Sequential(*layers, nn.TransformerEncoderLayer(64, 4, 256, 0.1, batch_first=True))
    x = variable(8, 32, 16, 16)
    results = []
    for _ in range(3):
        torch.manual_seed(0)
        results.append(observe_step(strict(copy.deepcopy(module)), [x], {}))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
