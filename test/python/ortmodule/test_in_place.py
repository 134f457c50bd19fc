"""In-place operations, views and aliases."""

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, stateless, strict, variable, weight
from torch import nn

from onnxruntime_training import ORTModule


def through_views(x):
    h = x * 2
    row, flat = h[0], h.view(-1)
    h[:, 1:3] *= x[:, :2].sin()
    h.T[0].add_(5)
    h.chunk(2, 1)[1].detach().mul_(3)
    flat[-1] = 7
    return h + 0, row + 0, flat.cos()


def slice_assignment(x):
    out = torch.zeros(x.shape[0], 6)
    out[:, ::2] = x[:, :3].exp()
    out[0] = 1
    out[out > 2] = 0
    return out


def without_gradient(x):
    h = x * 2
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h * 3


def eval_dropout_is_an_alias(x):
    h = x * 2
    F.dropout(h, training=False).add_(1)
    h.contiguous().mul_(2)
    h.T.contiguous().zero_()
    h.clone().zero_()
    return h.unsqueeze_(0)


def through_an_expansion(x):
    h = x * 1
    spread = h.expand(3, -1, -1)
    spread[0].add_(1)
    h.T[None].expand(2, -1, -1)[1:] *= 2
    spread[-1, :, 1:].mul_(x[:, :3])
    h.unfold(1, 2, 1)[:, 1].neg_()
    return spread * 2, spread


def into_out(x):
    h = x.detach()
    wide = torch.zeros(2, *x.shape)
    torch.mul(h, 2, out=wide[1])
    return wide, torch.div(h, 3, out=torch.empty(0)), torch.add(h, 1, out=h.clone()) * x


def change_the_input(x):
    before = x.clone()
    x[1:].mul_(2).relu_()
    return before * before + x


@pytest.mark.parametrize("needs_grad", [True, False])
@pytest.mark.parametrize(
    "forward",
    [
        through_views,
        slice_assignment,
        without_gradient,
        eval_dropout_is_an_alias,
        through_an_expansion,
        change_the_input,
        torch.Tensor.zero_,
    ],
)
def test_matches_eager(forward, needs_grad):
    twins = Twins(stateless(forward))
    for rows in (3, 5):
        twins.step(torch.randn(rows, 4, requires_grad=needs_grad))
    assert (twins.report.captures, twins.report.aten_ops) == (1, {})


def test_buffers_and_parameters_change_once_for_each_call():
    def forward(m, x):
        m.count += 1
        m.mean.lerp_(x.detach().mean(0), 0.5)
        m.w.data.clamp_(-0.5, 0.5)
        return x * m.w + m.count

    module = Lambda(
        forward, count=torch.zeros((), dtype=torch.int64), mean=torch.zeros(4), w=weight(4)
    )
    count = module.count
    assert Twins(module).step(variable(3, 4)).step(variable(3, 4)).ours.count is count
    assert count == 2


def test_capture_draws_no_random_number_and_failed_capture_changes_nothing():
    state = torch.get_rng_state()
    strict(nn.Identity())(torch.ones(2))
    module = strict(
        Lambda(
            lambda m, x: (m.count.add_(1), x.add_(torch.rand(2)), float(x[0])),
            count=torch.zeros(()),
        )
    )
    x = torch.zeros(2)
    with pytest.raises(RuntimeError, match="branches on"):
        module(x)
    assert (module.count, x.tolist()) == (0, [0, 0])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fallback", ["warn", "error"])
@pytest.mark.parametrize(
    "forward", [lambda m, x: x.add_(1), lambda m, x: m.w.add_(1) * x, lambda m, x: x[0].add_(1)]
)
def test_in_place_on_a_leaf_raises_torchs_error(forward, fallback):
    module = ORTModule(Lambda(forward, w=weight(2)), fallback=fallback)
    x = variable(2)
    before = x.detach().clone()
    with pytest.raises(
        RuntimeError, match="leaf Variable that requires grad is being used in an in-place"
    ):
        module(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("victim", ["input", "output", "weight"])
def test_changing_a_saved_tensor_is_caught(victim):
    for module in Twins(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())):
        x = variable(3, 4)
        y = module(x)
        with torch.no_grad():
            {"input": x, "output": y, "weight": module[0].weight}[victim].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_changing_what_backward_does_not_need_is_allowed():
    gradients = []
    for module in Twins(Lambda(lambda m, x: x.clone() * m.w + (x * 2) * m.w, w=weight(4))):
        x = torch.ones(3, 4)
        y = module(x)
        x.zero_()
        y.mul_(3).sum().backward()
        gradients.append(module.w.grad)
    torch.testing.assert_close(*gradients)


def test_outputs_share_memory_as_in_eager():
    module = strict(stateless(lambda x: (x, x[1:].T, (h := x * 2), h[: x.shape[0] - 1], h)))
    for rows in (4, 6):
        x = torch.zeros(rows, 2)
        same, view, h, part, again = module(x)
        x += 1
        h += 5
        assert same is x
        assert again is h
        assert torch.equal(view, torch.ones(2, rows - 1))
        assert torch.equal(part, torch.full((rows - 1, 2), 5.0))


