"""Runs the CUDA tests and the benchmark from the bundle that this file is in, part by part.

It compiles and downloads nothing. Each part is stopped before it has taken eight minutes.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

SECONDS_FOR_A_PART, SECONDS_TO_REPORT = 450, 20
CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES, 8)
PACKAGES = ["torch", "onnx", "onnxruntime", "pytest", "xdist", "sklearn", "timm", "transformers"]
PACKAGES += ["peft", "accelerate", "lightning"]

# For each part: the tests' folder, and their marks.
TESTS = {
    "tensors": ("test/python/gpu", "cuda_tensors and not real_card"),
    "workloads": ("test/python/gpu", "real_card"),
    "kernels": ("test/python/gpu", "cuda and not cuda_tensors"),
    "torch-operators": ("test/python/lowering", "cuda"),
    "onnx-operators": ("test/python/test_*.py", "cuda"),
}
# torch.compile takes a minute or so for each of the larger workloads.
_WORKLOADS = {
    "small": ["mlp", "gru", "moe"],
    "images": ["resnet18", "mobilenet"],
    "text": ["bert", "gpt2", "llama_lora"],
}
BENCHMARKS = {
    f"{device}-{group}": [*names, "--device", device]
    for device in ("cuda", "cpu")
    for group, names in _WORKLOADS.items()
}
BENCHMARKS |= {
    f"autocast-{name}": [name, "--autocast", "--device", "cuda"]
    for name in ("bert", "llama_lora", "gpt2_124m", "resnet50")
}


def unpacked() -> Path:
    archive = Path(__file__).with_name("files.tar.gz")
    name = f"ortt-bundle-{os.getuid()}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:12]}"
    root = Path(tempfile.gettempdir(), name)
    if not root.exists():
        draft = Path(tempfile.mkdtemp())
        with tarfile.open(archive) as files:
            files.extractall(draft, filter="data")
        draft.rename(root)
    return root


def arguments_for(part: str, root: Path, is_rehearsal: bool) -> list[str]:
    if part in BENCHMARKS and not is_rehearsal:
        return ["benchmarks/bench.py", *BENCHMARKS[part]]
    if part in BENCHMARKS:  # The stand-in is far too slow for more, and cannot run Triton.
        device = BENCHMARKS[part][-2:]
        return ["test/python/stand_in.py", "bench", "mlp", *device, "--no-compile", "--rounds=1"]
    pattern, marks = TESTS[part]
    if is_rehearsal:  # The stand-in takes the workloads at their reduced sizes only.
        marks = "cuda_tensors" if marks == "real_card" else marks
        marks = f"({marks}) and not real_card"
        pattern = "test/python/gpu/test_workloads.py" if part == "workloads" else pattern
    return [
        *("-m", "pytest", "-q", "--tb=short", "--durations=5", "--dist=worksteal"),
        *(f"--numprocesses={WORKERS}", "-m", marks),
        *map(str, sorted(root.glob(pattern))),
    ]


def run(part: str, root: Path, is_rehearsal: bool, extra: list[str]) -> bool:
    backend = root / f"python{sys.version_info.major}.{sys.version_info.minor}"
    paths = os.pathsep.join(map(str, (root, backend, root / "benchmarks")))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    if part in TESTS:
        environment |= {"OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": str(CORES // WORKERS)}
    if is_rehearsal:
        environment["LD_PRELOAD"] = str(root / "build/test/mock_cuda/libcuda.so.1")
    command = [sys.executable, *arguments_for(part, root, is_rehearsal), *extra]
    started = time.monotonic()
    with subprocess.Popen(command, cwd=root, env=environment, process_group=0) as process:
        try:
            outcome = "failed" if process.wait(SECONDS_FOR_A_PART) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            process.send_signal(signal.SIGINT)  # pytest then reports the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    print(f"{part} {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to pytest or to the benchmark, as -k=NAME."
    )
    parser.add_argument(
        "parts", nargs="+", choices=[*TESTS, *BENCHMARKS], metavar="PART", help="%(choices)s"
    )
    parser.add_argument("--stand-in", action="store_true", help="rehearse without a card")
    arguments, extra = parser.parse_known_args()
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}")
    root = unpacked()
    passed = [run(part, root, arguments.stand_in, extra) for part in arguments.parts]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
