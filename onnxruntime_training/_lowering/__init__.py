"""Translates a trace's ATen operators into an ONNX graph with the same gradients."""

# Importing a family enters its rules in the table.
from . import convolution, creation, elementwise, indexing, losses, movement, network, reductions
from .model import Lowered, lower

__all__ = [
    "Lowered",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "losses",
    "lower",
    "movement",
    "network",
    "reductions",
]
