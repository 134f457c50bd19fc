"""What check_install.py runs inside a new environment. It prints nothing if all is well.

install_probe.py no-torch | types | torch [MODULE_TO_IMPORT_FIRST]
"""

import copy
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
line (float[n, 1] x) => (float[n, 1] y) <float[1, 1] w = {0.0}> { y = MatMul(x, w) }
"""
TYPED = """
from onnxruntime_training import Trainer, _C
reveal_type(Trainer("model.onnx").step({}))
reveal_type(_C.Environment().gradient_rules())
"""


def run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def fit_a_line() -> None:
    """Fits y = 3x through each interface that needs no torch."""
    import numpy as np
    import onnx

    import onnxruntime_training as ortt
    from onnxruntime_training import api, artifacts

    assert Path(ortt.__file__).is_relative_to(sys.prefix)
    model = onnx.parser.parse_model(MODEL)
    x = np.array([[1], [2]], np.float32)
    trainer = ortt.Trainer(model, loss="mse", optimizer="sgd", learning_rate=0.1)
    for _ in range(40):
        trainer.step({"x": x, "target": 3 * x})
    np.testing.assert_allclose(trainer.weights()["w"], [[3]], rtol=1e-5)

    _, gradient = ortt.backend.prepare(ortt.differentiate(model, ["w"])).run([x, x])
    np.testing.assert_allclose(gradient, [[5]])

    artifacts.generate_artifacts(model, requires_grad=["w"], loss=artifacts.LossType.MSELoss)
    module = api.Module("training_model.onnx", api.CheckpointState.load_checkpoint("checkpoint"))
    np.testing.assert_allclose(module(x, 3 * x), 22.5)

    onnx.save(model, "line.onnx")
    np.savez("line.npz", x=np.tile(x, (50, 1)), target=np.tile(3 * x, (50, 1)))
    options = (
        "--loss",
        "mse",
        "--lr",
        "0.1",
        "--epochs",
        "100",
        "--overwrite",
        "-o",
        "fitted.onnx",
    )
    subprocess.run(
        ["ortt", "train", "line.onnx", "line.npz", *options], check=True, capture_output=True
    )
    [fitted] = onnx.load("fitted.onnx").graph.initializer
    np.testing.assert_allclose(onnx.numpy_helper.to_array(fitted), [[3]], rtol=0.02)


def check_without_torch() -> None:
    assert importlib.util.find_spec("torch") is None
    fit_a_line()
    try:
        from onnxruntime_training import ORTModule  # noqa: F401
    except ImportError as error:
        assert "ort-training[torch]" in str(error)
    else:
        raise AssertionError("ORTModule was imported without torch")


def check_types() -> None:
    revealed = run("mypy", "--strict", "-c", TYPED).replace("builtins.", "")
    assert '"float"' in revealed and '"set[str]"' in revealed, revealed


def check_with_torch() -> None:
    import onnxruntime
    import torch
    from torch import nn

    from onnxruntime_training import ORTModule, report

    def gradients(model: Any) -> list[Any]:
        model(images).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    class Branch(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x.sin() if x.sum() > 0 else x.cos()

    images = torch.randn(4, 3, 8, 8)
    eager = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(288, 2))
    whole = ORTModule(copy.deepcopy(eager), fallback="error")
    branching = nn.Sequential(copy.deepcopy(eager), Branch())
    compiled = torch.compile(
        copy.deepcopy(branching), backend="ortt", options={"fallback": "error"}
    )
    torch.testing.assert_close(gradients(whole), gradients(eager))
    torch.testing.assert_close(gradients(compiled), gradients(branching))
    assert report(whole).runtime_calls == 1

    fit_a_line()
    session = onnxruntime.InferenceSession("fitted.onnx")
    assert abs(session.run(None, {"x": torch.ones(1, 1).numpy()})[0].item() - 3) < 0.1


if __name__ == "__main__":
    for name in sys.argv[2:]:
        importlib.import_module(name)
    {"no-torch": check_without_torch, "types": check_types, "torch": check_with_torch}[
        sys.argv[1]
    ]()
