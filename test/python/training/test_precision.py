"""The Trainer's option `precision`, against torch.autocast."""

import warnings

import numpy as np
import onnx
import providers
import pytest
import real_files as real
import torch
import transformers
from exports import arrays, export, mlp, ortt, stock
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import ORTModule, Trainer

RANDOM = np.random.default_rng(0)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {text}')


def rounded(array):
    return torch.tensor(array).bfloat16().float().numpy()


def distance(actual, expected):
    """Over all the tensors together, as a share of their norm."""
    error = sum(np.square(actual[name] - value).sum() for name, value in expected.items())
    return np.sqrt(error / sum(np.square(value).sum() for value in expected.values()))


class ConvolutionsSumInFloat32(torch.overrides.TorchFunctionMode):
    """As on a GPU. On many CPUs, torch rounds a bfloat16 convolution's partial sums too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_convolution = function in (torch.conv2d, torch.conv_transpose2d)
        if not (is_convolution and torch.is_autocast_enabled("cpu")):
            return function(*args, **kwargs or {})
        with torch.autocast("cpu", enabled=False):
            return function(*(x.bfloat16().float() for x in args[:3]), *args[3:]).bfloat16()


def torchs_gradients(module, compute_loss, *, autocasts):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocasts), ConvolutionsSumInFloat32():
        loss = compute_loss()
    names, weights = zip(*module.named_parameters(), strict=True)
    return arrays(zip(names, torch.autograd.grad(loss, weights), strict=True))


class Bilinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 5))

    def forward(self, x):
        return torch.einsum("bti,io->bto", x, self.weight)


def two_layers(layer, *sizes):
    return lambda: nn.Sequential(layer(6, 16, *sizes), nn.ReLU(), layer(16, 3, *sizes))


# In these, autocast rounds only where the Trainer does, so the two differ only in how they sum.
LAYERS = {
    "Gemm": (two_layers(nn.Linear), (8, 6)),
    "MatMul": (two_layers(nn.Linear), (4, 5, 6)),
    "Conv": (two_layers(nn.Conv2d, 3), (2, 6, 8, 8)),
    "ConvTranspose": (two_layers(nn.ConvTranspose2d, 3), (2, 6, 4, 4)),
    "Einsum": (Bilinear, (4, 5, 6)),
}


@providers.on_each
@pytest.mark.parametrize("operator", LAYERS)
def test_layers_round_as_under_autocast(operator, tmp_path):
    make, shape = LAYERS[operator]
    module, x = make(), torch.randn(shape)
    path = export(module, x, tmp_path / "model.onnx")
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    target = torch.randn_like(module(x))
    exact, mixed = (
        torchs_gradients(module, lambda: F.mse_loss(module(x), target), autocasts=autocasts)
        for autocasts in (False, True)
    )
    trainer = Trainer(path, loss="mse", precision="bfloat16", providers=[providers.current])
    ours = trainer.gradients(arrays({"x": x, "target": target}))
    assert {gradient.dtype for gradient in ours.values()} == {np.dtype(np.float32)}
    assert distance(ours, mixed) < distance(exact, mixed) / 10


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x, attention_mask=torch.ones_like(x), use_cache=False).logits


@pytest.mark.filterwarnings("ignore:some tensors look like computed tables")
def test_language_model_keeps_its_recognised_layers(tmp_path, rewrites):
    """It is long enough that bfloat16 could not hold its positions, and for the fused loss."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=4200, initializer_range=0.2
    )
    module = Logits(transformers.LlamaForCausalLM(config)).eval()
    tokens = torch.randint(4200, (1, 1024))
    path = export(module, tokens, tmp_path / "model.onnx")

    def compute_loss():
        return F.cross_entropy(module(tokens)[0, :-1], tokens[0, 1:])

    exact, mixed = (torchs_gradients(module, compute_loss, autocasts=a) for a in (False, True))
    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = ["input_ids" if name == "x" else name for name in node.input]
    model.graph.input[0].name = "input_ids"
    ours = Trainer(model, loss="next-token", precision="bfloat16").gradients({"input_ids": tokens})
    assert (rewrites.count("attention"), rewrites.count("projected-loss")) == (2, 1)
    assert 1 / 2 < distance(ours, exact) / distance(mixed, exact) < 2


