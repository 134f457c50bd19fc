"""Custom autograd Functions, which become PythonOp nodes."""

import gc
import traceback
import types
import weakref

import onnx
import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, Twins, around, stateless, strict, variable, weight
from torch import nn
from torch.autograd import Function

from onnxruntime_training import DebugOptions, ORTModule, enable_custom_autograd_support, report


def function(forward, backward, name="Custom"):
    return type(
        name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )


class Scale(Function):
    """Its backward is deliberately not its derivative."""

    @staticmethod
    def forward(ctx, label, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return None, grad * (ctx.factor + 10), None


bound_at_import = Scale.apply


@pytest.mark.parametrize(
    "apply", [lambda x: Scale.apply("a", x, 3), lambda x: bound_at_import("a", x, 3)]
)
def test_users_backward_wins_with_a_tensor_between_non_tensors(apply):
    twins = Twins(around(apply)).runtime_step(variable(3, 4)).runtime_step(variable(7, 4))
    assert twins.report.python_ops == {f"{__name__}.Scale": 1}
    assert (twins.report.captures, twins.report.runtime_calls, twins.report.fallback_calls) == (
        1,
        3,
        0,
    )


def test_arguments_arrive_as_they_were_passed():
    token = object()
    passed = (
        True,
        2**70,
        0.1 + 1e-12,
        "é",
        None,
        (1, (2.5, "x")),
        [1, [2]],
        {"k": 1},
        token,
        torch.float64,
    )
    seen = []

    def forward(ctx, *args, keyword=None):
        seen.append((*args[:5], *args[6:]))
        return args[5] * 2

    custom = function(forward, lambda ctx, g: (*[None] * 5, g, *[None] * 6))
    module = strict(stateless(lambda x: custom.apply(*passed[:5], x, *passed[5:], x.shape)))
    for rows in (3, 3, 5):
        module(variable(rows, 4)).sum().backward()
        assert seen[-1] == (*passed, (rows, 4))
        assert [type(value) for value in seen[-1]] == [*map(type, passed), torch.Size]
    assert report(module).runtime_calls == 2


def test_graph_describes_the_call_and_holds_no_address(tmp_path):
    token = object()
    options = DebugOptions(save_onnx=True, onnx_prefix="m", save_path=tmp_path)
    strict(around(lambda x: Scale.apply(token, x, 0.1)), options)(variable(3, 4))

    def attributes(file, op):
        [node] = [n for n in onnx.load(tmp_path / file).graph.node if n.op_type == op]
        return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    forward = attributes("m_capture1_forward.onnx", "PythonOp")
    assert (forward["input_convention"], forward["input_requires_grads"]) == (b"cdc", [0, 1, 0])
    assert forward["input_constants"] == [b"<object>", b"0.1"]
    backward = attributes("m_capture1_backward0.onnx", "PythonOpGrad")
    assert (backward["output_convention"], backward["output_tensor_requires_grads"]) == (
        b"cdc",
        [1],
    )


class Several(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        ctx.set_materialize_grads(False)
        flags = (x > 0).float()
        ctx.mark_non_differentiable(flags)
        return x * y, "note", flags, x + y, x.argmax(1), None

    @staticmethod
    def backward(ctx, product, note, flags, total, index, nothing):
        x, y = ctx.saved_tensors
        assert flags is None
        extra = 100 if total is None else total
        return product * y + extra, product * x if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize("kept", [slice(None), slice(3)])
@pytest.mark.parametrize("second_needs_grad", [True, False])
def test_several_outputs_of_every_kind(kept, second_needs_grad):
    twins = Twins(stateless(lambda x, y: Several.apply(x.sin(), y.cos())[kept]))
    x, y = variable(3, 4), torch.randn(3, 4, requires_grad=second_needs_grad)
    assert twins.runtime_step(x, y).ours(x, y)[1] == "note"


def test_one_tensor_in_two_slots():
    def forward(ctx, a, b):
        assert a is b
        return a * b

    custom = function(forward, lambda ctx, g: (g * 2, g * 5))
    Twins(around(lambda x: custom.apply(x, x))).runtime_step(variable(3, 4))


def test_input_returned_as_it_is():
    reverse = function(lambda ctx, x: x, lambda ctx, g: -g)
    Twins(around(reverse.apply)).runtime_step(variable(3, 4))
    Twins(stateless(reverse.apply)).runtime_step(variable(3, 4))


def test_setup_context_style_with_a_default():
    class Cube(Function):
        @staticmethod
        def forward(x, power=3):
            return x**power

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], output)
            ctx.power = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.power * ctx.saved_tensors[1] / ctx.saved_tensors[0], None

    Twins(around(Cube.apply)).runtime_step(variable(3, 4))


