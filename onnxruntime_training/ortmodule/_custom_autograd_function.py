"""Where scripts for onnxruntime-training import this switch from."""

from ._options import enable_custom_autograd_support

__all__ = ["enable_custom_autograd_support"]
