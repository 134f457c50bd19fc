"""A training script for the on-device API, which runs on either package.

script.py PACKAGE JOBS.json
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import onnx


def generate(package, model, folder, loss, optimizer):
    artifacts = importlib.import_module(f"{package}.artifacts")
    model = onnx.load(model)
    names = [tensor.name for tensor in model.graph.initializer]
    frozen = [name for name in names if "running_" in name or name == "0.bias"]
    Path(folder).mkdir()
    artifacts.generate_artifacts(
        model,
        requires_grad=[name for name in names if name not in frozen],
        frozen_params=frozen,
        loss=artifacts.LossType[loss],
        optimizer=artifacts.OptimType[optimizer],
        artifact_directory=folder,
        additional_output_names=["y"],
        nominal_checkpoint=True,
    )


def eval_model(package, folder):
    """Upstream refuses its own eval models until their batch norms have a single output."""
    if package == "onnxruntime_training":
        return folder / "eval_model.onnx"
    model = onnx.load(folder / "eval_model.onnx")
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            del node.output[1:]
    onnx.save(model, folder / "mended.onnx")
    return folder / "mended.onnx"


def train(package, folder, checkpoint, data, result):
    """Takes five steps of two batches each. Saves what it saw, a checkpoint and a model."""
    api = importlib.import_module(f"{package}.api")
    folder, data = Path(folder), np.load(data)
    state = api.CheckpointState.load_checkpoint(checkpoint)
    module = api.Module(folder / "training_model.onnx", state, eval_model(package, folder))
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    seen = {"first rate": optimizer.get_learning_rate(), "losses": [], "rates": []}
    scheduler = api.LinearLRScheduler(optimizer, 12, 2, 0.01)  # Upstream swaps the counts.
    for step in range(5):
        for batch in (2 * step, 2 * step + 1):
            loss, seen["y"] = module.train()(data["x"][batch], data["target"][batch])
            seen["losses"].append(loss)
        seen["rates"].append(optimizer.get_learning_rate())
        optimizer.step()
        scheduler.step()
        module.lazy_reset_grad()
    seen["eval loss"], seen["eval y"] = module.eval()(data["x"][0], data["target"][0])
    seen["inputs"] = module.input_names()
    seen["sizes"] = [module.get_parameters_size(), module.get_parameters_size(False)]
    seen["buffer"] = module.get_contiguous_parameters(False).numpy()
    seen["properties"] = sorted(f"{name}={value}" for name, value in state.properties)
    for name, parameter in state.parameters:
        if parameter.requires_grad:
            seen[f"gradient of {name}"] = parameter.grad
    for name, value in {"epoch": 3, "best": 0.5, "note": "fine"}.items():
        state.properties[name] = value
    api.CheckpointState.save_checkpoint(state, f"{result}.ckpt", include_optimizer_state=True)
    module.export_model_for_inferencing(f"{result}.onnx", ["y"])
    np.savez(f"{result}.npz", **seen)


def run(package, jobs):
    for name, *arguments in jobs:
        {"generate": generate, "train": train}[name](package, *arguments)


if __name__ == "__main__":
    run(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
