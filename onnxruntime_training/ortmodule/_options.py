"""A module's debug options, and the switches that apply to the whole process."""

import dataclasses
import enum
import logging
import os
from pathlib import Path
from types import SimpleNamespace

from . import _env_vars as env_vars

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
            above silence the warnings about pieces and eager calls.
        save_onnx: Writes each capture's graphs to `save_path`, in files that start `onnx_prefix`.
        config: Ignored, as it is in onnxruntime-training.
        verify: Checks each capture's first call against eager, on copies, and raises if an output
            or a gradient differs. That runs forward and backward twice more.

    ORTMODULE_LOG_LEVEL and ORTMODULE_SAVE_ONNX_PATH in the environment override the arguments.
    """

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""
    save_path: str | os.PathLike[str] = ""
    config: object = None
    _: dataclasses.KW_ONLY
    verify: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {self.log_level!r}")
        if not isinstance(self.onnx_prefix, str):
            raise TypeError(f"onnx_prefix must be a string, not {self.onnx_prefix!r}")
        level = env_vars.choice("LOG_LEVEL", LogLevel.__members__, self.log_level)
        object.__setattr__(self, "log_level", level)
        object.__setattr__(self, "save_path", env_vars.text("SAVE_ONNX_PATH") or self.save_path)
        folder = Path(self.save_path)
        if self.save_onnx and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OSError(f"save_path must be a folder that can be written to, and {folder} is not")
        if self.save_onnx and not self.onnx_prefix:
            raise ValueError("save_onnx needs an onnx_prefix to start the files' names with")

    @property
    def logging(self) -> SimpleNamespace:
        return SimpleNamespace(log_level=self.log_level)

    @property
    def save_onnx_models(self) -> SimpleNamespace:
        path = os.fspath(self.save_path or Path.cwd())
        return SimpleNamespace(save=self.save_onnx, name_prefix=self.onnx_prefix, path=path)


def log(options: DebugOptions, message: str) -> None:
    """Logs according to the module's `log_level`, whatever level the logger has."""
    if options.log_level <= LogLevel.INFO:
        level = logging.INFO if _LOGGER.hasHandlers() else logging.WARNING
        _LOGGER.handle(_LOGGER.makeRecord(_LOGGER.name, level, __file__, 0, message, (), None))


class Switches:
    allows_functions = env_vars.choice("ENABLE_CUSTOM_AUTOGRAD", {"0": False, "1": True}, True)


def enable_custom_autograd_support(to_enable: bool = True) -> None:
    """Sets whether modules may use custom autograd Functions. If not, one that does raises."""
    Switches.allows_functions = bool(to_enable)
