"""What torch's two exporters do to parameters must not change how a model trains."""

import numpy as np
import pytest
import torch
from exports import cnn, export, stock
from torch import nn

from onnxruntime_training import Trainer


class Mixed(nn.Module):
    """Has norms with equal initial weights, a layer that is called twice, and constant tensors."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(8))
        self.body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())
        self.shared, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.head = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.head(self.norm(self.shared(self.shared(self.body(x - self.mean)).tanh())))


class Recurrent(nn.Module):
    """The exporter makes initializers of the group norm's ones and of the LSTM's zero state."""

    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.GroupNorm(2, 4), nn.LSTM(8, 8, batch_first=True)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.lstm(self.norm(x))[0]


def with_dynamo(module, x, path):
    torch.onnx.export(module.eval(), (x,), path, input_names=["x"], verbose=False)
    return path


def with_torchscript(module, x, path):
    return export(module, x, path, fold=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "exporter", "frozen"),
    [
        (Mixed, with_torchscript, None),
        (Mixed, with_torchscript, "body"),
        (Mixed, with_torchscript, "head"),
        (Mixed, with_dynamo, None),
        (Mixed, with_dynamo, "body"),
        (Recurrent, with_dynamo, None),
    ],
)
def test_trains_as_the_module_does(tmp_path, make, exporter, frozen):
    module, x, target = make(), torch.randn(2, 4, 8), torch.randn(2, 4, 8)
    options = {"loss": "mse", "optimizer": "sgd", "learning_rate": 0.5}
    trainer = Trainer(
        exporter(module, x, tmp_path / "model.onnx"),
        frozen=[f"{frozen}.*"] if frozen else [],
        **options,
    )
    if frozen:
        module.get_submodule(frozen).requires_grad_(False)
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), target).backward()
        optimizer.step()
        trainer.step({"x": x, "target": target})
    trainer.export_model(tmp_path / "trained.onnx")
    np.testing.assert_allclose(
        *stock(tmp_path / "trained.onnx", x=x.numpy()), module(x).detach(), 1e-4, 1e-5
    )


@pytest.mark.filterwarnings("ignore")
def test_convolutions_with_batch_norm_folded_in_are_weights(tmp_path):
    for exporter in (with_torchscript, with_dynamo):
        module = cnn()
        module(torch.randn(2, 3, 8, 8))  # With fresh statistics, folding would make no biases.
        path = exporter(module, torch.randn(2, 3, 8, 8), tmp_path / "model.onnx")
        assert len(Trainer(path, loss="mse").trainable) == 6
        assert len(Trainer(path, loss="mse", trainable=["0.*"]).trainable) == 2


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        nn.init.zeros_(self.bias)
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return super().forward(x) * (1 + self.gate)


def test_untrained_copy_keeps_its_value_in_the_exported_model(tmp_path):
    x = torch.randn(2, 4).numpy()
    trainer = Trainer(
        export(Gated(), torch.tensor(x), tmp_path / "m.onnx"), loss="mse", learning_rate=0.5
    )
    trainer.step({"x": x, "target": [5, 5]})
    trainer.export_model(tmp_path / "trained.onnx")
    np.testing.assert_allclose(
        *stock(tmp_path / "trained.onnx", x=x), trainer.predict({"x": x})["y"], 1e-5
    )
