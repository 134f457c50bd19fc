"""Each lowering rule against eager, in float32 and float64, at two sizes of one capture."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Twins, stateless
from providers import on_each
from traced_sizes import RULER, with_traced_sizes

pytestmark = [on_each, pytest.mark.many_kernels]

B = "batch"
NAN, INF = math.nan, math.inf


def real(*shape):
    return lambda size, dtype: torch.randn(size(shape), dtype=dtype).requires_grad_()


def positive(*shape):
    return lambda size, dtype: (torch.rand(size(shape), dtype=dtype) * 0.9 + 0.05).requires_grad_()


def tied(*shape):
    """Small whole numbers, so that elements tie with each other and fall exactly on bounds."""
    return lambda size, dtype: torch.randint(-3, 4, size(shape)).to(dtype).requires_grad_()


def fixed(make):
    return lambda size, dtype: make(size, dtype).detach()


def ints(low, high, *shape, kind=torch.int64):
    return lambda size, _: torch.randint(low, high, size(shape), dtype=kind)


def bools(*shape):
    return lambda size, _: torch.rand(size(shape)) < 0.6


def extremes(size, dtype):
    values = [
        NAN,
        INF,
        -INF,
        0.0,
        -0.0,
        1e-40,
        1e-6,
        -1e-3,
        0.49,
        30,
        -30,
        88.5,
        100,
        -110,
        1e6,
        1e30,
    ]
    return torch.tensor(values, dtype=dtype).repeat(size([B])[0], 1)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


X = real(B, 37)
IMAGE = real(B, 6, 9, 8)
UNARY = "neg abs sign exp sin cos erf tanh sigmoid relu floor ceil round trunc expm1 square"
POSITIVE_UNARY = "sqrt rsqrt reciprocal log log2 log10 log1p"
ACTIVATIONS = (
    "silu mish logsigmoid relu6 hardsigmoid hardswish gelu hardtanh leaky_relu elu selu softplus"
)
QKV = [real(B, 4, 53, 8)] * 3
attend = F.scaled_dot_product_attention

CASES = {
    **{name: (getattr(torch, name), X) for name in UNARY.split()},
    **{name: (getattr(torch, name), positive(B, 37)) for name in POSITIVE_UNARY.split()},
    **{name: (getattr(F, name), X) for name in ACTIVATIONS.split()},
    "extreme inputs": (
        lambda x: [getattr(torch, n)(x) for n in f"{UNARY} {POSITIVE_UNARY}".split()],
        extremes,
    ),
    "extreme activations": (
        lambda x: [F.silu(x), F.hardtanh(x), F.softplus(x), F.elu(x), x.clamp(0, 1)],
        extremes,
    ),
    "activations at kinks": (
        lambda x: [getattr(F, n)(x) for n in ACTIVATIONS.split()] + [x.abs(), x.relu()],
        tied(B, 20),
    ),
    "gelu tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "glu": (F.glu, real(B, 6)),
    "arithmetic": (
        lambda a, b: [a + b, a - b, a * b, a / b, 2 - a, 2 / b, a.add(b, alpha=3)],
        real(B, 1, 5),
        positive(4, 1),
    ),
    "mixed types": (
        lambda a, i: [a * i, i / 2, i + 0.5, a.double() + a, i.to(torch.int8) * 3],
        X,
        ints(-5, 5, B, 37),
    ),
    "integers": (
        lambda a, b: [
            a // b,
            a % b,
            a // -b,
            a % -b,
            a.fmod(b),
            a.div(b, rounding_mode="trunc"),
            a**3,
            ~a,
            a.abs(),
        ],
        ints(-9, 9, B, 7),
        ints(1, 5, 7),
    ),
    "bytes": (
        lambda a: [a + a, a * a, a > 100, a.sum(), a.float(), a.amax(1)],
        ints(0, 256, B, 7, kind=torch.uint8),
    ),
    "remainders": (lambda a, b: [a % b, a % -b, a.fmod(b)], X, positive(37)),
    "powers": (
        lambda a, b: [a**b, a**2, a**3, a**-1, a**0.5, a**1.7, a**0, 2**b],
        positive(B, 5),
        real(5),
    ),
    "powers of zero": (lambda a, b: a.abs() ** b.abs(), tied(B, 20), tied(B, 20)),
    "addcmul": (
        lambda a, b, c: [a.addcmul(b, c, value=2), a.addcdiv(b, c, value=3)],
        X,
        X,
        positive(37),
    ),
    "maximum at ties": (lambda a, b: [a.maximum(b), a.minimum(b)], tied(B, 20), tied(20)),
    "clamp at bounds": (
        lambda x: [x.clamp(-1, 2), x.clamp(min=0), x.clamp_max(1), x.clamp_min(-1), x.clamp(2, 1)],
        tied(B, 20),
    ),
    "comparisons": (
        lambda a, b: [a == b, a != b, a < b, a <= 1, a > b, a >= 0.5],
        tied(B, 20),
        ints(-3, 4, 20),
    ),
    "logic": (
        lambda a, b: [
            a & b,
            a | b,
            a ^ b,
            ~a,
            a * b,
            a.logical_and(b),
            a.any(1),
            a.all(),
            a.sum(1),
        ],
        bools(B, 70),
        bools(70),
    ),
    "finiteness": (lambda x: [x.isnan(), x.isinf(), x.isfinite()], extremes),
    "where": (
        lambda m, a, b: [torch.where(m, a, b), torch.where(m, a, 2), a.masked_fill(m, -1e9)],
        bools(B, 37),
        X,
        real(37),
    ),
    "reshapes": (
        lambda x: [
            x.flatten(1) * 2,
            x.view(-1, 8) * 2,
            x.unflatten(1, (2, -1)) * 2,
            x[:, :1].squeeze(1).unsqueeze(-1) * 2,
        ],
        IMAGE,
    ),
    "transposes": (
        lambda x: [
            x.permute(3, 0, 2, 1).reshape(8, -1),
            x.mT * 2,
            x[0, 0].T * 2,
            x.movedim(1, -1).contiguous(),
        ],
        IMAGE,
    ),
    "slices": (
        lambda x: [
            x[1:, ::2, -4:] * 2,
            x[:, -1] * 2,
            x[..., 5:2] * 2,
            x[:, :100] * 2,
            x.flip(1, 3),
            x.narrow(2, 1, 3) * 2,
        ],
        IMAGE,
    ),
    "splits": (
        lambda x: [
            p.sin() for p in (*x.split(4, 1), *x.chunk(2, 2), *x.split([3, 5], 3), *x.unbind(1))
        ],
        IMAGE,
    ),
    "joins": (
        lambda a, b: [
            torch.cat([a, b, a]),
            torch.cat([a, a[:, :0], a], 1),
            torch.stack([a, a * 2], -1),
        ],
        X,
        real(2, 37),
    ),
    "repeats": (
        lambda x: [
            x.expand(2, -1, 5) * 2,
            x.repeat(2, 1, 3),
            x.repeat_interleave(2, 0),
            x.roll(2, 0),
        ],
        real(B, 1),
    ),
    "triangles": (lambda x: [x.tril(), x.triu(2)], IMAGE),
    "padding": (
        lambda x: [
            F.pad(x, (1, 2, -1, 3), value=2.0),
            *(F.pad(x, (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")),
        ],
        IMAGE,
    ),
    "creation": (
        lambda x: [
            x.new_ones(x.shape[0], 2),
            torch.zeros_like(x),
            torch.full((x.shape[0],), 2.5),
            torch.arange(1, x.shape[0], 0.5),
            torch.eye(x.shape[0]),
            torch.tensor([1, 2]) + 1,
        ],
        X,
    ),
    "sizes": (
        lambda x: [
            x / x.shape[0] ** 0.5,
            x[: x.shape[0] // 2 + 1] * 2,
            x * x.numel(),
            x.shape[0] + 1,
        ],
        X,
    ),
    "sums": (
        lambda x: [
            x.sum(),
            x.sum(1),
            x.sum((0, -1), keepdim=True),
            x.mean(),
            x.mean((1, 2)),
            x.cumsum(2),
        ],
        IMAGE,
    ),
    "long sums": (
        lambda x: [x.mean(0), x.mean(1), x.mean(), (x * x).mean((0, 2))],
        real(B, 70, 900),
    ),
    "extrema at ties": (
        lambda x: [x.max(), x.amin(1), *x.max(1), *x.min(0, keepdim=True), x.argmax(), x.argmin(1)],
        tied(B, 20),
    ),
    "statistics": (
        lambda x: [
            x.var(),
            x.var(1, correction=0),
            x.std((2, 3), keepdim=True),
            x.norm(dim=1),
            x.norm(1),
            x.logsumexp(1),
        ],
        IMAGE,
    ),
    "norm of zero": (lambda x: [(x * 0).norm(dim=1), F.normalize(x)], X),
    "sorting at ties": (
        lambda x: [
            *x.topk(2),
            *x.topk(30, largest=False),
            *x[:, :8].topk(2),
            *x.sort(descending=True),
            x.argsort(0),
            x.argsort(stable=True),
        ],
        tied(B, 200),
    ),
    "softmax": (
        lambda x: [x.softmax(-1), x.softmax(1), x.log_softmax(0), (x + 1e4).log_softmax(-1)],
        IMAGE,
    ),
    "embedding": (
        lambda w, i: [F.embedding(i, w), F.embedding(i, w, padding_idx=2)],
        real(5, 3),
        ints(0, 5, B, 9),
    ),
    "index_select": (
        lambda x, i: [x.index_select(1, i), x.index_add(1, i, x[:, :7], alpha=2)],
        X,
        ints(0, 5, 7),
    ),
    "gather and scatter": (
        lambda x, i: [
            x.gather(1, i),
            x.scatter_add(1, i, x[:, :9]),
            x.scatter(1, i[:, :1], x[:, :1]),
            x.scatter(1, i, 2.0),
        ],
        X,
        ints(0, 5, B, 9),
    ),
    "one_hot": (lambda i: F.one_hot(i, 6), ints(0, 5, B, 2)),
    "advanced indexing": (
        lambda x, i: [x[:, i], x[:, i, i], x[:, i, :, i], x[i % 2, :, i[:, None]]],
        IMAGE,
        ints(-5, 5, 4),
    ),
    "index assignment": (
        lambda x, v: [
            assigned(x, (..., [0, 3]), v[:2]),
            assigned(x, (0, [1, 2], slice(None), [0, 3]), v[0]),
            assigned(x, x > 0, 1.5),
        ],
        IMAGE,
        real(3),
    ),
    "masks": (
        lambda x: [
            x[x > 0],
            x[x[:, 0] > 0].sum(0),
            x.masked_select(x < 0),
            (x > 1).nonzero(),
            *torch.where(x > 1),
        ],
        X,
    ),
    "products": (
        lambda a, b, v: [a @ b, a @ v, v @ b, v @ v, a.mT @ a, b.T @ a.mT],
        real(B, 4, 7),
        real(7, 5),
        real(7),
    ),
    "broadcast products": (
        lambda a, b: [a @ b, a[..., ::2] @ b[:, ::2], a.flip(-1) @ b],
        real(B, 1, 4, 6),
        real(3, 6, 5),
    ),
    "large products": (
        lambda a, b: [
            a @ b,
            a @ b.mT.contiguous().mT,
            a[..., ::2] @ b[::2],
            a.mT @ a,
            F.linear(a, b.T, b[0]),
        ],
        real(B, 70, 90),
        real(90, 100),
    ),
    "large batched products": (
        lambda a, b: [a @ b, (a @ b).mT.contiguous(), a.flip(-1) @ b],
        real(B, 1, 60, 50),
        real(2, 50, 70),
    ),
    "empty products": (lambda a, b: [a[:, :0] @ b[:0], a[:0] @ b], X, real(37, 3)),
    "integer products": (lambda a, b: a @ b, ints(-9, 9, B, 4), ints(-9, 9, 4, 3)),
    "linear": (
        lambda x, w, b: [
            F.linear(x, w, b),
            F.linear(x[0, 0, 0], w),
            torch.addmm(b, x[0, 0], w.T, beta=2, alpha=3),
        ],
        IMAGE,
        real(5, 8),
        real(5),
    ),
    "einsum": (
        lambda a, b: [torch.einsum("bij,jk->kbi", a, b), torch.einsum("bij,bij->b", a, a)],
        real(B, 4, 7),
        real(7, 5),
    ),
    "conv2d": (
        lambda x, w, b: [
            F.conv2d(x, w, b, padding=1),
            F.conv2d(x, w, stride=(2, 1), dilation=2),
            F.conv2d(x, w, padding="same"),
            F.conv2d(x[0], w),
        ],
        IMAGE,
        real(4, 6, 3, 2),
        real(4),
    ),
    "conv2d on small maps": (
        lambda x, w: F.conv2d(x, w, padding=1, stride=2),
        real(B, 19, 3, 3),
        real(40, 19, 3, 3),
    ),
    "pointwise conv2d": (
        lambda x, w: [F.conv2d(x, w), F.conv2d(x, w, stride=2), F.conv2d(x, w, padding=1)],
        IMAGE,
        real(4, 6, 1, 1),
    ),
    "grouped conv2d": (
        lambda x, w, d: [F.conv2d(x, w, groups=2), F.conv2d(x, d, groups=6, stride=2, padding=1)],
        IMAGE,
        real(4, 3, 3, 3),
        real(6, 1, 3, 3),
    ),
    "conv1d and conv3d": (
        lambda x, w: [
            F.conv1d(x[..., 0], w[..., 0, 0], stride=2),
            F.conv3d(x[..., None, :], w, padding=1),
        ],
        IMAGE,
        real(4, 6, 3, 2, 2),
    ),
    "conv_transpose": (
        lambda x, w, b: F.conv_transpose2d(
            x, w, b, stride=2, padding=1, output_padding=1, groups=2
        ),
        IMAGE,
        real(6, 2, 3, 3),
        real(4),
    ),
    "max pooling at ties": (
        lambda x: [
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 2, ceil_mode=True),
            F.max_pool2d(x[0], 2, dilation=2),
        ],
        tied(B, 19, 9, 8),
    ),
    "average pooling": (
        lambda x: [
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (4, 3)),
        ],
        IMAGE,
    ),
    "resampling": (
        lambda x: [
            F.interpolate(x, (5, 13), mode="bilinear"),
            F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        ],
        IMAGE,
    ),
    "nearest resampling": (lambda x: F.interpolate(x, scale_factor=2), IMAGE),
    "layer norms": (
        lambda x, w, b: [
            F.layer_norm(x, (8,), w, b),
            F.layer_norm(x, (9, 8)),
            F.rms_norm(x, (8,), w),
        ],
        IMAGE,
        real(8),
        real(8),
    ),
    "channel norms": (
        lambda x, w, b: [F.group_norm(x, 2, w, b), F.instance_norm(x, weight=w, bias=b)],
        IMAGE,
        real(6),
        real(6),
    ),
    "batch norm": (
        lambda x, w, b, m, v: [
            F.batch_norm(x, m.clone(), v.clone(), w, b),
            F.batch_norm(x, m, v, w, b, training=True),
        ],
        IMAGE,
        real(6),
        real(6),
        fixed(real(6)),
        fixed(positive(6)),
    ),
    "attention": (
        lambda q, k, v: [
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.2),
            attend(q[0], k[0], v[0, ..., :3]),
        ],
        *QKV,
    ),
    "grouped attention": (
        lambda q, k, v: attend(q, k[:, :2, :40], v[:, :2, :40], enable_gqa=True),
        *QKV,
    ),
    "masked attention": (
        lambda q, k, v, m: [
            attend(q, k, v, m),
            attend(q, k, v, m.tril(-1)),
            attend(q, k, v, m[..., :1]),
            attend(q, k, v, m.to(q.dtype)),
        ],
        *QKV,
        bools(B, 1, 53, 53),
    ),
    "attention with a trained bias": (attend, *QKV, real(4, 53, 53)),
    "cross entropy": (
        lambda x, t, w: [
            F.cross_entropy(x, t),
            F.cross_entropy(x, t, w, ignore_index=1),
            F.cross_entropy(x, t, reduction="none"),
            F.cross_entropy(x, t, w, label_smoothing=0.1, ignore_index=0),
        ],
        IMAGE,
        ints(0, 6, B, 9, 8),
        fixed(positive(6)),
    ),
    "soft labels": (F.cross_entropy, X, positive(B, 37)),
    "nll": (
        lambda x, t, w: [F.nll_loss(x, t), F.nll_loss(x, t, w, ignore_index=1, reduction="sum")],
        X,
        ints(0, 3, B),
        fixed(positive(37)),
    ),
    "regression losses": (
        lambda a, b: [
            F.mse_loss(a, b),
            F.l1_loss(a, b),
            F.huber_loss(a, b),
            F.smooth_l1_loss(a, b, beta=2.0),
        ],
        tied(B, 20),
        tied(B, 20),
    ),
    "binary losses": (
        lambda x, t: [
            F.binary_cross_entropy(x.sigmoid(), t),
            F.binary_cross_entropy(x.clamp(0, 1), t, reduction="none"),
            F.binary_cross_entropy_with_logits(x, t, t, pos_weight=t[0]),
        ],
        tied(B, 20),
        fixed(positive(B, 20)),
    ),
}
TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.float64: {}}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, dtype):
    function, *makers = CASES[name]
    twins = Twins(stateless(function), **TOLERANCES[dtype])
    for batch in (3, 5):
        size = lambda shape, batch=batch: [batch if n == B else n for n in shape]
        twins.step(*(make(size, dtype) for make in makers))
    assert twins.report.aten_ops == {}
    # Before 2.16, torch's own decomposition of this case specialises on the sizes.
    fixes_sizes = name == "soft labels" and torch.__version__ < "2.16"
    assert twins.report.captures == 1 or fixes_sizes


@pytest.mark.parametrize("name", CASES)
def test_with_a_traced_size_in_each_integer_argument(name):
    function, *makers = CASES[name]
    size = lambda shape: [3 if n == B else n for n in shape]
    Twins(with_traced_sizes(function)).step(RULER, *(make(size, torch.float64) for make in makers))


@pytest.mark.parametrize("layer", [torch.nn.GRU, torch.nn.LSTM])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}],
    ids=str,
)
def test_recurrent_layers_serve_any_length(layer, options):
    twins = Twins(layer(5, 19, **options), rtol=1e-4, atol=1e-5)
    for shape in ((7, 3, 5), (4, 9, 5)):
        twins.step(torch.randn(shape, requires_grad=True))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, i: F.embedding(i, x), IndexError),
        (lambda x, i: F.embedding(-i, x), IndexError),
        (lambda x, i: x[i], IndexError),
        (lambda x, i: x[i, i], IndexError),
        (lambda x, i: F.cross_entropy(x, i), IndexError),
        (lambda x, i: F.one_hot(i, 3), RuntimeError),
        (lambda x, i: i // (i - 3), RuntimeError),
        (lambda x, i: F.binary_cross_entropy(x * 0 + i, x.sigmoid().detach()), RuntimeError),
    ],
)
def test_bad_data_raises_eagers_type_of_error(function, error):
    twins = Twins(stateless(function))
    for module in twins:
        with pytest.raises(error):
            module(torch.randn(3, 3), torch.tensor([0, 3, 0]))
    twins.step(torch.randn(3, 3), torch.tensor([0, 0, 0]))
