"""create_graph=True, and torch.cond."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, around, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import report


def penalised(module, x):
    """The gradients of a loss with a gradient penalty."""
    x = x.detach().requires_grad_()
    y = module(x, torch.linspace(0, 1, x.shape[0], dtype=x.dtype))
    (slope,) = torch.autograd.grad(y[-1].sum(), x, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    only = torch.autograd.grad(
        penalty, [*module.parameters()], retain_graph=True, allow_unused=True
    )
    (penalty + y[0].mean()).backward()
    return slope, only, x.grad, [p.grad for p in module.parameters()], dict(module.state_dict())


def critic(*layers):
    def forward(m, x, target):
        features = m.layers(x).flatten(1)
        score = features.mean(1)
        return features, F.binary_cross_entropy(score.sigmoid(), target, reduction="none") + score

    return Lambda(forward, layers=nn.Sequential(*layers))


def first_of(layer):
    return Lambda(lambda m, x: m.layer(x)[0], layer=layer)


CRITICS = {
    "mlp": lambda: (critic(nn.Linear(4, 8), nn.Softplus(), nn.LayerNorm(8), nn.Linear(8, 2)), [4]),
    "cnn": lambda: (
        critic(
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3, padding=1)),
            *(nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.MaxPool2d(2), nn.Conv2d(4, 2, 2)),
        ),
        [2, 6, 6],
    ),
    "attention": lambda: (
        critic(nn.TransformerEncoderLayer(4, 2, 8, 0, "gelu"), nn.Tanh()),
        [3, 4],
    ),
    "recurrent": lambda: (critic(first_of(nn.GRU(4, 3)), first_of(nn.LSTM(3, 2))), [2, 4]),
}


@pytest.mark.parametrize("name", CRITICS)
def test_gradient_penalty_matches_eager(name):
    module, shape = CRITICS[name]()
    twins = Twins(module.double())
    for batch in (3, 5):
        x = variable(batch, *shape, dtype=torch.float64)
        # Eager's fused attention has no second derivative.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            expected, actual = (penalised(twin, x) for twin in twins)
        torch.testing.assert_close(actual, expected)
    assert twins.report.runtime_calls == 2


def test_any_order():
    module = strict(stateless(lambda x, y: (x * y).sin() * x))
    x, y = variable(3, dtype=torch.float64), variable(3, dtype=torch.float64)
    slopes = lambda x, y: torch.autograd.grad(module(x, y).sum(), [x, y], create_graph=True)
    assert torch.autograd.gradgradcheck(slopes, (x, y))


def test_dropout_keeps_its_mask():
    x = variable(200)
    y = strict(stateless(lambda x: F.dropout(x, 0.5) ** 2))(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], (y != 0) * 8.0)


def test_input_changed_since_forward_is_refused():
    x, shift = variable(3), torch.randn(3)
    y = strict(stateless(lambda x, shift: (x + shift).exp() * 2))(x, shift)
    shift.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_host_nodes_are_refused():
    x = variable(3, 4)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(strict(around(torch.digamma))(x).sum(), x, create_graph=True)


def branching(cond):
    def forward(m, x):
        def inner(x):
            y = cond(x.max() > 2, lambda x: x * m.gain, lambda x: x.repeat(2, 1).sin(), (x,))
            return y, y.sum()

        y, total = cond(x.sum() > 0, inner, lambda x: (m.layer(x).relu_(), x.mean()), (x,))
        return y.reshape(-1, x.shape[1]) * total

    torch.manual_seed(0)
    return Lambda(forward, layer=nn.Linear(4, 4), gain=weight(4))


def test_cond_becomes_an_if():
    # Eager's own torch.cond compiles its branches, which takes seconds.
    plain = branching(lambda flag, yes, no, operands: (yes if flag else no)(*operands))
    module = strict(branching(torch.cond))
    for x in (torch.rand(3, 4), -torch.rand(5, 4), torch.rand(2, 4) + 3):
        results = []
        for twin in (module, plain):
            y = twin(x.requires_grad_())
            sources = [x, *twin.parameters()]
            results.append((y, torch.autograd.grad(y.sum(), sources, materialize_grads=True)))
        torch.testing.assert_close(*results)
    assert (report(module).captures, report(module).aten_ops) == (1, {})


def test_branch_that_is_not_taken_does_not_run(tmp_path):
    pick = lambda x, i: torch.cond(
        i.max() < len(x), lambda: x.index_select(0, i), lambda: x * 2, ()
    )
    x = variable(3)
    module, indices = strict(stateless(pick)), torch.tensor([0, 7])
    torch.testing.assert_close(module(x, indices), x * 2)
    module.export(tmp_path / "model.onnx", x, indices)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert "If" in operators and "Mul" not in operators


@pytest.mark.parametrize(
    ("yes", "message"),
    [
        (lambda x: x.mul_(2) + 1, "changes a tensor from outside"),
        (torch.digamma, "calls back to torch"),
        (lambda x: x.sum(), "same types and ranks"),
    ],
)
def test_branch_that_an_if_cannot_hold_is_refused(yes, message):
    module = strict(stateless(lambda x: torch.cond(x.sum() > 0, yes, torch.sin, (x + 1,))))
    with pytest.raises(RuntimeError, match=message):
        module(torch.randn(3))
