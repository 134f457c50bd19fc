"""Sizes that change from call to call, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, NearTwins, Twins, stateless, variable
from torch import nn


def test_one_capture_serves_every_batch_and_length():
    twins = NearTwins(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True))
    for shape in ((4, 4), (2, 9), (7, 3), (8, 8)):
        twins.step(variable(*shape, 8))
    assert twins.report.captures == 1
    assert (
        twins.step(variable(1, 5, 8))
        .step(variable(1, 6, 8))
        .step(variable(3, 5, 8))
        .report.captures
        == 2
    )


def test_run_that_starts_at_one_or_meets_an_empty_batch():
    twins = Twins(nn.Linear(4, 2))
    for rows in (1, 5, 1, 6, 0):
        twins.step(variable(rows, 4))
    assert twins.report.captures == 3


def test_branch_on_a_shape_holds_only_under_its_guard():
    twins = Twins(stateless(lambda x: x * 2 if x.shape[0] > 4 and x.shape[1] % 2 else x * 3))
    for shape in ((5, 3), (3, 3), (9, 5), (4, 7), (6, 4)):
        twins.step(variable(*shape))
    assert twins.report.captures == 3


def test_guard_that_holds_an_or_leaves_the_others_in_force():
    def scaled_heads(x):
        batch, length, width = x.shape
        heads = x.view(batch * 4, length, width // 4)
        return heads * heads.shape[-1] ** -0.5

    twins = Twins(stateless(scaled_heads))
    for shape in ((3, 8, 16), (3, 9, 16), (3, 9, 12), (2, 5, 32), (3, 8, 16)):
        twins.step(variable(*shape))


def test_branch_on_either_of_two_sizes_is_guarded_beside_another():
    def forward(x):
        x = x * 2 if (x.shape[0] > 4) | (x.shape[1] > 4) else x * 3
        return x.sin() if x.shape[2] % 2 else x.cos()

    twins = Twins(stateless(forward))
    for shape in ((5, 2, 3), (5, 2, 4), (2, 5, 4), (2, 2, 4), (2, 5, 3), (2, 2, 3)):
        twins.step(variable(*shape))
    assert twins.report.captures == 4


def test_size_that_lowering_fixes_is_guarded():
    Twins(nn.AvgPool2d(2)).step(variable(2, 3, 4, 4)).step(variable(2, 5, 4, 4))


def test_sizes_that_depend_on_data():
    def forward(m, x, labels, keep):
        return F.binary_cross_entropy(m.body(x[keep]), labels[keep], reduction="sum"), m.loss(
            m.body(x[keep]), labels[keep]
        )

    body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    twins = Twins(Lambda(forward, body=body, loss=nn.BCELoss()))
    for count in (5, 0, 1, 9):
        twins.step(variable(9, 4), torch.rand(9, 1).round(), torch.randperm(9) < count)
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


def test_top_k_routing_with_idle_experts():
    def forward(m, x):
        share, chosen = m.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(m.experts):
            token, rank = torch.where(chosen == index)
            out.index_add_(0, token, expert(x[token]) * share[token, rank, None])
        return out

    twins = Twins(
        Lambda(
            forward, gate=nn.Linear(4, 6), experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        )
    )
    for rows in (9, 2, 3, 20):
        twins.step(variable(rows, 4))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


def test_size_read_out_of_a_tensor():
    twins = Twins(
        stateless(lambda x, n: (x[:, : n.max().item()] * 2, torch.arange(n.sum()) * x.sum().item()))
    )
    for lengths in ([1, 3], [2, 2], [0, 0], [9, 1]):
        twins.step(variable(2, 4), torch.tensor(lengths))
    assert twins.report.captures == 1


def test_batch_norm_of_rows_that_depend_on_data():
    twins = Twins(Lambda(lambda m, x, keep: m.norm(x[keep]), norm=nn.BatchNorm1d(4)))
    for count in (5, 0, 9):
        twins.step(variable(9, 4), torch.arange(9) < count)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        twins.ours(variable(9, 4), torch.arange(9) < 1)


def test_len_does_not_fix_the_batch_size():
    twins = Twins(stateless(lambda x: x.view(len(x), -1) / len(x) * len(x.shape)))
    assert twins.step(variable(3, 2, 2)).step(variable(5, 2, 2)).report.captures == 1
    assert "len" not in globals()


def test_traced_sizes_pass_for_numbers():
    def forward(x):
        pair = (x.shape[0],) * 2 if isinstance(x.shape[0], int) else x.shape[0]
        return x.new_ones(pair) * {"3": 5}.get(f"{x.shape[1]}", 7)

    Twins(stateless(forward)).step(variable(2, 3)).step(variable(4, 3)).step(variable(4, 5))


def test_stock_decoder_with_a_causal_mask():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, 0.0, batch_first=True), 1)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    NearTwins(decoder).step(variable(2, 3, 8), variable(2, 5, 8), tgt_mask=mask)


def test_loss_over_two_masks():
    twins = Twins(stateless(lambda x, y: F.binary_cross_entropy(x[y > 0.5].sigmoid(), y[y > 0.5])))
    twins.step(variable(9), torch.rand(9)).step(variable(7), torch.rand(7))


def test_squeeze_of_a_computed_size():
    twins = Twins(stateless(lambda x: x.chunk(2, 1)[1].squeeze() * 2))
    for length in (3, 5, 2, 3):
        twins.step(variable(4, length, 2))