def _double_in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(2)


@pytest.mark.parametrize("source", [lambda x: x, torch.neg], ids=["input", "intermediate"])
def test_mark_dirty_changes_the_tensor_even_if_the_result_is_unused(source):
    double = function(_double_in_place, lambda ctx, g: g * 7)

    def forward(x):
        h = source(x)
        double.apply(h)
        return h + 1

    Twins(stateless(forward)).runtime_step(variable(3, 4))


def test_buffer_changed_without_mark_dirty():
    def forward(ctx, x, count):
        count += 1
        return x * count

    custom = function(forward, lambda ctx, g: (g, None))
    module = Lambda(lambda m, x: custom.apply(x, m.count) + m.count, count=torch.zeros(()))
    assert Twins(module).runtime_step(variable(3, 4)).ours.count == 2


def test_none_for_a_tensor_that_needs_a_gradient():
    block = function(lambda ctx, x, y: x + y, lambda ctx, g: (g, None))
    module = Lambda(lambda m, x: block.apply(x * m.a, m.b), a=weight(4), b=weight(4))
    assert Twins(module).runtime_step(variable(3, 4)).ours.b.grad is None


def keep_positive_rows(calls):
    def forward(ctx, x):
        calls.append(len(x))
        ctx.keep = x[:, 0] > 0
        return x[ctx.keep]

    def backward(ctx, grad):
        full = grad.new_zeros(len(ctx.keep), grad.shape[1])
        full[ctx.keep] = grad
        return full

    return function(forward, backward)


def rows(*signs):
    return (torch.rand(len(signs), 4) * torch.tensor(signs)[:, None]).requires_grad_()


def test_output_shape_that_depends_on_data_runs_the_body_once_for_each_call():
    calls = []
    keep = keep_positive_rows(calls)
    twins = Twins(Lambda(lambda m, x: m.after(keep.apply(x * 2)).sum(0), after=nn.Linear(4, 2)))
    batches = [
        rows(1, 1, 1),
        rows(1, 1, 1),
        rows(1, -1, 1),
        rows(-1, -1, -1),
        rows(1, -1, 1, 1, 1),
        rows(1, -1, -1),
    ]
    for batch in batches:
        twins.step(batch)
    assert len(calls) == 2 * len(batches)
    assert (twins.report.captures, twins.report.fallback_calls) == (2, 0)


def test_new_size_after_dropout_keeps_the_mask():
    keep = keep_positive_rows([])
    module = strict(
        stateless(
            lambda x: ((h := F.dropout(x.repeat(1, 9), 0.5)), keep.apply(torch.cat([x, h], 1)))
        )
    )
    module(rows(1, 1, 1))
    dropped, kept = module(rows(1, -1, 1))
    assert torch.equal(kept[:, 4:], dropped[[0, 2]])


def test_new_size_that_cannot_be_captured_finishes_eagerly_without_repeating_the_function():
    calls = []
    keep = keep_positive_rows(calls)

    def forward(m, x):
        kept = keep.apply(x * m.w)
        return kept * 2 if kept.shape[0] == 3 else kept * 3

    twins = Twins(Lambda(forward, w=nn.Parameter(torch.ones(4))), fallback="warn").runtime_step(
        rows(1, 1, 1)
    )
    with pytest.warns(UserWarning, match="branches on"):
        twins.step(rows(1, -1, 1))
    assert len(calls) == 6


def test_non_tensor_output_that_changes():
    count = function(lambda ctx, x: (x * 2, int((x[:, 0] > 0).sum())), lambda ctx, g, _: g)
    twins = Twins(stateless(lambda x: torch.mul(*count.apply(x))))
    for batch in (rows(1, 1), rows(1, 1), rows(1, -1), rows(-1, -1)):
        twins.step(batch)


def test_function_that_calls_a_function_autograd_and_an_ortmodule():
    inner = strict(nn.Linear(4, 4).requires_grad_(False))

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Scale.apply(None, inner(x), 2)

    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(Scale.apply(None, inner(x), 2), x, grad)

    Twins(around(function(forward, backward).apply)).runtime_step(variable(3, 4))
    assert report(inner).runtime_calls == 8


