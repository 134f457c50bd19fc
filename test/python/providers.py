"""The providers that tests run on, and the one that the running test uses."""

import pytest

from onnxruntime_training._environment import with_providers

current = "cpu"
device = "cpu"  # Where Twins puts the tensors of the module that it wraps.

# A test fails where its provider is absent. The marks choose which ones run.
GPUS = [
    pytest.param(name, marks=[pytest.mark.gpu, getattr(pytest.mark, name)])
    for name in ("opencl", "cuda")
]

on_each = pytest.mark.usefixtures("provider")


def why_absent(name):
    try:
        with_providers([name])
    except NotImplementedError as error:
        return str(error)
    return None


def environment():
    return with_providers([current])
