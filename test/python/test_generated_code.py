"""Generated element-wise code gives the bits of the precompiled loops, at every vector width."""

import pytest
import torch
from checker import EVERY_PLACEMENT, IS_TUNED, Checker
from harness import observe_step, stateless, strict, variable
from torch.nn import functional as F

from onnxruntime_training import profile

pytestmark = pytest.mark.skipif(not IS_TUNED, reason="this processor has no generated code")

SPECIAL = [0.0, -0.0, 1, -1, 0.3, torch.nan, torch.inf, -torch.inf, 1e-30, 1 / 3, 1e-40, 3.4e38]
# These lie halfway between two numbers of bfloat16.
SPECIAL += [1 + 2**-8, 1 + 3 * 2**-8]

CHAINS = {
    "arithmetic": lambda x, y: -(x * y - y) / (x + y) + x.sqrt(),
    "extremes": lambda x, y: (torch.maximum(x, y), torch.minimum(x, y), F.relu6(x * y)),
    "comparisons": lambda x, y: (x < y, x <= y, x == y, ~(x > y) & (x >= y) | (y < 0)),
    "selections": lambda x, y: torch.where(x < y, x, y * 2) * (x == y) + (x > 0).float(),
    "bfloat16": lambda x, y: torch.where(x < y, x.bfloat16() * y.bfloat16(), (x + y).bfloat16()),
    "around loops": lambda x, y: (x * y).erf() * torch.where(x < y, (x + 1).exp(), y).tanh() + x,
    "many tensors": lambda x, y: [x * scale + y for scale in range(2, 16)],
}


def observe(function, inputs):
    """A step's results, and whether generated code took part."""
    module = strict(stateless(function))
    with profile(module) as recorded:
        results = observe_step(module, inputs, {})
    return results, any("generated code" in event.description for event in recorded._events)


@pytest.mark.parametrize("name", CHAINS)
def test_bits_of_special_values(monkeypatch, name):
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    # A row of 31 takes vectors of each width and single elements, and each pair meets them all.
    inputs = [F.pad(v[:, None].expand(-1, 31), (0, 1))[:, :31] for v in pairs.T]
    inputs[1] = inputs[1][:, :1]
    function = lambda x, y: CHAINS[name](x, y.detach())
    inputs[0].requires_grad_()
    actual, is_generated = observe(function, inputs)
    monkeypatch.setenv("ORTT_DISABLE", "generate-code")
    expected, is_generated_anyway = observe(function, inputs)
    assert (is_generated, is_generated_anyway) == (True, False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    for ours, plain in zip(actual["outputs"], expected["outputs"], strict=True):
        assert torch.equal(ours.signbit() & (ours == 0), plain.signbit() & (plain == 0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_narrow_inputs_in_rows_and_repeated(dtype):
    def scaled(x, whole, row, column):
        return x * whole.to(x.dtype) + row.to(x.dtype) * x - torch.where(column > 0, x, 1.0)

    check = Checker(scaled, [torch.clone])
    for rows, columns in [(70, 31), (300, 7), (3, 1000)]:
        shapes = (rows, columns), (columns,), (rows, 1)
        others = (torch.randn(shape).relu().to(dtype) for shape in shapes)
        check(variable(rows, columns), *others)
        assert any("generated code" in step for step in check.steps("ortt::FusedElementwise"))


def test_sums_over_each_axis():
    def sums(x, y):
        product = x * y
        return [product.sum(axes) for axes in [0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2)]]

    check = Checker(sums, EVERY_PLACEMENT)
    # A tile has 32 rows of up to 4096 elements, and its float32 sums are then widened.
    for shape in [(3, 32, 31), (2, 33, 45), (40, 65, 29), (2, 3, 4096), (2, 3, 4097)]:
        check((torch.rand(shape) + 1).requires_grad_(), (torch.rand(shape[2]) + 1).requires_grad_())
        assert any("generated code" in step for step in check.steps("ortt::FusedElementwise"))


def test_chain_that_needs_too_many_registers_runs_in_loops():
    def wide(x):
        values = [x * x + shift for shift in range(1, 33)]
        return sum(reversed(values))

    check = Checker(wide, [torch.clone])(variable(50, 64))
    assert "generated code" not in check.steps("ortt::FusedElementwise", forward_only=True)[0]


@pytest.mark.parametrize(("count", "is_generated"), [(2047, False), (2048, True)])
def test_small_tensors_run_in_loops(count, is_generated):
    assert observe(lambda x: x * x + x, [variable(count)])[1] == is_generated
