"""ORTModule on torch's own CUDA tensors, streams and memory: on a card, or on the stand-in."""

import concurrent.futures
import copy
import gc

import agreement
import pytest
import stand_in
import torch
import workloads
from accelerate.utils import find_executable_batch_size
from exports import assert_close, cnn, mlp
from harness import Lambda, Twins, around, stateless, strict, variable, weight
from lightning.pytorch.utilities.memory import is_oom_error
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onnxruntime_training import DebugOptions, ORTModule, Trainer, report

pytestmark = pytest.mark.cuda_tensors


def on_card(*shape):
    return torch.randn(shape).cuda().requires_grad_()


def step(module, x):
    y = module(x)
    return y, torch.autograd.grad(y.float().square().sum(), list(module.parameters()))


@pytest.mark.real_card
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_agrees_with_eager(name):
    counts = report(agreement.compare(name, workloads.load(name, "cuda")))
    assert "cpu" not in counts.nodes_by_provider


FORWARDS = {
    "list as an index": lambda x: x[:, [0, 2]],
    "scalar literal": lambda x: x * torch.tensor(2.0, device=x.device),
    "literal": lambda x: x * torch.tensor([1.0, 2, 3, 4], device=x.device) + x.new_tensor(1),
    "literal that is moved": lambda x: x * torch.tensor([1.0, 2, 3, 4]).cuda(),
    "range that is moved": lambda x: x * torch.arange(len(x))[:, None].to(x.device),
    "index on the CPU": lambda x: x[torch.arange(len(x)).flip(0)] * torch.ones(()).exp(),
    "sum on the CPU": lambda x: x.sum().cpu(),
    "results on both devices": lambda x: (y := x.cpu(), y.sin(), y.cos().cuda(), y.T, y.argmax()),
    "ATen node on each device": lambda x: x.cpu().cummax(0)[0].cuda() + x.exp().lgamma(),
    "size from data": lambda x: (x[x[:, 0] > 0].sum(0), (x > 0).sum().item()),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_results_and_their_devices_are_eagers(name):
    twins = Twins(nn.Sequential(nn.Linear(4, 4), stateless(FORWARDS[name])).cuda())
    counts = twins.step(on_card(5, 4)).step(on_card(3, 4)).report
    assert (counts.captures, bool(counts.aten_ops)) == (1, "ATen" in name)
    assert counts.nodes_by_provider["cuda"]


def test_inputs_and_state_on_the_cpu_beside_those_on_the_card():
    def forward(m, x, labels, shift):
        m.calls += 1
        return F.cross_entropy(m.head(x * m.scale.to(x.device) + shift.cuda()), labels.to(x.device))

    module = Lambda(forward, head=nn.Linear(4, 3).cuda(), scale=weight(4), calls=torch.zeros(2))
    twins = Twins(module)
    for rows in (5, 3):
        twins.step(on_card(rows, 4), torch.arange(rows) % 3, variable(rows, 1))


def test_hook_on_a_result_on_the_cpu_sees_its_whole_gradient():
    seen = []
    for module in Twins(stateless(lambda x: (y := (x * 2).cpu(), y.square().sum()))):
        y, total = module(torch.arange(3.0).cuda().requires_grad_())
        y.register_hook(seen.append)
        (total + y.sum()).backward()
    torch.testing.assert_close(*seen)


def test_devices_that_eager_would_not_mix_raise_its_error():
    with pytest.raises(RuntimeError, match="device"):
        strict(stateless(lambda x, y: x + y))(on_card(3), torch.ones(3))


def test_module_follows_its_weights_between_devices():
    twins = Twins(mlp())
    for device in ("cpu", "cuda", "cpu"):
        for module in twins:
            module.to(device)
        assert twins.step(torch.randn(5, 6).to(device)).report.nodes_by_provider.keys() == {device}


def test_convolution_keeps_channels_last():
    layer = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
    module = Lambda(
        lambda m, x: (y := m.layer(x), y.permute(0, 2, 3, 1).view(-1, 3) * 2), layer=layer
    )
    twins = Twins(module.cuda(), rtol=1e-2, atol=5e-2)  # Eager's cuDNN may use TF32.
    for side in (5, 7):
        x = on_card(2, 2, side, side)
        assert twins.step(x).ours(x)[0].is_contiguous(memory_format=torch.channels_last)
    assert twins.report.captures <= 2


def test_default_device():
    with torch.device("cuda"):
        twins = Twins(nn.Sequential(mlp(), stateless(lambda x: x + torch.arange(3))))
        twins.step(torch.randn(5, 6)).step(torch.randn(4, 6))


def test_capture_copies_no_weights():
    layer = nn.Linear(1024, 1024).cuda()
    x = torch.randn(2, 1024).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    strict(layer)(x)
    assert torch.cuda.max_memory_allocated() - before < layer.weight.nbytes / 8


def test_runs_in_order_on_the_current_stream_with_torchs_memory():
    layers = mlp().cuda()
    module, x = strict(layers), torch.zeros(1 << 12, 6, device="cuda")
    step(module, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert not stand_in.IS_ACTIVE or not stand_in.used_only(side)
        torch.cuda._sleep(1 << 28)
        x.normal_()
        before = torch.cuda.memory_allocated()
        actual = step(module, x)
        assert torch.cuda.memory_allocated() >= before + actual[0].nbytes
        assert not stand_in.IS_ACTIVE or stand_in.used_only(side)
        torch.testing.assert_close(actual, step(layers, x), rtol=1e-3, atol=1e-2)


# The card's autograd thread lets go of the gradients a moment after the caller has them.
@torch.autograd.set_multithreading_enabled(False)
def test_nothing_is_held_after_a_step():
    module, x = strict(mlp(dropout=0.5).cuda()), torch.randn(5, 6).cuda()
    step(module, x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        step(module, x)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("which", ["output", "gradient", "saved tensor"])
def test_record_stream_keeps_memory_from_being_reused(which):
    module, x, side = strict(mlp().cuda()), torch.randn(5, 6).cuda(), torch.cuda.Stream()
    step(module, x)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = module(x)
    gradients = torch.autograd.grad(y, list(module.parameters()), torch.ones_like(y))
    hidden = next(t for t in saved if t.shape == (5, 16))
    tensor = {"output": y, "gradient": gradients[0], "saved tensor": hidden}[which]
    address, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
    tensor.record_stream(side)
    saved.clear()
    del y, gradients, hidden, tensor
    others = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(5000)]
    assert address not in [other.data_ptr() for other in others]
    torch.cuda.synchronize()
    others += [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(5000)]
    assert address in [other.data_ptr() for other in others]


def test_results_are_ordinary_tensors():
    module = strict(mlp().cuda())
    y = module(torch.randn(5, 6).cuda())
    y.mul_(2).sum().backward()
    assert y._base is None
    assert all(p.grad.untyped_storage().resizable() for p in module.parameters())


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_function_gets_tensors_on_eagers_device(device):
    seen = []

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.device.type)
            return x * 2, x.sum().cpu()

        @staticmethod
        def backward(ctx, gradient, of_sum):
            seen.extend((gradient.device.type, device if of_sum.is_cpu else None))
            return gradient * 3 + of_sum

    def apply(x):
        doubled, total = Note.apply(x.to(device))
        return doubled.to(x.device) * total

    twins = Twins(around(apply).cuda()).runtime_step(on_card(5, 4)).step(on_card(3, 4))
    assert (twins.report.captures, set(seen)) == (1, {device})


def test_verify():
    def wrong(x):
        return x * (3 if torch.compiler.is_compiling() else 2)

    options, x = DebugOptions(verify=True), torch.randn(5, 6).cuda()
    assert strict(mlp().cuda(), options)(x).is_cuda
    with pytest.raises(RuntimeError, match="verify: output differs"):
        strict(nn.Sequential(mlp(), stateless(wrong)).cuda(), options)(x)


def test_second_derivatives():
    def penalty(module, x, scale):
        slopes = torch.autograd.grad(module(x, scale).sum(), (x, scale), create_graph=True)
        total = sum(slope.square().sum().cpu() for slope in slopes)
        return slopes, torch.autograd.grad(total, (scale, module.body[0].weight))

    twins = Twins(Lambda(lambda m, x, scale: m.body(x * scale.cuda()), body=mlp().cuda()))
    for rows in (5, 3):
        inputs = on_card(rows, 6), variable(6)
        torch.testing.assert_close(*(penalty(module, *inputs) for module in twins))


def test_in_pieces_and_under_torch_compile():
    def forward(m, x):
        y = m.body(x)
        return y.sin() if float(y.detach().sum()) > 0 else y.cos()

    module = Lambda(forward, body=mlp()).cuda()
    compiled = torch.compile(module, backend="ortt", options={"fallback": "error"})
    twins = Twins(copy.deepcopy(module), fallback="warn")
    with pytest.warns(UserWarning, match="in pieces"):
        twins.step(on_card(5, 6)).step(on_card(3, 6))
    assert twins.report.nodes_by_provider.keys() == {"cuda"}
    x = on_card(4, 6)
    torch.testing.assert_close(step(compiled, x), step(module, x))


def test_memory_budget():
    layers, x = nn.Sequential(*(mlp(6, 6) for _ in range(3))).cuda(), on_card(50, 6)
    torch.testing.assert_close(step(strict(layers, memory_budget=1 << 20), x), step(layers, x))


def test_threads_search_for_forms_that_fit_a_budget():
    """One thread holds the budget search's lock and allocates in Python while the other waits."""
    layers = nn.Sequential(*(nn.Sequential(mlp(6, 6), nn.LayerNorm(6)) for _ in range(4))).cuda()
    with pytest.raises(RuntimeError, match="least that it can take") as refusal:
        strict(layers, memory_budget=1)(on_card(60, 6))
    module = strict(layers, memory_budget=int(str(refusal.value).split()[-2]))
    step(module, on_card(2, 6))
    inputs = [on_card(rows, 6) for rows in range(45, 61)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for x, actual in zip(inputs, pool.map(lambda x: step(module, x), inputs), strict=True):
            torch.testing.assert_close(actual, step(layers, x), rtol=1e-3, atol=1e-4)


def test_export(tmp_path):
    module, x = cnn().eval(), torch.randn(4, 3, 8, 8)
    strict(copy.deepcopy(module).cuda()).export(tmp_path / "model.onnx", x.cuda())
    module(x).square().mean().backward()
    batch = {"input": x, "target": torch.zeros(4, 3)}
    actual = Trainer(tmp_path / "model.onnx", loss="mse").gradients(batch)
    assert_close(actual, {name: p.grad for name, p in module.named_parameters()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    layers = nn.Sequential(mlp(), nn.LayerNorm(3), nn.Linear(3, 3), nn.Softmax(1)).cuda()
    module, slack = strict(layers), 4 * torch.finfo(dtype).eps
    for rows in (5, 3):
        x = torch.randn(rows, 6, device="cuda")
        with torch.autocast("cuda", dtype):
            actual, expected = step(module, x), step(layers, x)
        torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_products_add_their_bias_and_write_halves(dtype):
    layers = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8)).cuda()
    module, slack = strict(layers), 4 * torch.finfo(dtype).eps
    for x in (on_card(2, 5, 16), on_card(16, 3).T, on_card(4, 3, 17)[..., 1:].transpose(0, 1)):
        with torch.autocast("cuda", dtype):
            expected = step(layers, x)
            stand_in.calls("cublasLtMatmul", "gemm", "widening gemm")
            torch.testing.assert_close(step(module, x), expected, rtol=slack, atol=slack)
        assert stand_in.calls("cublasLtMatmul", "gemm", "widening gemm") in ([2, 4, 0], None)


def test_relu_saves_halves():
    module, saved = strict(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).cuda()), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    for rows in (5, 3):
        with torch.autocast("cuda", torch.bfloat16), hooks:
            module(on_card(rows, 8))
        assert [t.dtype for t in saved if t.shape == (rows, 16)] == [torch.bfloat16]


def test_bad_label_leaves_the_running_statistics_alone():
    module = Lambda(lambda m, x, labels: F.cross_entropy(m.norm(x), labels), norm=nn.BatchNorm1d(3))
    ours = strict(module.cuda())
    ours(on_card(2, 3), torch.tensor([0, 2]).cuda())
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        ours(on_card(2, 3), torch.tensor([0, 3]).cuda())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_widened_copy_of_a_result_survives_a_change_to_that_result():
    twins = Twins(stateless(lambda x: (y := x.half() * 2, y.float().square().sum())))
    gradients, x = [], on_card(3, 4)
    for module in twins:
        y, total = module(x)
        y.detach().zero_()
        gradients.append(torch.autograd.grad(total, x))
    torch.testing.assert_close(*gradients)


@pytest.fixture
def matmul_settings():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


def test_tf32_follows_torchs_setting(matmul_settings):
    layer, x = nn.Linear(256, 256).cuda(), torch.randn(256, 256, device="cuda")
    module = strict(layer)
    exact = x.double() @ layer.weight.double().T + layer.bias
    errors = []
    for precision in ("ieee", "tf32"):
        matmul_settings.fp32_precision = precision
        errors.append((module(x) - exact).norm() / exact.norm())
    assert errors[0] < 1e-5
    assert (errors[1] > 1e-5) == (torch.cuda.get_device_capability() >= (8, 0))


BAD_DATA = {
    "index": (lambda ids: F.embedding(ids, torch.ones(3, 2, device="cuda")), IndexError),
    "label": (lambda ids: F.cross_entropy(torch.ones(2, 3, device="cuda"), ids), IndexError),
    "class": (lambda ids: F.one_hot(ids, 3), RuntimeError),
    "divisor": (lambda ids: ids % (30 - ids), RuntimeError),
    "probability": (lambda ids: F.binary_cross_entropy(ids / 2, ids / 30), RuntimeError),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_is_not_given_to_eager(name):
    function, error = BAD_DATA[name]
    module, good = ORTModule(stateless(function)), torch.tensor([0, 2]).cuda()
    module(good)
    with pytest.raises(
        error, match=r"^node .*(out of|must be|should be|by zero)"
    ):  # The runtime's wording, not eager's.
        module(torch.tensor([0, 30]).cuda())
    torch.testing.assert_close(module(good), function(good))  # The device still works.
    assert report(module).fallback_calls == 0


def test_what_only_the_trace_assumed_is_left_to_eager():
    twins = Twins(stateless(lambda x: x[x > 0][:, None].squeeze() * 2), fallback="warn")
    twins.step(torch.tensor([1.0, 2, -1]).cuda())
    with pytest.warns(UserWarning, match="does not hold"):
        twins.step(torch.tensor([1.0, -2, -1]).cuda())


def test_batch_size_finders_know_our_error_for_running_out_of_memory():
    module = ORTModule(stateless(lambda x: (x[:, None] * x).softmax(1).sum(0)))
    errors = []

    @find_executable_batch_size(starting_batch_size=1 << 20)
    def train(size):
        try:
            module(on_card(size if len(errors) < 2 else 9)).sum().backward()
        except MemoryError as error:
            errors.append((isinstance(error, torch.OutOfMemoryError), is_oom_error(error)))
            raise

    train()
    assert errors == [(True, True)] * 2
    assert (report(module).runtime_calls, report(module).fallback_calls) == (1, 0)


def test_cuda_generator_fixes_dropout_and_the_cpus_is_left_alone():
    module, x = strict(nn.Dropout(0.5)), torch.ones(400, device="cuda")
    module(x)
    on_cpu, masks = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        masks += [module(x), module(x)]
    same = [torch.equal(masks[0], mask) for mask in masks]
    assert same == [True, False, True, False, False, False]
    assert torch.equal(masks[1], masks[3])
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_draw_on_the_cpu_follows_the_cpus_generator():
    module, x = strict(stateless(lambda x: x + torch.rand(len(x)).cuda())), torch.zeros(9).cuda()
    module(x)
    torch.default_generator.manual_seed(1)
    actual = module(x).cpu()
    torch.default_generator.manual_seed(1)
    torch.testing.assert_close(actual, torch.rand(9))


@pytest.mark.parametrize(
    "seed",
    [torch.cuda.manual_seed, lambda n: torch.cuda.default_generators[0].manual_seed(n)],
    ids=["function", "generator"],
)
def test_forward_that_seeds_the_card_is_refused(seed):
    module = strict(stateless(lambda x: (seed(1), F.dropout(x))[1]))
    with pytest.raises(RuntimeError, match="sets torch's random state"):
        module(on_card(4))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_draws_the_same_mask_again(use_reentrant):
    module, x = strict(stateless(lambda x: F.dropout(x) * x)), torch.ones(99).cuda()
    y = checkpoint(module, x.requires_grad_(), use_reentrant=use_reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y.detach())


def test_cuda_graph_is_refused_or_gets_eagers_kernels():
    x = torch.ones(400, device="cuda", requires_grad=True)
    refusing, lenient = strict(nn.Dropout(0.5)), ORTModule(nn.Dropout(0.5))
    refusing(x), lenient(x), lenient.module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="a CUDA graph is capturing"):
            refusing(x)
        with pytest.warns(UserWarning, match="a CUDA graph is capturing"):
            y = lenient(x)
    assert (report(lenient).runtime_calls, report(lenient).fallback_calls) == (1, 1)
    if not stand_in.IS_ACTIVE:
        masks = [graph.replay() or y.clone() for _ in range(2)]
        assert not torch.equal(*masks)


def test_cuda_graph_cannot_capture_our_backward():
    x, side = on_card(4), torch.cuda.Stream()
    with torch.cuda.stream(side):
        y = strict(nn.Tanh())(x)
    gradient = torch.ones_like(y)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        gradient.add_(1)  # torch warns of a graph that is empty.
        with pytest.raises(RuntimeError, match="cannot capture the backward"):
            torch.autograd.grad(y, x, gradient)
