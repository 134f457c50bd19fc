"""Settings: for one module, and for the process."""

import dataclasses
import enum
import logging
import os
from pathlib import Path

_LOGGER = logging.getLogger("onnxruntime_training")


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


@dataclasses.dataclass(frozen=True)
class DebugOptions:
    """Aids for seeing what a module's capture does.

    Attributes:
        log_level: INFO and below log each capture to the logger "onnxruntime_training". ERROR and
            above silence the warning about running eagerly.
        save_onnx: Writes each capture's graphs to `save_path`, in files that start `onnx_prefix`.
        verify: Checks each capture's first call against eager, on copies, and raises if an output
            or a gradient differs. That runs forward and backward twice more.
    """

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""
    save_path: str | os.PathLike[str] = ""
    _: dataclasses.KW_ONLY
    verify: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {self.log_level!r}")
        if not isinstance(self.onnx_prefix, str):
            raise TypeError(f"onnx_prefix must be a string, not {self.onnx_prefix!r}")
        folder = Path(self.save_path)
        if self.save_onnx and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OSError(f"save_path must be a folder that can be written to, and {folder} is not")


def log(options: DebugOptions, message: str) -> None:
    """The module's own level decides, whatever the logger's is."""
    if options.log_level <= LogLevel.INFO:
        level = logging.INFO if _LOGGER.hasHandlers() else logging.WARNING
        _LOGGER.handle(_LOGGER.makeRecord(_LOGGER.name, level, __file__, 0, message, (), None))


class Switches:
    allows_functions = True


def enable_custom_autograd_support(to_enable: bool = True) -> None:
    """Sets whether modules may use custom autograd Functions. If not, one that does raises."""
    Switches.allows_functions = bool(to_enable)
