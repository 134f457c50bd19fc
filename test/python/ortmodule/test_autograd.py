"""The wrapped module behaves under torch's autograd as the module itself does."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, NearTwins, Twins, stateless, strict, variable, weight
from torch import nn
from torch.utils.checkpoint import checkpoint

from onnxruntime_training import DebugOptions, report


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def same_under(module, program):
    """Runs `program(module)` on both twins, and compares its result and the gradients."""
    twins = Twins(module)
    results = []
    for twin in twins:
        torch.manual_seed(2)
        results.append((program(twin), [p.grad for p in twin.parameters()]))
    torch.testing.assert_close(results[1], results[0])
    return twins


def test_optimizer_updates_shared_parameters():
    def train(module):
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(module(torch.randn(6, 4)), torch.randn(6, 2)).backward()
            optimizer.step()
        return list(module.parameters())

    assert same_under(mlp(), train).report.captures == 1


def test_nested_and_keyword_arguments_and_outputs():
    def forward(m, pair, *, extra):
        total = m.layer(pair[0]) + pair[1]["b"] * extra["scale"]
        return {"total": total, "rest": [total.argmax(1), (None, "text", 3)]}

    twins = Twins(Lambda(forward, layer=mlp()))
    args, kwargs = ([variable(3, 4), {"b": variable(2)}],), {"extra": {"scale": 2.0}}
    assert twins.step(*args, **kwargs).ours(*args, **kwargs)["rest"][1] == (None, "text", 3)


def test_frozen_tied_and_unused_parameters():
    module = Lambda(
        lambda m, x: m.b(m.frozen(m.a(x))),
        **{n: nn.Linear(4, 4) for n in ("a", "b", "frozen", "unused")},
    )
    module.b.weight = module.a.weight
    module.frozen.requires_grad_(False)
    ours = Twins(module).step(variable(3, 4)).step(torch.randn(3, 4)).ours
    assert ours.unused.weight.grad is None
    assert ours.frozen.weight.grad is None


def test_several_forwards_then_accumulation_and_retain_graph():
    def program(module):
        losses = [module(torch.randn(rows, 4)).square().sum() for rows in (3, 5, 3)]
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        with pytest.raises(RuntimeError, match="second time"):
            losses[0].backward()

    same_under(mlp(), program)


def test_autograd_grad_leaves_parameters_alone():
    same_under(mlp(), lambda m: torch.autograd.grad(m(x := variable(3, 4)).sum(), [x, m[0].bias]))


def test_independent_outputs_take_separate_backward_calls():
    def program(module):
        first, second = module(torch.randn(3, 4))
        first.sum().backward()
        assert module.b[0].weight.grad is None
        second.sum().backward()

    same_under(Lambda(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp()), program)


def test_head_that_the_loss_does_not_reach_keeps_no_gradient():
    module = Lambda(
        lambda m, x: (m.a(h := m.trunk(x)), m.b(h)), trunk=nn.Linear(4, 4), a=mlp(), b=mlp()
    )
    twins = same_under(module, lambda m: m(torch.randn(3, 4))[0].sum().backward())
    assert twins.ours.b[0].weight.grad is None


def test_output_that_feeds_another_has_its_whole_gradient():
    def program(module):
        logits, loss = module(torch.randn(3, 4))
        logits.retain_grad()
        logits.register_hook(lambda grad: grad * 2)
        (loss + logits.sum()).backward()
        return logits.grad

    same_under(Lambda(lambda m, x: ((y := m.layer(x)), y.square().sum()), layer=mlp()), program)


def test_requires_grad_of_outputs():
    def forward(m, x):
        with torch.no_grad():
            quiet = m.layer(x)
        y = m.layer(x)
        return (
            y + quiet,
            quiet,
            y.detach() * 2,
            x * 2,
            y.sign(),
            y > 0,
            torch.ones_like(y),
            y.data * y,
        )

    Twins(Lambda(forward, layer=mlp())).step(torch.randn(3, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    twins = Twins(mlp())
    x = torch.randn(3, 4)
    with mode():
        expected, actual = (module(x + 1) for module in twins)
    torch.testing.assert_close(actual, expected)
    assert not actual.requires_grad
    twins.step(x)


def test_outputs_and_gradients_own_their_memory():
    module = strict(
        Lambda(
            lambda m, x: (x + m.a + m.b, x * 1, x.clone(), x.new_zeros(2)), a=weight(4), b=weight(4)
        )
    )
    x = variable(4)
    outputs = module(x)
    seed = torch.ones(4)
    outputs[0].backward(seed)
    tensors = [*outputs, module.a.grad, module.b.grad, x.grad]
    copies = [t.detach().clone() for t in tensors]
    assert len({t.untyped_storage().data_ptr() for t in [*tensors, x, seed]}) == len(tensors) + 2
    for _ in range(3):
        later = module(variable(4))
        torch.autograd.grad(later[0].sum(), module.a)
        later[3].add_(1)
    torch.testing.assert_close([t.detach() for t in tensors], copies, rtol=0, atol=0)


def test_outputs_keep_eagers_strides():
    twins = Twins(
        Lambda(lambda m, x: (m.conv(x), (x * 2).transpose(1, 2)), conv=nn.Conv2d(3, 4, 3))
    )
    for form in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(2, 3, 6, 5).contiguous(memory_format=form)
        expected, actual = ([y.stride() for y in module(x)] for module in twins.step(x))
        assert actual == expected


def test_strided_inputs_and_gradients():
    def program(module):
        base = variable(8, 8)
        for x in (base.T[:, :4], base[::2, ::2], base[0, :4].expand(3, 4), base[2:, 1:5]):
            module(x).T.sum(1)[0].backward()
        return base.grad

    same_under(mlp(), program)


class Doubler(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 3)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("middle", [torch.sin, Doubler.apply])
def test_checkpoint_outside(reentrant, middle):
    def program(module):
        for _ in range(3):
            parts = [checkpoint(module, variable(3, 4), use_reentrant=reentrant) for _ in range(2)]
            sum(parts).sum().backward()

    twins = same_under(Lambda(lambda m, x: middle(m.layer(x)).exp(), layer=mlp()), program)
    assert twins.report.runtime_calls >= 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_inside(reentrant):
    def forward(m, x):
        shift = torch.ones(x.shape[0], 1)
        return checkpoint(lambda h: m.layer(h + shift), x.sin(), use_reentrant=reentrant).cos()

    Twins(Lambda(forward, layer=mlp())).runtime_step(variable(3, 4)).runtime_step(variable(5, 4))


def test_checkpoint_inside_repeats_a_buffer_update_as_eager_does():
    module = Lambda(
        lambda m, x: checkpoint(m.norm, x, use_reentrant=False).sin(), norm=nn.BatchNorm1d(4)
    )
    with pytest.warns(UserWarning, match="checkpointed block changes a buffer"):
        Twins(module, fallback="warn").step(variable(3, 4))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m, x: m(x),
        *(lambda m, x, r=r: checkpoint(m, x, use_reentrant=r) for r in (True, False)),
    ],
)
@pytest.mark.parametrize("middle", [torch.clone, lambda x: Doubler.apply(x) / 2])
def test_dropout_gradient_has_the_outputs_mask(wrap, middle):
    module = strict(stateless(lambda x: middle(F.dropout(x, 0.25))))
    slope = 1 if middle is torch.clone else 1.5
    for _ in range(3):
        x = (torch.rand(300, 333) + 1).requires_grad_()
        y = wrap(module, x)
        y.sum().backward()
        torch.testing.assert_close(x.grad, y.detach() / x.detach() * slope)
        assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_attention_dropout_gradient_has_the_outputs_mask():
    size = 70
    module = strict(
        stateless(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3))
    )
    q, k = variable(2, 3, size, 8), variable(2, 3, size, 8)
    # With an identity for v, the result is the attention weights.
    v = torch.eye(size).repeat(2, 3, 1, 1).requires_grad_()
    actual = module(q, k, v)
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * (actual != 0) / 0.7) @ v
    seed = torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (q, k, v), seed) for y in (actual, expected))
    )
    assert (actual == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)


def test_random_draws_follow_the_seed_and_their_distributions():
    module = strict(
        stateless(
            lambda x: (
                torch.rand_like(x),
                torch.rand_like(x),
                torch.randn_like(x),
                F.dropout2d(x, 0.5),
            )
        )
    )
    x = torch.ones(200, 100, 2, 3)

    def draw(seed):
        torch.manual_seed(seed)
        return module(x)

    first, second, normal, channels = draw(1)
    torch.testing.assert_close(draw(1), (first, second, normal, channels), rtol=0, atol=0)
    assert not torch.equal(module(x)[0], first)
    assert not torch.equal(draw(2)[0], first)
    moments = [
        first.mean(),
        first.var(),
        ((first - 0.5) * (second - 0.5)).mean(),
        normal.mean(),
        normal.var(),
        channels.mean(),
    ]
    assert [m.item() for m in moments] == pytest.approx([0.5, 1 / 12, 0, 0, 1, 1], abs=0.02)
    assert torch.equal(channels.amax((2, 3)), channels.amin((2, 3)))


def test_batch_norm_statistics_in_train_and_eval():
    twins = NearTwins(
        nn.Sequential(
            nn.Conv2d(2, 3, 1, bias=False),
            nn.BatchNorm2d(3, momentum=0.3),
            nn.InstanceNorm2d(3, track_running_stats=True),
        )
    )
    for is_training in (True, True, False, True, False):
        for module in twins:
            module.train(is_training)
        twins.step(variable(4, 2, 3, 5))
    assert twins.report.captures == 2


@pytest.mark.parametrize("threads", [1, 3])
def test_any_thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        NearTwins(nn.Sequential(nn.Linear(300, 400), nn.LayerNorm(400), nn.GELU())).step(
            variable(250, 300)
        )
    finally:
        torch.set_num_threads(before)


def test_threads_share_a_module():
    twins = Twins(mlp()).step(variable(3, 4))
    inputs = [variable(2 + i % 5, 4) for i in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        expected, actual = (
            list(pool.map(lambda x, m=m: torch.autograd.grad(m(x).sum(), x), inputs)) for m in twins
        )
    torch.testing.assert_close(actual, expected)
    assert report(twins.ours).captures == 1


def test_inference_mode_inside_forward_stops_gradients():
    def forward(m, x):
        with torch.inference_mode():
            target = m.teacher(x)
        return m.student(x) - target.clone()

    assert (
        Twins(Lambda(forward, teacher=mlp(), student=mlp()))
        .step(variable(3, 4))
        .ours.teacher[0]
        .bias.grad
        is None
    )


def test_hook_on_a_view_that_feeds_another_output():
    def program(module):
        _, column, loss = module(torch.randn(3, 4))
        column.register_hook(lambda grad: grad * 5)
        loss.backward()

    same_under(
        Lambda(lambda m, x: ((h := m.layer(x)), (c := h[:, 0]), c.sin().sum()), layer=mlp()),
        program,
    )


def saved_bytes(module, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
        module(x)
    return sum(sizes)


def test_checkpoints_inside_save_memory():
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False) if m.checkpoints else block(x)
        return x

    pair = lambda: nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    plain, checkpointed = (
        Twins(Lambda(forward, blocks=nn.ModuleList(pair() for _ in range(8)), checkpoints=flag))
        for flag in (False, True)
    )
    x = variable(256, 16)
    checkpointed.step(x).step(variable(9, 16))
    assert saved_bytes(checkpointed.ours, x) < saved_bytes(plain.ours, x) / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_new_leaf_carries_gradients_into_a_checkpoint(reentrant):
    def forward(m, x):
        return checkpoint(m.layer, (x * 2).requires_grad_(), use_reentrant=reentrant)

    twins = Twins(Lambda(forward, layer=nn.Linear(4, 2)))
    twins.ours = strict(twins.ours.module, DebugOptions(verify=True))
    assert twins.runtime_step(torch.randn(3, 4)).ours.layer.weight.grad.any()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (leaf := (x * 2).requires_grad_(), leaf * m.w),
        lambda m, x: x.requires_grad_() * m.w,
    ],
    ids=["returned", "an input"],
)
def test_new_leaf_that_the_caller_can_see_is_refused(forward):
    with pytest.raises(RuntimeError, match="changes a tensor's requires_grad"):
        strict(Lambda(forward, w=weight(4)))(torch.ones(4))
