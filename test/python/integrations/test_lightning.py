"""Lightning trains a wrapped network, or a wrapped LightningModule, as it does a bare one."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from harness import strict
from torch import nn

from onnxruntime_training import report


class Regression(lightning.LightningModule):
    def __init__(self, wrap=lambda network: network):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.network = wrap(nn.Sequential(*layers))

    def forward(self, x):
        return self.network(x)

    def loss(self, batch):
        return F.mse_loss(self(batch), batch.prod(1, keepdim=True))

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("held_out", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(model, folder, epochs, resume=None):
    batches = torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4).sin(), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
    )
    trainer.fit(model, batches, batches, ckpt_path=resume)
    shown = (model.state_dict(), trainer.callback_metrics["held_out"])
    return shown, trainer.checkpoint_callback.best_model_path


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize("is_whole", [False, True], ids=["network", "LightningModule"])
def test_fit_and_resume(is_whole, tmp_path):
    make = lambda: strict(Regression()) if is_whole else Regression(strict)
    expected, _ = fit(Regression(), tmp_path / "eager", 3)
    _, checkpoint = fit(make(), tmp_path / "ours", 1)
    model = make()
    torch.testing.assert_close(fit(model, tmp_path / "ours", 3, checkpoint)[0], expected)
    assert report(model if is_whole else model.network).runtime_calls == 2 * (4 + 4)
    Regression.load_from_checkpoint(checkpoint)