@pytest.mark.parametrize(
    "backward", [lambda ctx, g: (g, g, g), lambda ctx, g: g[:, :2]], ids=["number", "shape"]
)
def test_wrong_gradients_name_the_function(backward):
    module = strict(around(function(lambda ctx, x: x * 2, backward, "Faulty").apply))
    module(variable(3, 4))
    with pytest.raises(RuntimeError, match="Faulty"):
        module(variable(3, 4)).sum().backward()
    assert report(module).runtime_calls == 1


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_exception_keeps_its_type_and_traceback(failing):
    class SpecialError(Exception):
        pass

    armed = set()

    def explode_if_armed(where, value):
        if where in armed:
            raise SpecialError(where)
        return value * 2

    custom = function(
        lambda ctx, x: explode_if_armed("forward", x),
        lambda ctx, g: explode_if_armed("backward", g),
    )
    twins = Twins(around(custom.apply)).runtime_step(variable(3, 4))
    armed.add(failing)
    with pytest.raises(SpecialError, match=failing) as caught:
        twins.ours(variable(3, 4)).sum().backward()
    assert traceback.extract_tb(caught.tb)[-1].name == "explode_if_armed"
    armed.clear()
    twins.runtime_step(variable(3, 4))


def test_forward_runs_once_and_in_order_even_when_unused():
    log = []

    def forward(ctx, x, tag):
        log.append(ctx.__dict__.setdefault("tag", tag))
        return x + 1

    def backward(ctx, grad):
        log.append(-ctx.tag)
        return grad, None

    note = function(forward, backward).apply
    module = strict(stateless(lambda x: (note(x, 1), note(x, 2) * note(x, 3))[1]))
    for _ in range(3):
        module(variable(2)).sum().backward()
    assert log == [1, 2, 3, -3, -2] * 3


def test_object_that_a_function_changes_may_be_passed_but_not_read():
    def forward(ctx, x, log):
        log.append(1)
        return x * 2

    note = function(forward, lambda ctx, g: (g, None)).apply
    twins = (
        Twins(Lambda(lambda m, x: note(x, m.log), log=[]))
        .runtime_step(variable(2))
        .runtime_step(variable(2))
    )
    assert twins.ours.log == [1] * 4

    twins = Twins(Lambda(lambda m, x: note(x, m.log) * len(m.log), log=[]), fallback="warn")
    with pytest.warns(UserWarning, match="uses log, which a Function changes"):
        twins.step(variable(2))
    twins.step(variable(2)).step(variable(2))


def test_state_that_a_function_changes_and_forward_reads_is_not_baked_in():
    state = {"scale": 1}

    def forward(ctx, x):
        state["scale"] += 1
        return x + 0

    bump = function(forward, lambda ctx, g: g).apply
    module = ORTModule(stateless(lambda x: bump(x) * state["scale"]))
    with pytest.warns(UserWarning, match="changes state"):
        assert [module(torch.ones(())).item() for _ in range(4)] == [2, 3, 4, 5]


@pytest.mark.parametrize("runs_backward", [True, False])
def test_contexts_are_freed(runs_backward):
    class Payload:
        pass

    alive = weakref.WeakSet()

    def forward(ctx, x):
        ctx.payload = Payload()
        alive.add(ctx.payload)
        return x * 2

    module = strict(around(function(forward, lambda ctx, g: g).apply))
    module(variable(3, 4))
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            result = module(variable(3, 4))
            assert len(alive) == 1
            if runs_backward:
                result.sum().backward()
            del result
            assert not alive
    finally:
        gc.enable()


def test_pending_calls_share_no_state():
    twins = Twins(around(lambda x: Several.apply(x, x.cos())[0])).runtime_step(variable(3, 4))
    inputs = [variable(3, 4) for _ in range(3)]
    gradients = [
        [torch.autograd.grad(y.sum(), x) for x, y in [(x, m(x)) for x in inputs]] for m in twins
    ]
    torch.testing.assert_close(*gradients)


def test_changing_what_a_function_saved_is_caught():
    module = strict(Lambda(lambda m, x: Several.apply(x, m.w)[0], w=weight(3, 4)))
    module(variable(3, 4))
    result = module(variable(3, 4))
    with torch.no_grad():
        module.w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("fallback", ["warn", "error"])
def test_switch_turns_functions_into_an_error(fallback):
    module = ORTModule(around(lambda x: Scale.apply(None, x, 2)), fallback=fallback)
    module(variable(3, 4))
    enable_custom_autograd_support(False)
    try:
        with pytest.raises(RuntimeError, match=r"Scale.*enable_custom_autograd_support"):
            module(variable(3, 4))
    finally:
        enable_custom_autograd_support()
    assert module(variable(3, 4)).shape == (3, 2)


