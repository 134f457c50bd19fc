"""Runs a torch.nn.Module's forward and backward in the runtime."""

from ._module import ORTModule, report
from ._options import DebugOptions, LogLevel, enable_custom_autograd_support

__all__ = ["DebugOptions", "LogLevel", "ORTModule", "enable_custom_autograd_support", "report"]
