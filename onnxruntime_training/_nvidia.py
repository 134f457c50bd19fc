"""Finds NVRTC, cuBLAS and cuBLASLt in NVIDIA's wheels, where the system's loader does not look."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path


@functools.cache
def load_from_wheels() -> None:
    """Loads each library that is not loaded yet. The CUDA provider prefers a loaded copy."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations if package else None
    for name in ("nvrtc", "cublasLt", "cublas"):
        files = [f"lib{name}.so.{version}" for version in (13, 12)]
        found = [
            path for f in files for root in roots or () for path in Path(root).glob(f"*/lib/{f}")
        ]
        if found and not any(map(_is_loaded, files)):
            # NVRTC opens its built-ins by name, and some of its wheels have no run path.
            for path in (*found[0].parent.glob(f"lib{name}-builtins.so.*"), found[0]):
                ctypes.CDLL(str(path))


def _is_loaded(file: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(file, os.RTLD_NOLOAD))
    return False
