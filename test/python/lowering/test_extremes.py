"""Formulas at their tails and at the ends of their types, element by element against eager."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Twins, stateless, strict
from providers import on_each

from onnxruntime_training import ORTModule, report

HALVES = [torch.bfloat16, torch.float16]
NAMES = """abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf exp exp2 expm1 floor frac
log log10 log1p log2 logit nan_to_num neg reciprocal round rsqrt sgn sigmoid sign sin sinh sqrt
square tan tanh trunc celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid
mish relu relu6 selu silu softplus softshrink softsign"""
UNARY = {name: getattr(torch, name, None) or getattr(F, name) for name in NAMES.split()}
UNARY |= {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "logit eps": lambda x: x.logit(1e-3),
    "softplus beta": lambda x: F.softplus(x, 3, 5),
    **{f"pow {p}": lambda x, p=p: x**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)},
}
for _target in (0.0, 1.0, 0.25):
    UNARY |= {
        f"{loss.__name__} {_target}": lambda x, loss=loss, target=_target: loss(
            x, torch.full_like(x, target), reduction="none"
        )
        for loss in (
            *(F.binary_cross_entropy_with_logits, F.mse_loss),
            *(F.smooth_l1_loss, F.huber_loss),
        )
    }
NAMES = """add sub mul div atan2 hypot logaddexp maximum minimum fmax fmin xlogy pow fmod remainder
floor_divide"""
BINARY = {name: getattr(torch, name) for name in NAMES.split()}


def tails(dtype, magnitudes=(1e-20, 1e-8, 1e-4, 0.3, 1, 3, 6, 9, 18, 40, 80, 100, 1e4, 1e20)):
    limits = torch.finfo(dtype)
    positive = torch.tensor([0, *magnitudes, limits.max / 4, math.inf], dtype=torch.float64)
    return torch.cat([positive, -positive, torch.tensor([math.nan])]).to(dtype)


def value_and_gradients(function, operands, seed):
    operands = [x.detach().clone().requires_grad_() for x in operands]
    result = function(*operands)
    if not result.requires_grad:
        return [result]
    try:
        return [
            result.detach(),
            *torch.autograd.grad(result, operands, torch.full_like(result, seed)),
        ]
    except RuntimeError:
        return [result.detach()]


def assert_as_good_as_eager(function, operands):
    """Each element must equal eager's, or be near eager's float64 result.

    It is checked with output gradients of 1, and of 0 as for a masked element.
    """
    ours, limits = strict(stateless(function)), torch.finfo(operands[0].dtype)
    wide, faults = [x.double() for x in operands], []
    for seed in (1, 0):
        found = (
            value_and_gradients(f, x, seed)
            for f, x in ((ours, operands), (function, operands), (function, wide))
        )
        is_defined = ~function(*operands).isnan()
        for part, (mine, eager, exact) in enumerate(zip(*found, strict=False)):
            mine, eager, exact = mine.double(), eager.double(), exact.to(mine.dtype).double()
            slack = 2 * (eager - exact).abs().nan_to_num(0, 0) + 16 * limits.tiny
            is_good = (mine - exact).abs() <= slack + 64 * limits.eps * exact.abs().nan_to_num(0, 0)
            for truth in (eager, exact):
                is_good |= (mine == truth) | (mine.isnan() & truth.isnan())
            if part:  # Where eager's gradient is undefined, any value is accepted.
                is_good |= ~is_defined | exact.isnan() | (mine.isinf() & eager.isinf())
                # Eager cancels to 0 even in float64.
                is_good |= (exact == 0) & (mine.abs() < 2**-53)
            rows = torch.stack([*wide, mine, eager], 1)[~is_good]
            faults += [(seed, part, [float(f"{x:.4g}") for x in row]) for row in rows.tolist()]
    assert not faults, f"seed, part, operands, ours and eager's: {faults[:14]} of {len(faults)}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype):
    assert_as_good_as_eager(UNARY[name], [tails(dtype)])


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    values = tails(torch.float32, (1e-20, 0.3, 1, 2, 40, 1e20))
    assert_as_good_as_eager(BINARY[name], torch.cartesian_prod(values, values).unbind(1))


@pytest.mark.parametrize(
    "clamp",
    [torch.clamp, lambda x, low, _: x.clamp(low), lambda x, _, high: x.clamp_max(high)],
)
def test_ties_with_bounds_that_are_tensors(clamp):
    triples = torch.cartesian_prod(*[torch.arange(3.0)] * 3).requires_grad_()
    Twins(stateless(lambda t: clamp(*t.unbind(1)))).step(triples).step(triples[5:])


@on_each
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_at_their_ends(dtype):
    def forward(a, b):
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b
        others = a + b, a - b, a * b, -a, a.abs(), ~a, a.sign(), a.maximum(b), a < b, a**2, a.sum()
        return *quotients, *others, a // 100, a % 100, a.clamp(1, 100), a.cumsum(0), a.float()

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = {
        low,
        low + 1,
        -(-low // 50 * 49),
        0,
        1,
        2,
        7,
        100,
        high - 1,
        high,
        *(-2, -100)[: 2 * (low < 0)],
    }
    pairs = torch.tensor([p for p in itertools.product(values, values) if p[1]], dtype=dtype)
    Twins(stateless(forward)).step(*pairs.unbind(1)).step(*pairs[3:].unbind(1))


@on_each
@pytest.mark.parametrize(
    "normalise",
    [
        lambda x: F.layer_norm(x, x.shape[1:], eps=1e-12),
        lambda x: F.group_norm(x[:, None], 1, eps=1e-12),
        lambda x: F.batch_norm(x.T, None, None, training=True, eps=1e-12),
        lambda x: F.instance_norm(x[None], eps=1e-12),
        lambda x: x.var(1),
        lambda x: x.std(1),
    ],
)
def test_moments_far_from_zero(normalise):
    ours = strict(stateless(normalise))
    for width in (768, 1001):
        assert not ours(torch.full((2, width), 0.7)).any()
        x = 1e4 + 1e-2 * torch.randn(2, width)
        exact = normalise(x.double())
        allowed = 2 * (normalise(x) - exact).norm() + 1e-5 * exact.norm()
        # A float32 mean can be off by half the spacing of floats, which is 2**-10 near 1e4.
        allowed += 2**-11 / 1e-2 * exact.norm() * (exact.dim() > 1)
        assert (ours(x) - exact).norm() <= allowed


@on_each
@pytest.mark.parametrize("dtype", HALVES)
def test_random_halves_stay_below_their_limit(dtype):
    module = strict(stateless(lambda x: (torch.rand_like(x), x.clone().uniform_(2, 3))))
    for count in (100_000, 90_000):
        unit, shifted = module(torch.empty(count, dtype=dtype))
        assert (unit.min(), unit.max()) == (0, 1 - torch.finfo(dtype).eps / 2)
        assert (shifted.min(), shifted.max() < 3) == (2, True)
        assert unit.double().mean() == pytest.approx(0.5, abs=0.006)


def test_random_doubles_have_more_digits_than_floats():
    draws = strict(stateless(torch.rand_like))(torch.empty(1000, dtype=torch.float64))
    assert (draws != draws.float()).double().mean() > 0.99


WITH_A_NUMBER = {
    **{f.__name__: f for f in (operator.add, operator.sub, operator.mul, operator.truediv)},
    **{f.__name__: f for f in (operator.mod, operator.floordiv, torch.fmod, operator.ge)},
    **{f.__name__: f for f in (torch.clamp_min, torch.clamp_max, F.hardshrink)},
    "rsub": lambda x, s: s - x,
    "pow": lambda x, s: x.abs() ** s,
    "base": lambda x, s: s**x,
    "truncating": lambda x, s: x.div(s, rounding_mode="trunc"),
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s),
    "threshold": lambda x, s: F.threshold(x, s, 0),
    "clamp": lambda x, s: x.clamp(-s, s),
    "leaky_relu": F.leaky_relu,
    "tensor": lambda x, s: x + torch.tensor(s),
    "tensor factor": lambda x, s: x * torch.tensor(s),
    "tensor first": lambda x, s: torch.tensor(s) * x,
    "maximum": lambda x, s: x.maximum(torch.tensor(s)),
    "integers": lambda x, s: x - torch.arange(len(x)) * 37,
    "integer factors": lambda x, s: x * (torch.arange(len(x)) * 37),
    "sum": lambda x, s: (x.float() * s).view(-1, 1).expand(-1, 3).sum(1, dtype=x.dtype),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_number_is_rounded_to_a_half_type_where_eager_rounds_it(name, dtype):
    module = strict(stateless(WITH_A_NUMBER[name]))
    for number in (0.1, 0.3):
        x = (torch.arange(-64, 64) * number).to(dtype)
        actual, expected = (
            value_and_gradients(lambda x, f=f, s=number: f(x, s), [x], 1)
            for f in (module, WITH_A_NUMBER[name])
        )
        torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
        torch.testing.assert_close(
            actual[1 : len(expected)],
            expected[1:],
            equal_nan=True,
            rtol=0.03,
            atol=torch.finfo(dtype).tiny,
        )


SIZES = {
    "floor of floats": lambda n, m: (n // 0.1, (n / 10) // 0.1, n % 0.7, -n % 0.7),
    "negative": lambda n, m: (-n // m, n // -m, -n % m, n % -m, (m - n) // 2, int((m - n) / 2)),
    "rounding": lambda n, m: (round(n / 2), round(n / m, 1), math.ceil(-n / 2), math.trunc(-n / 2)),
    "powers": lambda n, m: (n**-1, 2**-n, (-2) ** n, n**0.5, n**m),
    "large": lambda n, m: (
        n**20 % 1000,
        1 / n**19,
        n * 6364136223846793005 % 97,
        2 ** (n * m) // 3**30,
    ),
    "large sum": lambda n, m: ((n * 2**59 + m * 2**59) / 2**60,),
    "bits": lambda n, m: (n << m, n >> 1, n & m, n | m, n ^ m, *divmod(n, m)),
    "thirds": lambda n, m: (
        int(n / 3 * 3),
        int(n * 0.1 * 10),
        int(n * 1.1),
        int(n / m * m),
        n / 49 * 49,
    ),
    "like terms": lambda n, m: (int(n - 0.8 * n), int(n - n * 0.9), n * 0.1 + 0.2 - 0.2, n * 0.2),
    "branch on like terms": lambda n, m: (1 if n - 0.8 * n < 2 else 5, m * 0.1 * 3 > m * 0.3),
}


@pytest.mark.parametrize("reads_data", [False, True])
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.filterwarnings("ignore:ORTModule is running")
def test_arithmetic_on_sizes_is_pythons(name, reads_data):
    def forward(x):
        numbers = (int(x.sum(0)[0]), x.sum(1)[0].item()) if reads_data else x.shape
        return [x.double() * number for number in SIZES[name](*numbers)]

    module = ORTModule(stateless(forward))
    for shape in ((3, 2), (5, 3), (10, 7), (13, 5), (6, 4)):
        x = torch.ones(shape, dtype=torch.int64)
        torch.testing.assert_close(module(x), forward(x), rtol=0, atol=0)


def test_a_share_of_the_rows_needs_one_capture():
    forward = lambda x: x[: math.floor(len(x) - 0.8 * len(x))] * 2
    module = strict(stateless(forward))
    for rows in range(20, 60):
        assert module(torch.ones(rows)).shape == forward(torch.ones(rows)).shape
    assert report(module).captures == 1


@pytest.mark.parametrize("dtype", HALVES)
def test_bounds_of_a_half_logit(dtype):
    forward = lambda x: x.logit(1e-3)
    module = strict(stateless(forward))
    for rows in (5, 9):
        x = torch.linspace(0, 1, rows, dtype=dtype)
        torch.testing.assert_close(module(x), forward(x), rtol=0, atol=0)


@on_each
def test_any_byte_but_zero_is_true():
    def forward(x, mask):
        attended = F.scaled_dot_product_attention(x, x, x, mask)
        logic = ~mask, mask & (x[0] > 0), mask ^ True, mask == (x[0] > 0), mask.sum(), mask.all(0)
        return attended, x * mask, x[:, mask], mask.cumsum(0), mask.int().argmax(1), *logic

    ours = strict(stateless(forward))
    for size, byte in ((4, 255), (9, 2)):
        pattern = (torch.rand(size, size) < 0.5) | torch.eye(size, dtype=torch.bool)
        odd = torch.from_numpy((pattern.numpy() * np.uint8(byte)).view(bool))
        x = torch.randn(2, size, size)
        torch.testing.assert_close(ours(x, odd), forward(x, pattern))
        torch.testing.assert_close(ours(x, odd.T), forward(x, pattern.T))


def test_gradient_of_a_confident_logit():
    loss = lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros_like(x))
    _, gradient = value_and_gradients(strict(stateless(loss)), [torch.tensor([-18.0])], 1)
    assert gradient.item() == pytest.approx(math.exp(-18), rel=1e-5, abs=0)


def test_nan_in_an_ignored_row_leaves_the_gradients_as_without_it():
    """The manual lists this among the differences from eager."""
    forward = lambda x: F.cross_entropy(x, torch.tensor([0, 1, -100]))
    clean = torch.randn(3, 4)
    spoilt = clean.index_fill(0, torch.tensor(2), math.nan)
    actual = value_and_gradients(strict(stateless(forward)), [spoilt], 1)
    torch.testing.assert_close(actual, value_and_gradients(forward, [clean], 1))


def test_masked_convolution_is_exact_without_winograd(monkeypatch):
    monkeypatch.setenv("ORTT_DISABLE", "winograd")
    weight = torch.randn(64, 64, 3, 3) * torch.tensor([1, 1, 0]).view(3, 1)
    module = strict(stateless(lambda x, w: F.conv2d(x, w, padding=1)))
    x = torch.randn(4, 64, 16, 16)
    changed = x.index_fill(2, torch.tensor(9), 1e3)
    assert torch.equal(module(x, weight)[:, :, :9], module(changed, weight)[:, :, :9])
