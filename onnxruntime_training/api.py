"""onnxruntime-training's on-device training API."""

from ._on_device.checkpoint import CheckpointState
from ._on_device.session import LinearLRScheduler, Module, Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]
