"""The GPU kernels at the sizes where their method changes, which the operator tables miss."""

import itertools

import graphs
import numpy as np
import providers
import pytest
import torch
from checker import Checker, assert_near
from harness import Twins, observe_step, stateless, strict, variable
from torch.nn import functional as F

from onnxruntime_training import _C, ORTModule, profile, report

pytestmark = pytest.mark.usefixtures("gpu")


def wide(*shape):
    return variable(*shape, dtype=torch.float64)


def on_device(twins):
    assert "cpu" not in twins.report.nodes_by_provider
    assert not twins.report.aten_ops


# The number of lanes that reduce one row doubles after 2, 4, 8, 16, 131, 259 and 515 terms.
AROUND_TEAMS = [size + step for size in (2, 4, 8, 16, 131, 259, 515) for step in (0, 1)]


def test_reductions_of_few_and_of_many_terms():
    twins = Twins(stateless(lambda x: [x.sum(0), x.sum(1), x.sum(), x.amax(0), x.argmin(1)]))
    shapes = [(2, 2), (3, 9001), (9001, 3), (257, 33), (70000, 2), (300, 300)]
    shapes += [(9, size) for size in AROUND_TEAMS]
    # Each of 256 lanes takes 32 terms, so a contiguous maximum is split into pieces of 8192.
    shapes += [(3, 8192), (3, 8193), (64, 128)]
    # The more columns are reduced, the fewer lanes each has, and the shorter its pieces are.
    pieces = {2: 4096, 4: 2048, 5: 1024, 16: 512, 17: 256, 32: 256}
    shapes += [(terms + step, columns) for columns, terms in pieces.items() for step in (0, 1)]
    # Beyond 256 pieces of 256 terms, the partial results are split into pieces too.
    shapes += [(65536, 17), (65537, 17)]
    for shape in shapes:
        on_device(twins.step(wide(*shape)))


def test_rows_that_are_short_and_long():
    def rows(x, labels):
        return [x.softmax(1), x.log_softmax(1), F.cross_entropy(x, labels), x.cumsum(1)]

    twins = Twins(stateless(rows))
    shapes = [(300, 2), (9, 33), (3, 257), (2, 5000), *((9, size) for size in AROUND_TEAMS)]
    # A work-group has 256 lanes, which take eight rows of 32.
    shapes += [(7, 32), (8, 32), (9, 32)]
    # A running sum takes one more launch after each power of 16.
    shapes += [(2, size + step) for size in (256, 4096, 65536) for step in (0, 1)]
    for shape in shapes:
        on_device(twins.step(wide(*shape), torch.randint(shape[1], shape[:1])))


@pytest.mark.parametrize("disabled", ["", "narrow-indices"])
def test_many_updates_to_few_rows(monkeypatch, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)
    twins = Twins(stateless(lambda table, ids: F.embedding(ids, table).sin()))
    sizes = [(5, 7), (64, 1), (65, 1), (257, 3), (5000, 2), (5000, 900)]
    # Keys are sorted in runs of 256, which are merged in pairs.
    sizes += [(256, 3), (512, 40), (513, 40)]
    # Updates are joined 64 at a time, with one more launch after each power of 64.
    sizes += [(4096, 1), (4097, 1), (4097, 70), (64**3, 2), (64**3 + 1, 2)]
    for count, rows in sizes:
        on_device(twins.step(wide(rows + 1, 3), torch.randint(rows, (count,))))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_with_repeated_indices(reduction):
    random = np.random.default_rng(0)
    feeds = {"x": random.integers(-9, 9, 5), "at": random.integers(-5, 4, 4500)}
    feeds["new"] = random.integers(-999, 999, 4500) | 1
    expected = feeds["x"].copy()
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    if reduction == "none":
        for index, value in zip(feeds["at"], feeds["new"], strict=True):
            expected[index] = value
    else:
        combine[reduction].at(expected, feeds["at"], feeds["new"])
    scatter = graphs.node("ScatterElements", list(feeds), ["y"], reduction=reduction)
    (actual,) = graphs.compiled(graphs.model([scatter], feeds, ["y"]))(feeds.values())
    np.testing.assert_array_equal(actual, expected)


