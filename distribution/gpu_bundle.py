"""Writes a folder from which a machine with a card and no network runs the tests and the benchmark.

python distribution/gpu_bundle.py FOLDER
"""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONTENTS = (
    "onnxruntime_training",
    "test/python",
    "benchmarks",
    "examples",
    "pyproject.toml",
    "LICENSE",
)
STAND_IN = "build/test/mock_cuda/libcuda.so.1"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MOST_BYTES = 55e6


def add_backends(archive: tarfile.TarFile) -> None:
    """Adds nanobind-backend for each Python: the one dependency that a GPU machine may lack."""
    for version in PYTHONS:
        with tempfile.TemporaryDirectory() as folder:
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "nanobind-backend"]
            subprocess.run([*install, "--python-version", version, "--target", folder], check=True)
            archive.add(folder, f"python{version}")


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    packed = folder / "files.tar.gz"
    with tarfile.open(packed, "w:gz", compresslevel=6, dereference=True) as archive:
        for name in (*CONTENTS, STAND_IN):
            archive.add(ROOT / name, name, filter=lambda f: None if "__pycache__" in f.name else f)
        # torch.compile finds the backend in the distribution's metadata.
        [metadata] = Path(sysconfig.get_path("purelib")).glob("ort_training-*.dist-info")
        archive.add(metadata, metadata.name)
        add_backends(archive)
    shutil.copy(ROOT / "distribution/gpu_bundle_run.py", folder / "run.py")
    size = sum(file.stat().st_size for file in folder.iterdir())
    if size >= MOST_BYTES:
        sys.exit(f"{folder} takes {size / 1e6:.0f} MB, and must stay under {MOST_BYTES / 1e6:.0f}")
    print(f"{folder} takes {size / 1e6:.0f} MB. See `python3 {folder}/run.py --help`.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
