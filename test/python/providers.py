"""The providers that this machine has, and the one that the running test uses."""

import pytest

from onnxruntime_training import _C
from onnxruntime_training._environment import with_providers

current = "cpu"


def why_absent(name):
    try:
        with_providers([name])
    except NotImplementedError as error:
        return str(error)
    return None


GPUS = [
    pytest.param(name, marks=[pytest.mark.gpu, getattr(pytest.mark, name)])
    for name in ("opencl", "cuda")
    if not why_absent(name)
]

on_each = pytest.mark.usefixtures("provider")


def environment():
    return with_providers([current])


def has_nvrtc():
    try:
        _C.compile_for_cuda("", 80)
    except NotImplementedError:
        return False
    return True
