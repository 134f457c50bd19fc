"""Operators whose work is divided by data: experts, bags, bins, alignments and packed sequences."""

import copy
import itertools

import providers
import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401
from checker import Checker, by_columns
from harness import Lambda, Twins, stateless, strict, variable
from torch import nn
from torch.nn.utils import rnn


def not_on_cuda_tensors(reason):
    return pytest.mark.skipif(providers.device != "cpu", reason=reason)


LENGTHS_ON_THE_CPU = not_on_cuda_tensors("torch refuses lengths that are on a GPU")


def assert_native(module, make_arguments, sizes=(5, 8, 6), **tolerances):
    twins = Twins(module if isinstance(module, nn.Module) else stateless(module), **tolerances)
    for size in sizes:
        twins.step(*make_arguments(size))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})
    return twins


def by_loop(x, weights, ends):
    pieces = x.tensor_split(ends.long())
    return torch.cat([*map(torch.matmul, pieces, weights), pieces[-1] @ weights[0] * 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_product_on_both_sides_of_its_blocks(dtype, is_transposed):
    def through(product):
        return lambda x, w, ends: product(x, w.mT if is_transposed else w, ends)

    checker = Checker(
        through(torch.ops.transformers.grouped_mm_fallback), (by_columns, torch.clone)
    )
    checker.eager = stateless(through(by_loop))
    for ends, k, n in ([3, 3, 9], 5, 7), ([0, 150, 430, 431], 300, 70), ([20, 33], 16, 2100):
        weights = variable(len(ends), *((n, k) if is_transposed else (k, n)), dtype=dtype)
        checker(variable(ends[-1] + 2, k, dtype=dtype), weights, torch.tensor(ends).int())
        assert checker.steps("ortt::RaggedMatMulGrad")


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped product")
def test_torchs_grouped_product():
    twins = Twins(stateless(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends)))
    for n in (5, 8, 6):
        twins.step(variable(n, 8), variable(3, 16, 8), torch.tensor([1, n - 2, n]).int())
    aten_ops = {} if providers.device == "cpu" else {"aten._grouped_mm.default": 1}
    assert (twins.report.captures, twins.report.aten_ops) == (1, aten_ops)


@pytest.mark.parametrize("ends", [[3, 2], [-1, 2], [2, 9]], ids=str)
def test_groups_that_do_not_fit_the_rows_never_reach_the_kernel(ends):
    module = strict(stateless(torch.ops.transformers.grouped_mm_fallback))
    with pytest.raises(RuntimeError, match=r"ends must rise|size|shape"):
        module(torch.ones(4, 3), torch.ones(2, 3, 3), torch.tensor(ends))


def test_counts():
    def counts(x, i):
        weighted = [i.bincount(w, 3) for w in (x.detach(), x.detach().double(), i)]
        bins = [x.detach().histc(7, -1, 1.1), i.float().histc(9, 0, 8), i.double().histc(3, 2, 5)]
        return *weighted, i.bincount(), i.int().bincount(minlength=20), i[:0].bincount(), *bins

    assert_native(counts, lambda n: (variable(n * 99), torch.randint(n + 2, (n * 99,))))


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("includes_self", [False, True])
def test_scatter_reduce_with_ties(how, includes_self):
    def scatter(x, places, source):
        pairs = (x, source), (x.long(), source.long())
        return [a.scatter_reduce(0, places, b, how, include_self=includes_self) for a, b in pairs]

    whole = lambda *shape: torch.randint(-2, 3, shape).double().requires_grad_()
    assert_native(scatter, lambda n: (whole(n, 9), torch.randint(n - 1, (12, 9)), whole(12, 9)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("padding", "has_end"), [(None, False), (2, True), (-1, False)])
def test_embedding_bag(mode, padding, has_end):
    layer = nn.EmbeddingBag(5, 6, mode=mode, padding_idx=padding, include_last_offset=has_end)
    layer.weight.data = layer.weight.data.round()

    def arguments(n):
        offsets = torch.tensor([0, 0, 1, n, n, *[3 * n] * (1 + has_end)])
        return torch.randint(5, (3 * n,)), offsets, variable(3 * n) if mode == "sum" else None

    assert_native(copy.deepcopy(layer), arguments)
    assert_native(layer, lambda n: (torch.randint(5, (4, n), dtype=torch.int32),))


@not_on_cuda_tensors("the stand-in has no sparse tensors")
@pytest.mark.parametrize(
    "lookup",
    [
        lambda m, i: m.bag(i),
        lambda m, i: m.table(i).sum(1),
        lambda m, i: m.table.weight.gather(0, i, sparse_grad=True),
    ],
    ids=["EmbeddingBag", "Embedding", "gather"],
)
def test_sparse_gradients_stay_sparse(lookup):
    tables = {"bag": nn.EmbeddingBag(9, 4, sparse=True), "table": nn.Embedding(9, 4, sparse=True)}
    module = Lambda(lambda m, i: m.head(lookup(m, i)), head=nn.Linear(4, 2), **tables)
    twins = Twins(module, fallback="warn")
    with pytest.warns(UserWarning, match="in pieces, because a lookup has sparse gradients"):
        for rows in (3, 5):
            twins.step(torch.randint(9, (rows, 4)))
    assert sum(p.grad.is_sparse for p in module.parameters() if p.grad is not None) == 1
    assert twins.report.piecewise_calls == 2


def ctc_arguments(n, is_flat=False, dtype=torch.float64):
    """With a repeated label, an empty target, an empty input and a target that cannot fit."""
    targets = torch.randint(1, 4, (n, 6))
    targets[0, :3] = 2
    lengths = torch.tensor([4, 0, 0, 6, *range(1, n - 3)])
    frames = torch.tensor([2 * n, 3, 0, 5, *[2 * n - 1] * (n - 4)])
    flat = targets[torch.arange(6) < lengths[:, None]]
    return variable(2 * n, n, 5, dtype=dtype), flat if is_flat else targets, frames, lengths


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("is_flat", "zeroes"), [(False, False), (True, True)])
def test_ctc_loss(reduction, is_flat, zeroes):
    loss = lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest, 4 * zeroes, reduction, zeroes)
    assert_native(loss, lambda n: ctc_arguments(n, is_flat))


