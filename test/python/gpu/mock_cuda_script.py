"""Runs on the mock of NVIDIA's libraries, without torch, which would load the real ones."""

import ctypes
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxruntime_training import _C, Trainer, backend
from onnxruntime_training._environment import ENVIRONMENT

MOCK = ctypes.CDLL("libcuda.so.1")
MOCK.mock_multiplied_with_bits.restype = MOCK.mock_used_only_stream.restype = ctypes.c_bool
MOCK.mock_exchange.restype = ctypes.c_void_p
RANDOM = np.random.default_rng(0)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def check_trainer(path):
    trainers = [Trainer(path, loss="cross-entropy", providers=[name]) for name in ("cpu", "cuda")]
    batch = {"x": RANDOM.standard_normal((4, 3, 8, 8)), "labels": np.arange(4) % 3}
    for _ in range(3):
        before = MOCK.mock_bytes_moved()
        expected, actual = (trainer.step(batch) for trainer in trainers)
        assert actual == pytest.approx(expected, rel=1e-4)
    # The weights and the optimizer's state have stayed there.
    moved = MOCK.mock_bytes_moved() - before
    assert moved < 4 * batch["x"].size + 200, moved
    assert MOCK.mock_used_only_stream(0)
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        trainers[1].step(batch | {"labels": np.arange(4)})


def check_products():
    kinds = {"float": np.float32, "double": np.float64, "float16": np.float16}
    for name, dtype in (kinds | {"bfloat16": ml_dtypes.bfloat16}).items():
        model = parsed(f"""({name}[2, 5, 3] a, {name}[2, 5, 4] b) => ({name}[2, 3, 4] y) {{
            turned = Transpose<perm = [0, 2, 1]>(a)
            y = MatMul(turned, b) }}""")
        a, b = RANDOM.integers(-5, 5, (2, 5, 3)), RANDOM.integers(-5, 5, (2, 5, 4))
        (y,) = backend.run_model(model, [a.astype(dtype), b.astype(dtype)], "CUDA")
        np.testing.assert_array_equal(y.astype(float), a.transpose(0, 2, 1) @ b)
        assert MOCK.mock_multiplied_with_bits(8 * y.itemsize)


def check_tenancy():
    new_capsule = ctypes.pythonapi.PyCapsule_New
    new_capsule.restype, new_capsule.argtypes = ctypes.py_object, [ctypes.c_void_p] * 3
    tenant = ENVIRONMENT.on_cuda_tensors(0, new_capsule(MOCK.mock_exchange(), None, None))
    model = parsed("(float[N, 2] x) => (float[N, N] y) { t = Transpose(x)  y = MatMul(x, t) }")
    program = _C.Program(model.SerializeToString(), [], tenant)
    blocks = MOCK.mock_blocks()
    MOCK.mock_used_only_stream(0)

    def run(capsule):
        return program.forward([capsule], None, 1, None)[0][0]

    on_device = run(np.eye(2, dtype=np.float32).__dlpack__())
    assert not MOCK.mock_multiplied_with_bits(19)
    before = MOCK.mock_bytes_moved()
    _C.allow_tf32(True)
    on_device = run(on_device)
    assert MOCK.mock_multiplied_with_bits(19)
    assert (MOCK.mock_bytes_moved(), program.copies()) == (before, 0)
    assert MOCK.mock_used_only_stream(5)
    with pytest.raises(MemoryError, match="the tenant is out of memory"):
        run(np.zeros((1 << 14, 2), np.float32).__dlpack__())
    assert MOCK.mock_blocks() == blocks + 1
    with pytest.raises(NotImplementedError, match="on another device"):
        _C.Program(model.SerializeToString(), [], ENVIRONMENT).forward([on_device], None, 1, None)
    del on_device
    assert MOCK.mock_blocks() == blocks


check_trainer(sys.argv[1])
check_products()
check_tenancy()
assert "torch" not in sys.modules
