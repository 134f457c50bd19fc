"""The less common lowering rules, against eager in float64 at two sizes of one capture."""

import pytest
import torch
import torch.nn.functional as F
from harness import Twins, stateless, strict
from providers import on_each
from torch import nn
from traced_sizes import RULER, with_traced_sizes

from onnxruntime_training import report

INDICES = torch.tensor([[0, 2, 2, 1], [3, 0, 1, 1]])


def each(names, *arguments):
    return [getattr(torch, name)(*arguments) for name in names.split()]


# Each takes two tensors of [batch, 4, 6, 6], and indices. The second holds whole numbers.
CASES = {
    "unary": lambda x, y, i: [
        *each("tan atan sinh cosh asinh frac sgn exp2 deg2rad rad2deg", x),
        *each("asin acos atanh", x.tanh() * 0.9),
        *(x.exp().add(1).acosh(), x.sigmoid().logit(), x.logit(0.1), x.round(decimals=1)),
        *(F.hardshrink(y, 1), F.softshrink(y, 1), F.threshold(y, 1, 5), F.celu(y, 2)),
        *(F.prelu(y, x[0, :, 0, 0]), x.where(y != 0, y.detach() / 0).nan_to_num(1, 2, 3)),
    ],
    "binary": lambda x, y, i: [
        *each("atan2 hypot logaddexp fmax fmin", x, y),
        *(y.atan2(y.flip(1) + 0.5), x.lerp(y, x), y.xlogy(x.exp()), y.clamp(y.flip(1), x + 9)),
        *(torch.div(y, x, rounding_mode=mode) for mode in ("floor", "trunc")),
        (i & 1) | (i ^ 6),
    ],
    "reductions": lambda x, y, i: [
        *(y.prod(1), x[:, 0, 0].prod(), y.cumprod(2), x.logcumsumexp(-1), y.count_nonzero(1)),
        *(*torch.var_mean(x, 1), *torch.std_mean(x, [2, 3]), x.where(y > 0, torch.nan).nansum(1)),
        *(torch.linalg.vector_norm(y, order, 1) for order in (3, torch.inf, -torch.inf)),
        *(F.pairwise_distance(x, y), x.dist(y), torch.cdist(x, y, 1), torch.cdist(x, y)),
        torch.cdist(x.flatten(1, 2).repeat(1, 2, 1), y.flatten(1, 2)),
    ],
    "movement": lambda x, y, i: [
        *(x.diagonal(1, 1, 3), x[0, 0].trace(), x[0, 0].diag(-2), x.diag_embed(-1, 0, 2)),
        *(x.unfold(2, 3, 2), x.rot90(1, (1, 3)), x.roll(5), F.pad(x, (1, 2, 0, 3), "circular")),
        *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)),
        *(x.slice_scatter(y[:, 1:], 1, 1), x.select_scatter(y[:, 0], 1, -1)),
        x.clone().diagonal(0, 2, 3).mul_(y[..., 0]),
    ],
    "indexing": lambda x, y, i: [
        *(x.take(i), x.index_fill(1, i[0], 2.0), x.index_copy(2, i[1, :3], y[:, :, :3])),
        *(x.masked_scatter(y > 0, y), x.repeat_interleave(i[0], 1)),
        *(y[0, 0].scatter_reduce(0, i, y[1, 0, :2, :4], how) for how in ("amax", "prod", "mean")),
        x[0, 0].scatter_reduce(0, i, y[1, 0, :2, :4], "mean", include_self=False),
        F.embedding_bag(i, x[0, 0]),
        F.embedding_bag(i[1], x[0, 0], i[0, :3], mode="sum", per_sample_weights=y[0, :, 0, 0]),
    ],
    "products": lambda x, y, i: [
        *(
            x.det(),
            torch.linalg.cross(x[..., :3], y[..., 3:]),
            F.bilinear(x, y, x[0], y[0, :, 0, 0]),
        ),
        *(x[0, 0].addr(x[0, 1, 0], y[0, 0, 0]), x[0, 0].addbmm(x[1], y[1], beta=2)),
        F.scaled_dot_product_attention(x, y, x, attn_mask=y[0]),
        *(F.soft_margin_loss(x, y.detach().sign()), F.smooth_l1_loss(x, y, beta=0)),
    ],
    "images": lambda x, y, i: [
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2),
        *F.adaptive_max_pool2d(y, (4, 5), return_indices=True),
        F.fold(F.unfold(x, 2, padding=1, stride=2) ** 2, (6, 6), 2, padding=1, stride=2),
        *(F.interpolate(x, (9, 4), mode=mode) for mode in ("bicubic", "nearest-exact")),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False),
        *(
            F.grid_sample(x, grid[..., :2], mode, padding, align_corners=True)
            for mode, padding, grid in (("bilinear", "border", y / 2), ("bicubic", "zeros", x))
        ),
    ],
}


@on_each
@pytest.mark.many_kernels
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    twins = Twins(stateless(CASES[name]))
    for batch in (3, 5):
        x = torch.randn(batch, 4, 6, 6, dtype=torch.float64, requires_grad=True)
        twins.step(x, (x.detach().flip(0, 3) * 1.5).round().requires_grad_(), INDICES)
    assert (twins.report.aten_ops, twins.report.captures) == ({}, 1)


@pytest.mark.parametrize("name", CASES)
def test_with_a_traced_size_in_each_integer_argument(name):
    x = torch.randn(3, 4, 6, 6, dtype=torch.float64, requires_grad=True)
    y = (x.detach().flip(0, 3) * 1.5).round().requires_grad_()
    Twins(with_traced_sizes(CASES[name])).step(RULER, x, y, INDICES)


@pytest.mark.parametrize("reparametrize", ["weight_norm", "spectral_norm"])
def test_reparametrised_weights(reparametrize):
    layer = getattr(nn.utils.parametrizations, reparametrize)(nn.Linear(4, 3))
    assert Twins(layer).step(torch.randn(2, 4)).step(torch.randn(2, 4)).report.aten_ops == {}


def test_random_draws_have_their_distributions():
    def draw(p):
        empty = torch.empty_like
        return (
            p.bernoulli(),
            empty(p).uniform_(1, 3),
            empty(p).normal_(2, 3),
            torch.randint(2, 5, p.shape),
        )

    module = strict(stateless(draw))
    moments = [torch.var_mean(x.float()) for x in module(torch.full([200000], 0.25))]
    expected = [(3 / 16, 0.25), (1 / 3, 2), (9, 2), (2 / 3, 3)]
    torch.testing.assert_close(torch.tensor(moments), torch.tensor(expected), rtol=0.02, atol=0)
    assert report(module).aten_ops == {}


def test_statistics_of_an_aten_node_take_no_gradient():
    function = lambda x: torch.native_layer_norm(x, [4], None, None, 1e-5)
    assert Twins(stateless(function)).step(torch.randn(3, 4, requires_grad=True)).report.aten_ops
