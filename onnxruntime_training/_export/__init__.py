"""Writes a torch module as a training model, which runs without Python."""

from .training_model import export

__all__ = ["export"]
