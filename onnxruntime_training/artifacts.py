"""Writes the files that `onnxruntime_training.api` trains from."""

from ._on_device.generate import LossType, OptimType, generate_artifacts

__all__ = ["LossType", "OptimType", "generate_artifacts"]