def test_transposing_copies():
    twins = Twins(stateless(lambda x: [x.permute(2, 0, 1).flatten(), x.transpose(1, 2).flatten()]))
    shapes = [(2, 16, 16), (3, 17, 35), (9, 40, 8)]
    # Tiles are 16 by 16, and are used if both sides have at least 8 elements.
    shapes += [(2, 7, 8), (2, 8, 7), (2, 8, 8), (2, 15, 17), (3, 32, 33), (3, 33, 32)]
    for shape in shapes:
        on_device(twins.step(variable(*shape)))


def test_operands_at_offsets_and_with_gaps():
    def inner(x, ids):
        x = x[1:, 1:, 1:-1]
        return [x.sum(2), x.amax(1), x.softmax(2), x.mT.flatten(), x.index_select(1, ids)]

    check = Checker(inner, [torch.clone])
    # These straddle the tiles of a transposition, the pieces of each kind of reduction, and the
    # fan-in and the runs of a scatter.
    sizes = [(7, 8, 64), (8, 8, 65), (256, 17, 256), (257, 17, 257), (2, 8192, 3), (2, 8193, 3)]
    for rows, columns, count in sizes:
        check(wide(3, rows + 1, columns + 2), torch.randint(rows, (count,)))
    assert "cpu" not in report(check.ours).nodes_by_provider


def test_products_in_each_layout():
    def products(a, b):
        return [
            a @ b,
            a[:, :1] @ b,
            (b.mT @ a.mT).mT,
            a.transpose(0, 1) @ b[0, 0],
            a[0, 0] @ b[..., ::2],
        ]

    twins = Twins(stateless(products), rtol=1e-4, atol=1e-4)
    for m, k, n in ((5, 7, 6), (70, 33, 130)):
        on_device(twins.step(variable(2, 3, m, k), variable(2, 3, k, n)))


def test_chain_with_more_operands_than_a_kernel_can_take():
    twins = Twins(stateless(lambda *xs: sum(a * b for a, b in itertools.pairwise(xs))))
    on_device(twins.step(*(wide(2, 3, 2 if i % 2 else 1, 2) for i in range(24))))


# OpenCL guarantees 1024 bytes of kernel arguments, enough for 26 matrices. A longer chain is cut
# every 24, 12, 6 or 1 steps, whichever fits at that rank.
@pytest.mark.parametrize(("count", "rank"), [(25, 2), (26, 2), (25, 3), (13, 6), (8, 12)])
def test_chains_around_the_limit_on_arguments(count, rank):
    random = np.random.default_rng(0)
    feeds = {f"x{i}": random.integers(-999, 999, (2,) * rank) for i in range(count)}
    # One operand is transposed, so that the axes cannot merge and each has its strides.
    nodes = [graphs.node("Transpose", ["x0"], ["y0"])]
    nodes += [graphs.node("Add", [f"y{i - 1}", f"x{i}"], [f"y{i}"]) for i in range(1, count)]
    model = graphs.model(nodes, feeds, [f"y{count - 1}"])
    program = _C.Program(model.SerializeToString(), [], providers.environment())
    inputs = list(map(torch.from_numpy, feeds.values()))
    profile = _C.Profile()
    (actual,), _ = program.forward(inputs, None, 2, profile)
    first, *others = feeds.values()
    np.testing.assert_array_equal(actual, first.T + sum(others))
    assert "cpu" not in program.nodes_by_provider()
    if (count, rank) == (25, 2):
        assert [event[0] for event in profile.events()].count("ortt::FusedElementwise") == 1


@pytest.mark.parametrize("rank", [12, 13])
def test_most_axes(rank):
    check = Checker(lambda x, y: x * y, [torch.clone])
    check(wide(*[2] * rank), wide(*[1 + axis % 2 for axis in range(rank)]))
    # The CPU takes tensors with more than 12 axes.
    assert ("cpu" in report(check.ours).nodes_by_provider) == (rank > 12)


@pytest.fixture
def attention_by_products(monkeypatch):
    """Wide heads get this method, but they would make these tests slow."""
    monkeypatch.setenv("ORTT_DISABLE", "attention-tiles")


@pytest.mark.usefixtures("attention_by_products")
@pytest.mark.many_kernels
def test_teams_of_attention():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q[1:], k[1:], v[1:], mask, enable_gqa=True)

    check = Checker(attend, [torch.clone])
    for keys in AROUND_TEAMS:
        mask = torch.rand(2, 1, 5, keys) < 0.8
        check(wide(3, 4, 5, 8), wide(3, 2, keys, 8), wide(3, 2, keys, 3), mask)
    assert "cpu" not in report(check.ours).nodes_by_provider


