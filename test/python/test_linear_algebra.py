"""Determinants, their gradients, and products of integers."""

import itertools
import math

import pytest
import torch
from checker import Checker
from harness import Twins, stateless, strict

# Sizes 2 to 4 have code of their own, and Eigen factorises in blocks above 16.
SIZES = [1, 2, 3, 4, 5, 17, 40]


def determinant_and_gradient(x):
    x = x.clone().requires_grad_()
    y = strict(stateless(torch.linalg.det))(x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def cofactors_by_minors(x):
    others = ~torch.eye(len(x), dtype=torch.bool)
    pairs = itertools.product(range(len(x)), repeat=2)
    return torch.stack([(-1) ** (i + j) * x[others[i]][:, others[j]].det() for i, j in pairs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_determinants_match_eager(dtype):
    check = Checker(torch.linalg.det)
    for size in SIZES:
        # These are well conditioned, and shuffling the rows makes the factorisation swap them.
        x = torch.eye(size, dtype=dtype) + torch.randn(3, size, size, dtype=dtype) / (4 * size)
        assert check(x[:, torch.randperm(size)].requires_grad_()).steps("ortt::Cofactors")


@pytest.mark.parametrize("size", SIZES[:-1])
@pytest.mark.parametrize("zeroed", [(0, ...), (..., 0), (-1, ...), (..., -1)], ids=str)
def test_gradient_of_a_singular_matrix_is_its_cofactors(size, zeroed):
    x = torch.randn(size, size, dtype=torch.float64)
    x[zeroed] = 0
    determinant, gradient = determinant_and_gradient(x)
    assert determinant == 0
    assert not determinant.signbit()
    torch.testing.assert_close(gradient.flatten(), cofactors_by_minors(x))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, 2], [3, math.nan]], math.nan),
        ([[0, 1], [math.nan, 1]], math.nan),
        ([[math.inf, 0], [0, -2]], -math.inf),
        # Elimination stops at a column of zeros.
        ([[0, 1], [0, math.nan]], 0),
        ([[0, 1], [0, math.inf]], 0),
    ],
)
@pytest.mark.parametrize("padding", [0, 1, 2, 18])
def test_determinants_of_matrices_that_are_not_finite(rows, expected, padding):
    x = torch.block_diag(torch.eye(padding), torch.tensor(rows))
    determinant, _ = determinant_and_gradient(x)
    torch.testing.assert_close(determinant, torch.tensor(float(expected)), equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_integer_products_wrap_as_in_eager(dtype):
    twins = Twins(stateless(lambda a, b: [a @ b, b.mT @ a.mT, a[..., ::2] @ b[::2]]))
    limits = torch.iinfo(dtype)
    # A worker takes 96 rows at a time.
    for shapes in (((3, 5), (5, 7)), ((2, 97, 300), (300, 9))):
        twins.step(*(torch.randint(limits.min, limits.max, s, dtype=dtype) for s in shapes))
    assert not twins.report.aten_ops