def test_attention_rounds_its_operands_and_not_its_mask():
    model = parsed("""(float[1, 2, 5, 4] q, float[1, 2, 5, 4] k, float[1, 2, 5, 4] v, float[5, 5] m)
        => (float[1, 2, 5, 4] y) <float[4] w = {0, 0, 0, 0}> {
        attended = Attention(q, k, v, m)
        y = Add(attended, w) }""")
    q, k, v = torch.randn(3, 1, 2, 5, 4)
    mask = 1000 + torch.randn(5, 5)
    batch = arrays({"q": q, "k": k, "v": v, "m": mask, "target": torch.zeros_like(q)})
    wide = F.scaled_dot_product_attention(*(x.bfloat16().float() for x in (q, k, v)), mask)
    loss = Trainer(model, loss="mse", precision="bfloat16").step(batch)
    assert loss == pytest.approx(wide.bfloat16().float().square().mean().item(), rel=1e-5)


def test_product_of_positions_stays_exact():
    model = parsed("""(int64[4, 1] positions) => (float[4, 2] y) <float[1, 2] w = {1, 0.123}> {
        counted = Cast<to = 1>(positions)
        y = MatMul(counted, w) }""")
    batch = {"positions": np.arange(1001, 1005)[:, None], "target": np.zeros((4, 2))}
    plain, mixed = (Trainer(model, loss="mse", precision=p) for p in ("float32", "bfloat16"))
    assert mixed.step(batch) == plain.step(batch)


def test_product_in_a_body_is_rounded():
    model = parsed("""(float[3, 2] x, bool c) => (float[3, 1] y) <float[2, 1] w = {0.3, 0.7}> {
        y = If(c) <then_branch = a () => (float[3, 1] t) { t = MatMul(x, w) },
                   else_branch = b () => (float[3, 1] e) { e = MatMul(x, w) }> }""")
    x = RANDOM.standard_normal((3, 2), np.float32)
    batch = {"x": x, "c": np.array(True), "target": np.zeros((3, 1))}
    y = rounded(rounded(x) @ rounded(np.float32([[0.3], [0.7]])))
    trainer = Trainer(model, loss="mse", precision="bfloat16")
    expected = rounded(rounded(x).T @ rounded(2 * y / 3))
    np.testing.assert_array_equal(trainer.gradients(batch)["w"], expected)


def test_quantised_weights_stay_packed(tmp_path, rewrites):
    path = export(mlp(32, 32), torch.ones(2, 3, 32), tmp_path / "model.onnx", fold=True)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
    quantizer.process()
    batch = {name: RANDOM.standard_normal((2, 3, 32)) for name in ("x", "target")}
    gradients, counts = [], []
    for precision in ("float32", "bfloat16"):
        trainer = Trainer(quantizer.model.model, loss="mse", lora=2, precision=precision)
        gradients.append(trainer.gradients(batch))
        counts.append(rewrites.count("packed-weights"))
    assert counts[1] == 2 * counts[0] > 0
    assert 0 < distance(*gradients) < 2**-6


@pytest.fixture
def small(tmp_path):
    path = export(mlp(), torch.ones(2, 6), tmp_path / "model.onnx")
    return path, {"x": RANDOM.standard_normal((8, 6), np.float32), "labels": np.arange(8) % 3}