def test_ctc_loss_of_scores_that_are_not_normalised_and_of_listed_lengths():
    def loss(x, targets, *_):
        single = F.ctc_loss(x[:, 0], targets[0], (5,), (6,), reduction="none", zero_infinity=True)
        return single, F.ctc_loss(x[:, :2], targets[:2], [x.shape[0]] * 2, [3, 2])

    assert_native(loss, lambda n: ctc_arguments(n, dtype=torch.float32), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("position", "value"), [(2, 99), (3, 7), (3, -1)])
def test_ctc_loss_raises_eagers_error_for_bad_lengths(position, value):
    arguments = ctc_arguments(5)
    arguments[position][0] = value
    with pytest.raises(RuntimeError, match="Expected"):
        strict(nn.CTCLoss())(*arguments)


def test_ctc_loss_has_no_second_derivative():
    x, *rest = ctc_arguments(5)
    loss = strict(nn.CTCLoss(zero_infinity=True))(x, *rest)
    with pytest.raises((RuntimeError, NotImplementedError), match="CtcLossGrad"):
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()


def lengths_for(n):
    return torch.randint(1, n + 1, (n - 1,))


@LENGTHS_ON_THE_CPU
@pytest.mark.parametrize(
    ("layer", "is_deep", "is_sorted"), list(itertools.product([nn.GRU, nn.LSTM], *[[0, 1]] * 2))
)
def test_packed_sequences(layer, is_deep, is_sorted):
    def forward(m, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=bool(is_sorted))
        result, state = m.layer(packed)
        total = {"total_length": x.shape[1]} if is_deep else {}
        return rnn.pad_packed_sequence(result, True, -1.0, **total), state, result.data

    def arguments(n):
        lengths = lengths_for(n)
        return variable(n - 1, n + 2, 3), lengths.sort(descending=True)[0] if is_sorted else lengths

    module = Lambda(forward, layer=layer(3, 4, 1 + is_deep, bidirectional=bool(is_deep)))
    assert_native(module, arguments, rtol=1e-4, atol=1e-5)


@LENGTHS_ON_THE_CPU
def test_packed_integers_keep_their_type():
    def forward(ids, lengths):
        packed = rnn.pack_padded_sequence(ids, lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(packed, True, -100)

    twins = Twins(stateless(forward))
    for n in (3, 4):
        twins.step(torch.randint(1 << 40, (n - 1, n + 2)), lengths_for(n))


@LENGTHS_ON_THE_CPU
def test_packed_sequence_as_an_argument():
    def arguments(n):
        rows = [torch.randn(int(length), 3) for length in (n, 2, *lengths_for(n))]
        return rnn.pack_sequence(rows, enforce_sorted=False), torch.randn(1, n + 1, 4)

    assert_native(nn.GRU(3, 4), arguments, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("lengths", "words"), [([2, 3], "sorted"), ([2, 0], "greater than 0")])
def test_bad_lengths_raise_eagers_error(lengths, words):
    module = strict(stateless(lambda x, n: rnn.pack_padded_sequence(x, n).data))
    module(torch.ones(3, 2, 4), torch.tensor([3, 2]))
    with pytest.raises(RuntimeError, match=words):
        module(torch.ones(3, 2, 4), torch.tensor(lengths))


@not_on_cuda_tensors("these make CPU tensors")
def test_legacy_constructors():
    def forward(x):
        zeros = torch.FloatTensor(x.shape[1]).zero_()
        return x[:, torch.LongTensor([0, 2])] * torch.FloatTensor([1, 2]), x + zeros

    twins = Twins(stateless(forward)).step(variable(3, 4)).step(variable(5, 4))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})
