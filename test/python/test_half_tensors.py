"""Half tensors are read and saved as they are, and their unneeded rows are skipped."""

import pytest
import torch
from checker import EVERY_PLACEMENT, IS_TUNED, Checker
from harness import Lambda, Twins, stateless, strict, variable
from torch import nn
from torch.nn import functional as F

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.skipif(not IS_TUNED, reason="products run in oneDNN")
@HALVES
def test_half_weights_are_read_as_they_are(dtype):
    def products(x, w):
        wide = (-w).to(x.dtype)
        return x @ wide, F.linear(x[:, :70], wide)

    check = Checker(products, EVERY_PLACEMENT)
    for rows, depth in [(3, 70), (337, 385), (50, 129)]:
        check(variable(rows, depth), torch.randn(depth, 70).to(dtype))
        products = check.steps("MatMul", forward_only=True)
        assert [f", {str(dtype).removeprefix('torch.')}[" in step for step in products] == [
            True
        ] * 2


@pytest.mark.parametrize("disabled", ["", "half-tables"])
def test_embedding_widens_only_its_rows(monkeypatch, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)
    check = Checker(lambda table, ids: F.embedding(ids, table).float().sin(), [torch.clone])
    for count in (5, 9):
        check(variable(100, 8, dtype=torch.bfloat16), torch.randint(100, (count,)))
        chains = check.steps("ortt::FusedElementwise", forward_only=True)
        assert any("[100, 8]" in step for step in chains) == bool(disabled)


@pytest.mark.skipif(not IS_TUNED, reason="the products read float32 copies")
@pytest.mark.parametrize("kept", [1, 17, 100, 170])
def test_rows_of_half_products_are_skipped(kept):
    check = Checker(lambda x, w, b, rows: F.linear(x, w, b)[rows], EVERY_PLACEMENT)
    for count in (200, 333):
        operands = (variable(*s, dtype=torch.bfloat16) for s in ((count, 96), (150, 96), (150,)))
        check(*operands, torch.randperm(count)[:kept])
        assert ["skipping" in step for step in check.steps("MatMul")] == [True] * 3


def saved_types(module, *inputs):
    found = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: found.append(t) or t, lambda t: t):
        module(*inputs)
    return [t.dtype for t in found if t.shape == inputs[0].shape]


@HALVES
@pytest.mark.parametrize("disabled", ["", "save-halves"])
def test_adapters_input_is_saved_as_a_half(monkeypatch, dtype, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)
    base = nn.Linear(16, 16).to(dtype).requires_grad_(False)
    twins = Twins(
        Lambda(lambda m, x: m.adapter(m.base(x).float()), base=base, adapter=nn.Linear(16, 4)),
        atol=0.02,
        rtol=0.02,
    )
    for rows in (5, 9):
        x = torch.randn(rows, 16, dtype=dtype)
        twins.step(x)
        assert saved_types(twins.ours, x) == [torch.float32 if disabled else dtype]


@HALVES
@pytest.mark.parametrize("disabled", ["", "recompute", "save-halves"])
@pytest.mark.parametrize("is_input", [True, False])
def test_widened_copy_is_saved_with_every_row_of_its_product(
    monkeypatch, dtype, disabled, is_input
):
    def heads(m, x):
        wide = (x if is_input else -x).float()
        return (
            m.each(wide).square().mean() + m.first(F.layer_norm(wide, [128]))[:, 0].square().mean()
        )

    monkeypatch.setenv("ORTT_DISABLE", disabled)
    twins = Twins(Lambda(heads, each=nn.Linear(128, 128), first=nn.Linear(128, 128)))
    for shape in [(4, 50, 128), (3, 70, 128)]:
        twins.step(torch.randn(shape, dtype=dtype))


def test_half_product_with_a_column_of_a_matrix():
    for product in (lambda a, b: a @ b[:, 0], lambda a, b: a[:, :1] @ b[:, :1].T):
        check = Checker(product, EVERY_PLACEMENT)
        for rows in (32, 5):
            check(*(variable(*shape, dtype=torch.bfloat16) for shape in ((rows, 64), (64, 7))))


def test_half_input_may_change_after_it_was_widened():
    ours, w = strict(stateless(lambda x, w: x.float() @ w)), variable(16, 4)
    for rows in (5, 9):
        x = torch.randn(rows, 16, dtype=torch.bfloat16)
        expected, y = torch.autograd.grad((x.float() @ w).sum(), w), ours(x, w)
        x.zero_()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), w), expected)