def test_same_tensor_twice_and_then_two_tensors():
    twins = Twins(stateless(lambda a, b: a.add_(1) + b))
    x = variable(3)
    twins.step(x, x).step(x, variable(3)).step(x, x)
    assert twins.report.captures == 2


def test_overlapping_inputs():
    def run(module):
        base = torch.arange(6.0)
        return module(base[:4], base[2:]), base

    torch.testing.assert_close(*map(run, Twins(stateless(torch.mul))))
    with pytest.warns(UserWarning, match="shares memory"):
        torch.testing.assert_close(
            *map(run, Twins(stateless(lambda a, b: a.mul_(2) + b), fallback="warn"))
        )


def test_data_changed_after_use_runs_eagerly():
    def forward(x):
        y = x.sigmoid()
        y.data.mul_(0.5)
        return y

    with pytest.warns(UserWarning, match=r"changes the \.data"):
        Twins(stateless(forward), fallback="warn").step(variable(3))


def test_buffer_that_a_later_call_changes_is_caught():
    def forward(m, x):
        return m.total.add_(1) + x if m.training else m.total * x

    for module in Twins(Lambda(forward, total=torch.ones(2))):
        y = module.eval()(variable(2))
        module.train()(variable(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_out_arguments():
    Twins(stateless(into_out)).step(variable(3, 4)).step(variable(5, 4))
    twins = Twins(stateless(lambda x, out: torch.sin(x, out=out)))
    twins.step(torch.randn(3), torch.zeros(3)).step(torch.randn(5), torch.zeros(5))
    with pytest.raises(RuntimeError, match="resize an argument"):
        twins.step(torch.randn(4), torch.zeros(0))


@pytest.mark.parametrize("is_of_input", [False, True])
def test_view_that_feeds_another_result_shares_memory_and_gradients(is_of_input):
    def forward(x):
        h = x if is_of_input else x * 2
        turned = h.T
        return h, turned, (row := turned[0]), row.square().sum() + turned.sin().sum()

    def run(module, x):
        h, turned, row, loss = module(x.clone())
        seen = torch.autograd.grad(loss, [x, h, turned, row], retain_graph=True)
        h.mul_(3)
        return seen, row, torch.autograd.grad(row.sum(), x, allow_unused=True)

    twins = Twins(stateless(forward))
    for x in (variable(3, 4), variable(5, 2)):
        torch.testing.assert_close(*(run(module, x) for module in twins))


def test_result_that_is_an_expansion_stays_one():
    for module in Twins(stateless(lambda x: (x * 2).expand(3, -1))):
        (result := module(torch.ones(2)))[0] += 1
        assert result.tolist() == [[3, 3]] * 3


@pytest.mark.parametrize("view", [lambda h: h.expand(2, -1), lambda h: h.unfold(0, 2, 1)])
def test_write_to_elements_that_share_memory_is_refused(view):
    with pytest.raises(RuntimeError, match="elements share memory"):
        strict(stateless(lambda x: view(x * 2).add_(1)))(torch.ones(4))


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.flatten, lambda h: h.reshape(-1)])
def test_copy_that_is_a_view_for_one_row(copy):
    def forward(x, rows):
        h = x[rows]
        copy(h.T).add_(1)
        return h

    twins, x = Twins(stateless(forward), fallback="warn"), variable(3, 4)
    twins.step(x, torch.tensor([True, True, False]))
    with pytest.warns(UserWarning, match="size of 1"):
        twins.step(x, torch.tensor([True, False, False]))
    twins = Twins(stateless(lambda x: forward(x * 2, slice(1, None))))
    for rows in (4, 2, 3, 2):
        twins.step(variable(rows, 4))


def test_attributes_of_results():
    def forward(x):
        h = x * 2
        h.rows, h.source, h._note = len(x), x.sin(), "text"
        return h

    module = strict(stateless(forward))
    for x in (variable(3), variable(5)):
        h = module(x)
        assert (vars(h).keys(), h.rows, h._note) == ({"rows", "source", "_note"}, len(x), "text")
        torch.testing.assert_close(torch.autograd.grad(h.source.sum(), x)[0], x.cos())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_function_that_returns_its_argument():
    twins = Twins(stateless(lambda x: (Reverse.apply(x), h := x * 2, Reverse.apply(h[1:])[0])))
    twins.runtime_step(variable(3, 4)).step(variable(5, 4))
    same, h, row = twins.ours(x := variable(3, 4))
    assert (same.data_ptr(), row.data_ptr()) == (x.data_ptr(), h[1].data_ptr())


class Sine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    "layer", [Sine.apply, lambda x: F.batch_norm(x, None, None, training=True)]
)
def test_layout_of_a_result_decides_whether_reshape_copies(layer):
    def forward(x):
        h = layer(x.mT)
        h.reshape(-1).mul_(2)
        return h * 1

    twins = Twins(stateless(forward), rtol=1e-4, atol=1e-5)
    twins.runtime_step(variable(2, 5, 3)).step(variable(4, 6, 3))
