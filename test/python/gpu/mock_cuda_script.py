"""Runs on the stand-in for a card, without torch: mock_cuda_script.py CHECK MODEL"""

import ctypes
import os
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxruntime_training import Trainer, backend

MOCK = ctypes.CDLL(None)
MOCK.mock_multiplied_with_bits.restype = MOCK.mock_used_only_stream.restype = ctypes.c_bool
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
    # The weights and the optimizer's state have stayed on the device.
    moved = MOCK.mock_bytes_moved() - before
    assert moved < 4 * batch["x"].size + 200, moved
    assert MOCK.mock_used_only_stream(None)
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        trainers[1].step(batch | {"labels": np.arange(4)})


def check_trainer_in_small_work_groups(path):
    """The device reports a small maximum work-group size for every kernel."""
    MOCK.mock_limit_lanes(100)
    check_trainer(path)


def check_one_wait_for_checks(_):
    """A step's indices and labels go to the device once, and are checked with one wait."""
    model = parsed("""(int64[N] ids) => (float[N, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
        y = Gather(table, ids) }""")
    trainer = Trainer(model, loss="cross-entropy", providers=["cuda"])
    batch = {"ids": np.arange(1000) % 3, "labels": np.arange(1000) % 2}
    trainer.step(batch)
    before = MOCK.mock_bytes_moved(), MOCK.mock_calls(b"cuEventSynchronize")
    trainer.step(batch)
    assert MOCK.mock_calls(b"cuEventSynchronize") == 1
    assert MOCK.mock_bytes_moved() - before[0] < 2 * 8000 + 200
    weights = trainer.weights()["table"]
    with pytest.raises(IndexError, match="index 3 is out of range"):  # The earlier of two errors.
        trainer.step({name: x + 1 for name, x in batch.items()})
    np.testing.assert_array_equal(trainer.weights()["table"], weights)
    assert np.isfinite(trainer.step(batch))


def check_graphs(path):
    """Replays see new batches, new dropout masks, new rates and bad labels."""
    os.environ["ORTT_CUDA_GRAPHS"] = "1"
    dropping = parsed("""(float[4, 3, 8, 8] x) => (float[4, 3] y) <float[3] w = {1, 2, 3},
        float ratio = {0.5}, bool trains = {1}, int64[2] axes = {2, 3}> {
        kept = Dropout(x, ratio, trains)
        sums = ReduceSum<keepdims = 0>(kept, axes)
        y = Mul(sums, w) }""")
    for model in (path, dropping):
        trainers = [Trainer(model, loss="cross-entropy", providers=[n]) for n in ("cpu", "cuda")]
        for _ in range(12):
            batch = {"x": RANDOM.standard_normal((4, 3, 8, 8)), "labels": RANDOM.integers(0, 3, 4)}
            expected, actual = (trainer.step(batch) for trainer in trainers)
            assert actual == pytest.approx(expected, rel=1e-3)
        assert MOCK.mock_calls(b"cuGraphLaunch") >= 12
        with pytest.raises(IndexError, match="Target 3 is out of bounds"):
            trainers[1].step(batch | {"labels": np.arange(4)})


def check_more_jobs_than_one_launch_holds(_):
    count = 150
    inputs, outputs = (", ".join(f"float[{n + 1}] {x}{n}" for n in range(count)) for x in "xy")
    nodes = "\n".join(f"y{n} = {('Sin', 'Exp')[n % 2]}(x{n})" for n in range(count))
    xs = [RANDOM.standard_normal(n + 1).astype(np.float32) for n in range(count)]
    ys = backend.run_model(parsed(f"({inputs}) => ({outputs}) {{ {nodes} }}"), xs, "CUDA")
    for n, (x, y) in enumerate(zip(xs, ys, strict=True)):
        np.testing.assert_allclose(y, (np.sin, np.exp)[n % 2](x), 1e-6)
    assert MOCK.mock_calls(b"cuLaunchKernel") == MOCK.mock_calls(b"Batch") == 2


def check_precisions(_):
    """Each product of a step, in both directions, has the precision that was asked for."""
    model = parsed("""(float[4, 2] x) => (float[4, 2] y) <float[2] b = {0.1, 0.2},
        float[2, 2] v = {0.1, 0.2, 0.3, 0.4}, float[2, 2] w = {0.5, -0.6, 0.7, 0.8}> {
        h = Gemm<transB = 1>(x, v, b)
        a = Tanh(h)
        y = MatMul(a, w) }""")
    batch = {"x": RANDOM.standard_normal((4, 2)), "labels": np.arange(4) % 2}
    for precision, bits in {"tf32": 19, "bfloat16": 16, "float32": 32}.items():
        trainers = [
            Trainer(model, loss="cross-entropy", precision=precision, providers=[name])
            for name in ("cpu", "cuda")
        ]
        for _ in range(2):
            expected, actual = (trainer.step(batch) for trainer in trainers)
            assert actual == pytest.approx(expected, rel=1e-3 if precision == "tf32" else 1e-5)
        assert [n for n in (16, 19, 32) if MOCK.mock_multiplied_with_bits(n)] == [bits]


def check_products(_):
    kinds = {"float": np.float32, "double": np.float64, "float16": np.float16}
    for name, dtype in (kinds | {"bfloat16": ml_dtypes.bfloat16}).items():
        model = parsed(f"""({name}[2, 5, 3] a, {name}[2, 5, 4] b) => ({name}[2, 3, 4] y) {{
            turned = Transpose<perm = [0, 2, 1]>(a)
            y = MatMul(turned, b) }}""")
        a, b = RANDOM.integers(-5, 5, (2, 5, 3)), RANDOM.integers(-5, 5, (2, 5, 4))
        (y,) = backend.run_model(model, [a.astype(dtype), b.astype(dtype)], "CUDA")
        np.testing.assert_array_equal(y.astype(float), a.transpose(0, 2, 1) @ b)
        assert MOCK.mock_multiplied_with_bits(8 * y.itemsize)


def check_kernel_that_does_not_compile(_):
    """A kernel that does not compile fails only its own model, not others in the same batch."""
    x = np.ones((2, 3), np.float32)
    both = parsed("(float[2, 3] x) => (float[2, 3] y) { s = Softmax(x)  y = Sinh(s) }")
    softmax, cosine = (
        parsed(f"(float[2, 3] x) => (float[2, 3] y) {{ y = {op}(x) }}") for op in ("Softmax", "Cos")
    )
    MOCK.mock_refuse_kernels_with(b"sinh")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Sinh.*NVRTC refused a generated kernel"):
            backend.run_model(both, [x], "CUDA")
        np.testing.assert_allclose(backend.run_model(softmax, [x], "CUDA")[0], x / 3)
        np.testing.assert_allclose(backend.run_model(cosine, [x], "CUDA")[0], np.cos(x), 1e-6)


if __name__ == "__main__":
    globals()[f"check_{sys.argv[1]}"](sys.argv[2])
    assert "torch" not in sys.modules
