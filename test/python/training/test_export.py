"""From a torch module to a training model, and its weights back."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from exports import arrays, assert_close, cnn, mlp, ortt, stock
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from onnxruntime_training import ORTModule, Trainer, register_schemas


def exported(module, path, *args, **kwargs):
    ORTModule(module, fallback="error").export(path, *args, **kwargs)
    return path


def test_round_trip_with_buffers_and_frozen_weights(tmp_path):
    module, twin = cnn(), cnn()
    module[0].requires_grad_(False)
    module.register_buffer("unused", torch.arange(3))
    twin.register_buffer("unused", torch.zeros(3, dtype=torch.int64))
    path = exported(module, tmp_path / "model.onnx", torch.randn(4, 3, 8, 8))
    assert module.training
    assert module[1].num_batches_tracked == 0
    register_schemas()
    onnx.checker.check_model(path)
    assert "ConvGradWeight" in {node.op_type for node in onnx.load(path).graph.node}

    trainer = Trainer(path, loss="cross-entropy", learning_rate=0.01)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    for rows in (4, 7, 3):
        x, labels = torch.randn(rows, 3, 8, 8), torch.randint(3, (rows,))
        loss = F.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step({"input": x, "labels": labels}) == pytest.approx(loss.item(), rel=1e-4)
    trainer.export_weights(tmp_path / "weights.safetensors")
    twin.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert_close(arrays(twin.state_dict()), arrays(module.state_dict()), atol=1e-5)

    expected = twin.eval()(x).detach()
    trainer.export_model(tmp_path / "inference.onnx")
    for actual in (
        trainer.predict({"input": x})["output"],
        *stock(tmp_path / "inference.onnx", input=x.numpy()),
    ):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
    with pytest.raises(
        RuntimeError, match=r"'0\.weight' had no gradient when the model was exported"
    ):
        Trainer(path, loss="mse", trainable=["0.weight"])


def test_language_model_with_its_own_loss_and_tied_weights(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, use_cache=False
    )
    module = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(50, (2, 6))
    path = exported(module, tmp_path / "model.onnx", ids, labels=ids.clone())
    trainer = Trainer(path, output="loss")
    ids = torch.randint(50, (3, 9))
    module(ids, labels=ids).loss.backward()
    expected = arrays((name, p.grad) for name, p in module.named_parameters())
    assert_close(trainer.gradients({"input_ids": ids, "labels": ids}), expected)
    trainer.step({"input_ids": ids, "labels": ids})
    trainer.export_weights(tmp_path / "weights.safetensors")
    module.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert_close(
        trainer.weights(), {"transformer.wte.weight": module.lm_head.weight.detach()}, 0, 0
    )
    trainer.set_weights(module.state_dict())


def test_dropout_is_seeded_and_off_in_evaluation(tmp_path):
    module, x = mlp(dropout=0.5), torch.randn(8, 6)
    path = exported(module, tmp_path / "model.onnx", x)
    batch = {"input": x, "target": torch.zeros(8, 3)}
    runs = [Trainer(path, loss="mse", learning_rate=0, seed=seed) for seed in (1, 1, 2)]
    first, again, other = ([run.step(batch) for _ in range(2)] for run in runs)
    assert first == again != other
    assert first[0] != first[1]
    assert runs[0].evaluate(batch)[0] == pytest.approx(module.eval()(x).square().mean().item())


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {"y": y * 2 if len(x) > 4 else y, "roots": (y * 0).sqrt()}


def test_assumptions_about_sizes_are_checked_and_unused_outputs_add_nothing(tmp_path):
    module, x = Branching(2, 2), torch.randn(9, 2)
    trainer = Trainer(exported(module, tmp_path / "model.onnx", torch.randn(6, 2)), loss="mse")
    module(x)["y"].square().mean().backward()
    assert_close(trainer.gradients({"x": x, "target": 0 * x}), {"weight": module.weight.grad})
    with pytest.raises(RuntimeError, match=r"exported for sizes where .*x.shape\[0\]"):
        trainer.step({"x": x[:3], "target": x[:3]})


class EitherSize(nn.PReLU):
    def forward(self, x):
        x = x * 2 if (x.shape[0] > 4) | (x.shape[1] > 4) else x * 3
        return self.weight * (x.sin() if x.shape[2] % 2 else x.cos())


def test_assumption_that_holds_an_or_leaves_the_others_in_force(tmp_path):
    module = EitherSize()
    trainer = Trainer(exported(module, tmp_path / "model.onnx", torch.randn(5, 2, 3)), loss="mse")
    for shape in ((5, 2, 3), (2, 6, 5)):
        x = torch.randn(shape)
        (actual,) = trainer.predict({"x": x}).values()
        torch.testing.assert_close(torch.from_numpy(actual), module(x))
    for shape in ((5, 2, 4), (2, 5, 4), (2, 2, 3)):
        with pytest.raises(RuntimeError, match="exported for sizes where"):
            trainer.predict({"x": torch.randn(shape)})


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.mean(0)
        return super().forward(x - self.mean)


def test_buffer_that_forward_assigns_is_updated(tmp_path):
    module, x = Centred(), torch.randn(3, 2)
    trainer = Trainer(exported(module, tmp_path / "model.onnx", x), loss="mse", learning_rate=0)
    for _ in range(3):
        assert trainer.step({"x": x, "target": 0 * x}) == pytest.approx(
            module(x).square().mean().item(), 1e-5
        )


def test_gradient_hook_is_refused(tmp_path):
    module = nn.Linear(2, 2)
    module.weight.register_hook(torch.zeros_like)
    with pytest.raises(RuntimeError, match="weight has a gradient hook"):
        exported(module, tmp_path / "model.onnx", torch.ones(3, 2))


def test_stored_backward_is_what_runs(tmp_path):
    module, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2)
    model = onnx.load(exported(module, tmp_path / "model.onnx", x))
    batch = {"input": x, "target": 0 * x}
    expected = -Trainer(model, loss="mse").gradients(batch)["0.bias"]
    (last,) = (node for node in model.graph.node if node.output[0] == "0.bias_grad")
    last.op_type = "Neg"
    np.testing.assert_array_equal(Trainer(model, loss="mse").gradients(batch)["0.bias"], expected)
    model.metadata_props[0].value = "2"
    with pytest.raises(NotImplementedError, match="has format 2"):
        Trainer(model)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x, mode, shift):
        return factor * x + shift

    @staticmethod
    def backward(ctx, grad):
        return None, grad, None, None


class Scaled(nn.Linear):
    def forward(self, x, shift):
        return Scale.apply(2.5, super().forward(x), "fast", shift)


def test_python_op_is_shown_and_refused_by_name(tmp_path):
    path = exported(Scaled(2, 2), tmp_path / "model.onnx", torch.randn(3, 2), torch.randn(2))
    with pytest.raises(NotImplementedError, match=r"calls '.*\.Scale' in Python"):
        Trainer(path, loss="mse")
    nodes = json.loads(ortt("inspect", path, "--json"))["nodes"]
    forward, backward = (node for node in nodes if node["provider"] == "host")
    assert forward["call"].endswith(f".Scale(2.5, {forward['inputs'][0]}, 'fast', shift)")
    assert (backward["op"], backward["pass"]) == ("ortt::PythonOpGrad", "backward")
    picture = ortt("inspect", path, "--dot")
    for kind in ("forward", "backward", "forward host", "backward host"):
        assert f'class="{kind}"' in picture


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: nn.Linear.forward(self, x.mul_(2)), "changes its argument x"),
        (lambda self, x: nn.Linear.forward(self, x) if x.sum() > 0 else x, "branch"),
        (lambda self, x: x + 1, "no result depends"),
    ],
)
def test_refusal_leaves_the_old_file(tmp_path, forward, message):
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(RuntimeError, match=f"cannot be exported, because .*{message}"):
        exported(type("Odd", (nn.Linear,), {"forward": forward})(2, 2), path, torch.ones(3, 2))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