def _exp_saving_its_result(ctx, x):
    ctx.save_for_backward(y := x.exp())
    return y


def test_changing_a_result_that_a_function_saved_is_caught():
    custom = function(_exp_saving_its_result, lambda ctx, g: g * ctx.saved_tensors[0])
    for module in Twins(stateless(custom.apply)).runtime_step(variable(3)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            module(variable(3)).mul_(2).sum().backward()


def test_function_sees_a_parameter_and_may_write_its_grad():
    def forward(ctx, x, w):
        assert isinstance(w, nn.Parameter)
        ctx.w, w.seen = w, True
        return x * w

    def backward(ctx, grad):
        ctx.w.grad = grad.sum(0) * 9
        return grad, None

    custom = function(forward, backward)
    twins = Twins(Lambda(lambda m, x: custom.apply(x, m.w), w=weight(4))).step(variable(3, 4))
    del twins.ours.w.seen
    assert twins.runtime_step(variable(3, 4)).ours.w.seen


def test_function_gets_eagers_strides_and_numbers_from_sizes():
    custom = function(lambda ctx, x, by: x.T.view(-1) * by, lambda ctx, g: (g.view(4, -1).T, None))
    twins = Twins(stateless(lambda x: custom.apply(x.T.contiguous().T, x.shape[1] ** -0.5)))
    twins.runtime_step(variable(3, 4)).runtime_step(variable(5, 4))


def test_function_that_changes_a_buffer_through_its_module_leaves_an_earlier_copy_alone():
    custom = function(lambda ctx, x, m: x + m.total.add_(1), lambda ctx, g: (g, None))

    def forward(m, x):
        before = m.total.clone()
        return custom.apply(x, m) * before + m.total

    Twins(Lambda(forward, total=torch.ones(4))).runtime_step(variable(4))


reads_module = function(lambda ctx, x, m: x * m.total, lambda ctx, g: (g, None))
clamps_data = function(lambda ctx, x: x.data.clamp_(0, 1) + 0, lambda ctx, g: g)
fills_list = function(lambda ctx, x, out: (out.append(3), x + 0)[1], lambda ctx, g: (g, None))
keeps_input = function(lambda ctx, x: setattr(ctx, "x", x) or x + 0, lambda ctx, g: g * ctx.x)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: (m.total.add_(1), reads_module.apply(x, m))[1], "may then read"),
        (lambda m, x: clamps_data.apply((h := x * 2)[1:]).sum() + h, r"\.data of an argument"),
        (lambda m, x: fills_list.apply(x, out := []) * len(out), "changes an argument"),
        (lambda m, x: keeps_input.apply(h := x * 2) + h.add_(1), "may hold"),
    ],
)
def test_function_that_shares_state_with_forward_runs_eagerly(forward, cause):
    twins = Twins(Lambda(forward, total=torch.ones(4)), fallback="warn")
    with pytest.warns(UserWarning, match=cause):
        twins.step(variable(4))
    twins.step(variable(4)).step(variable(4))


def test_function_may_count_its_calls_in_state_that_forward_does_not_name():
    stats = types.SimpleNamespace(calls=0, scale=2)

    def forward(ctx, x):
        stats.calls += 1
        return x + 0

    count = function(forward, lambda ctx, g: g).apply
    module = strict(stateless(lambda x: count(x) * stats.scale))
    assert [module(torch.ones(())).item() for _ in range(3)] == [2, 2, 2]
    assert stats.calls == 3


def test_change_to_read_state_that_first_shows_in_a_later_call_raises_once():
    state = {"scale": 1}

    def forward(ctx, x):
        state["scale"] += int(x > 5)
        return x + 0

    bump = function(forward, lambda ctx, g: g).apply
    module = ORTModule(stateless(lambda x: bump(x) * state["scale"]))
    module(torch.ones(()))
    with pytest.raises(RuntimeError, match="could not see the change"):
        module(torch.tensor(9.0))
    with pytest.warns(UserWarning, match="changes state"):
        assert module(torch.tensor(9.0)) == 27


def test_function_in_a_model_whose_type_changes():
    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x / 2)
        backward = staticmethod(lambda ctx, gradient: gradient)

    twins = Twins(stateless(lambda x: x.lerp(Halve.apply(x), 0.25)))
    for rows, dtype in enumerate((torch.float32, torch.float64, torch.float32), 2):
        twins.runtime_step(variable(rows, dtype=dtype))