def test_files_and_evaluation_stay_float32(small, tmp_path):
    path, batch = small
    plain, mixed = (
        Trainer(path, loss="cross-entropy", learning_rate=1e-5, precision=precision)
        for precision in ("float32", "bfloat16")
    )
    assert mixed.evaluate(batch)[0] == plain.evaluate(batch)[0]
    assert mixed.step(batch) != plain.step(batch)
    # bfloat16 weights would have lost so small an update.
    assert distance(mixed.weights(), plain.weights()) < 1e-5
    kinds = []
    for trainer in (plain, mixed):
        trainer.save(tmp_path / "checkpoint")
        kinds.append({name: x.dtype for name, x in load_file(tmp_path / "checkpoint").items()})
    assert kinds[0] == kinds[1]
    plain.load(tmp_path / "checkpoint")
    assert distance(plain.weights(), mixed.weights()) == 0
    mixed.export_model(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.node == onnx.load(path).graph.node
    (y,) = stock(tmp_path / "out.onnx", x=batch["x"])
    np.testing.assert_allclose(mixed.predict({"x": batch["x"]})["y"], y, 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["cpu", providers.GPUS[0]])
def test_tf32_changes_nothing_without_cuda(name, small):
    path, batch = small
    plain, allowed = (
        Trainer(path, loss="cross-entropy", precision=precision, providers=[name])
        for precision in ("float32", "tf32")
    )
    assert distance(allowed.gradients(batch), plain.gradients(batch)) == 0


def test_command_remembers_its_precision_and_may_change_it(small, tmp_path):
    path, batch = small
    np.savez(tmp_path / "data.npz", **batch)
    files = path, tmp_path / "data.npz", "-o", tmp_path / "out.safetensors"

    def train(*options):
        ortt("train", *files, "--loss", "cross-entropy", *options)
        return load_file(tmp_path / "out.safetensors")

    whole = train("--precision", "bfloat16", "--epochs", 3)
    for options, is_same in (((), True), (("--precision", "float32"), False)):
        train("--precision", "bfloat16", "--overwrite")
        assert (distance(train("--resume", "--epochs", 3, *options), whole) == 0) == is_same
    assert "bfloat16" in ortt("train", *files, "--precision", "half", status=2)


def test_refusals_say_why(small, tmp_path):
    path, _ = small
    with pytest.raises(ValueError, match="precision must be one of 'float32', 'tf32', 'bfloat16'"):
        Trainer(path, precision="float16")
    with warnings.catch_warnings(action="ignore"):
        half = float16.convert_float_to_float16(onnx.load(path), keep_io_types=True)
    with pytest.raises(RuntimeError, match="this one has float16 values"):
        Trainer(half, loss="cross-entropy", precision="bfloat16")
    ORTModule(mlp()).export(tmp_path / "training.onnx", torch.ones(2, 6))
    with pytest.raises(RuntimeError, match="its backward pass is in the file"):
        Trainer(tmp_path / "training.onnx", loss="cross-entropy", precision="bfloat16")


@pytest.mark.long
def test_pretrained_encoder_is_about_as_exact_as_under_autocast(rewrites):
    module = transformers.AutoModel.from_pretrained(real.MINILM, add_pooling_layer=False).eval()
    module.embeddings.word_embeddings.padding_idx = None  # The file's Gather trains that row too.
    batch = real.tokens(real.MINILM)
    target = torch.randn(*batch["input_ids"].shape, 384)

    def compute_loss():
        return F.mse_loss(module(**{k: torch.tensor(x) for k, x in batch.items()})[0], target)

    exact, mixed = (torchs_gradients(module, compute_loss, autocasts=a) for a in (False, True))
    trainer = Trainer(real.minilm(), loss="mse", precision="bfloat16", learning_rate=1e-4)
    assert rewrites.count("attention") == 6
    batch = batch | {"target": target.numpy()}
    ours = trainer.gradients(batch)
    # The exporter has renamed the matrices.
    exact = {name: gradient for name, gradient in exact.items() if name in ours}
    assert len(exact) > 60
    assert 1 / 2 < distance(ours, exact) / distance(mixed, exact) < 2
    losses = [trainer.step(batch) for _ in range(4)]
    assert losses == sorted(losses, reverse=True)