# A block holds as many key heads as fit in 2^26 scores. These sizes give one block of four heads,
# blocks of three and one, and blocks of a single head that exceeds the limit by itself.
@pytest.mark.long
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(2, 2048, 4096), (2, 2048, 4097), (1, 4096, 8193)]
)
@pytest.mark.usefixtures("attention_by_products")
def test_blocks_of_attention(batch, queries, keys):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, k, v = wide(batch, 4, queries, 4), wide(batch, 2, keys, 4), wide(batch, 2, keys, 3)
    check = Checker(attend, [torch.clone])(q, k, v, torch.rand(batch, 4, 1, keys) < 0.8)
    assert "cpu" not in report(check.ours).nodes_by_provider


@pytest.mark.long
@pytest.mark.usefixtures("attention_by_products")
def test_second_block_of_attention_drops_what_the_cpu_drops():
    def dropped(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)

    # Three heads have just over 2^26 scores, so the third is in a block of its own.
    results, inputs = [], [wide(1, 3, 4730, 4) for _ in range(3)]
    for module in (strict(stateless(dropped)), ORTModule(stateless(dropped), fallback="error")):
        torch.manual_seed(1)
        step = observe_step(module, inputs, {})
        results.append(step["outputs"] + step["input gradients"])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


@pytest.mark.long
def test_sum_whose_pieces_come_in_pieces():
    check = Checker(lambda x: (x * x).sum(), [torch.clone])
    # One launch adds the results of up to 8192 pieces of 8192 terms.
    for size in (2**26, 2**26 + 1):
        check(variable(size))


# A block of the fused output layer has at most 2^27 logits.
@pytest.mark.parametrize("rows", [300, 8200])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.many_kernels
def test_output_layer_in_blocks(rows, is_trained):
    ours = strict(stateless(lambda x, w, b, labels: F.cross_entropy(F.linear(x, w, b), labels)))
    w, b = (torch.randn(shape).requires_grad_(is_trained) for shape in ((16400, 4), 16400))
    labels = torch.randint(16400, (rows,)).where(torch.rand(rows) < 0.9, -100)
    inputs = variable(rows, 4), w, b, labels
    with profile(ours) as recorded:
        actual = observe_step(ours, inputs, {})
    torch.testing.assert_close(actual, observe_step(ours.module, inputs, {}))
    losses = [e.description for e in recorded._events if e.operator.startswith("ortt::CrossE")]
    assert any(f"[{rows}, 16400]" in step for step in losses) == (rows == 300)


@pytest.mark.long
def test_narrow_and_wide_indices():
    def wide_kernels():
        return {k for k in providers.environment().generated_kernels() if "typedef i64 I;" in k}

    ours = strict(stateless(lambda x: [x + x[0], x.amax(1), x.mT.flatten()]))
    # Indices have 64 bits from 2^29 elements.
    for rows, is_wide in ((2**15 - 1, False), (2**15, True)):
        before = wide_kernels()
        x = torch.randint(100, (rows, 2**14), dtype=torch.uint8)
        x[:, -1] += 100
        total, largest, turned = ours(x)
        assert torch.equal(total, x + x[0])
        assert torch.equal(largest, x.amax(1))
        assert torch.equal(turned, x.mT.flatten())
        assert bool(wide_kernels() - before) == is_wide
    assert "cpu" not in report(ours).nodes_by_provider


@pytest.mark.parametrize("disabled", ["", "attention-tiles"])
def test_dropout_draws_what_the_cpu_draws(monkeypatch, disabled):
    monkeypatch.setenv("ORTT_DISABLE", disabled)

    def dropped(q, k):
        weights = {"dropout_p": 0.3, "is_causal": True, "enable_gqa": True}
        return F.dropout(F.scaled_dot_product_attention(q, k, k.sin(), **weights), 0.4)

    results, inputs = [], (wide(2, 4, 37, 8), wide(2, 2, 37, 8))
    for module in (ORTModule(stateless(dropped), fallback="error"), strict(stateless(dropped))):
        torch.manual_seed(1)
        results.append(observe_step(module, inputs, {}))
    assert "cpu" not in report(module).nodes_by_provider
    assert 0.3 < (results[1]["outputs"][0] == 0).double().mean() < 0.5
    torch.testing.assert_close(*results)
