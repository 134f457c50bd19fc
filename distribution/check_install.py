"""Installs the package in each supported way, into new environments, and trains with it there.

python distribution/check_install.py dist [wheel sdist folder git]

Each way but the wheel compiles everything. `git` and `folder` take the last commit.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROBE = Path(__file__).with_name("install_probe.py")
TORCH_RELEASES = ("2.11.*", "2.12.*", "2.13.*", "2.14.*", "2.15.*", "2.16.*")
WAYS = ("wheel", "sdist", "folder", "git")


class Environment:
    def __init__(self, folder: Path, python: str = sys.executable) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        subprocess.run([python, "-m", "venv", folder], check=True)

    def pip(self, *arguments: object, cwd: Path | None = None) -> None:
        command = [self.python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
        subprocess.run(list(map(str, command)), check=True, cwd=cwd or self.folder)

    def install(self, *requirements: object, cwd: Path | None = None) -> None:
        self.pip("install", "--no-compile", *requirements, cwd=cwd)

    def add(self, *requirements: object) -> None:
        """Installs packages that are not under test. It uses uv, which is much faster for torch."""
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", self.python]
        subprocess.run(list(map(str, [*command, *requirements])), check=True)

    def pytest(self, label: str, *arguments: object, **variables: str) -> None:
        """Runs the checkout's tests on the installed package."""
        command = [self.python, "-m", "pytest", "-q", "--numprocesses=auto", "--maxprocesses=4"]
        variables = os.environ | {"OMP_WAIT_POLICY": "passive"} | variables
        if subprocess.run(
            list(map(str, [*command, *arguments])), cwd=self.folder, env=variables
        ).returncode:
            sys.exit(f"FAILED  {label}")
        print(f"ok  {label}", flush=True)

    def probe(self, label: str, *arguments: str) -> None:
        """Runs the probe with no compiler, conda or checkout in reach. Any output is a failure."""
        started = time.perf_counter()
        result = subprocess.run(
            [self.python, "-I", shutil.copy(PROBE, self.folder), *arguments],
            cwd=self.folder,
            env={"PATH": str(self.python.parent), "HOME": str(self.folder)},
            capture_output=True,
            text=True,
        )
        if result.returncode or result.stdout or result.stderr:
            sys.exit(f"FAILED  {label}\n{result.stdout}{result.stderr}")
        print(f"ok  {label} ({time.perf_counter() - started:.0f} s)", flush=True)


def check_tag(wheel: Path) -> None:
    command = [sys.executable, "-m", "auditwheel", "show", str(wheel)]
    verdict = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    tag = re.search(r'platform\s+tag:\s+"(manylinux\w+)"', verdict)
    if not tag or tag[1] not in wheel.name:
        sys.exit(f"FAILED  the tag of {wheel.name}\n{verdict}")
    print(f"ok  {tag[1]}", flush=True)


def check_other_python(wheel: Path, python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder), python)
        environment.install(wheel)
        environment.probe(f"wheel, without torch, on {python}", "no-torch")
        environment.add("torch", "onnxruntime")
        environment.probe(f"wheel, with torch, on {python}", "torch")


def check_oldest_torch(environment: Environment) -> None:
    names = re.findall(r"^[\w-]+", (ROOT / "requirements/python.txt").read_text(), re.MULTILINE)
    environment.add(f"torch=={TORCH_RELEASES[0]}", *names)
    tests, label = ROOT / "test/python", f"wheel, torch {TORCH_RELEASES[0]}"
    environment.pytest(f"{label}, ORTModule's tests", tests / "ortmodule")
    environment.pytest(
        f"{label}, CUDA tensors on the stand-in",
        *(tests / "gpu", "-m", "cuda_tensors and not real_card"),
        LD_PRELOAD=str(ROOT / "build/test/mock_cuda/libcuda.so.1"),
    )


def check_wheel(wheel: Path, environment: Environment) -> None:
    check_tag(wheel)
    environment.install(wheel, "mypy")
    environment.probe("wheel, without torch", "no-torch")
    environment.probe("wheel, type information", "types")
    for release in TORCH_RELEASES:
        environment.add(f"torch=={release}", "onnxruntime")
        environment.install(f"{wheel}[torch]")  # It must accept that release.
        environment.probe(f"wheel, torch {release}", "torch")
    for first in ("torch", "onnx", "onnxruntime", "onnxruntime_training"):
        environment.probe(f"wheel, {first} imported first", "torch", first)
    check_oldest_torch(environment)


def check_source(way: str, sdist: Path, environment: Environment) -> None:
    environment.pip("uninstall", "--yes", "ort-training")
    environment.add(f"torch=={TORCH_RELEASES[-1]}", "onnxruntime")
    if way == "folder":
        with tempfile.TemporaryDirectory() as parent:
            clone = Path(parent) / "ort-training"
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
            environment.install(".", cwd=clone)
    else:
        environment.install("--no-cache-dir", sdist if way == "sdist" else f"git+{ROOT.as_uri()}")
    environment.probe(way, "torch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dist", type=Path, help="the folder that `make wheel` filled")
    parser.add_argument("ways", nargs="*", default=WAYS, help=f"some of {', '.join(WAYS)}")
    parser.add_argument("--python", action="append", default=[], help="try the wheel on this too")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"there is no way named {unknown.pop()}")
    files = [list(arguments.dist.resolve().glob(pattern)) for pattern in ("*.whl", "*.tar.gz")]
    if list(map(len, files)) != [1, 1]:
        parser.error(f"{arguments.dist} must hold one wheel and one sdist")
    [wheel], [sdist] = files
    for name in ("PYTHONPATH", "DEPS"):  # A new user has neither.
        os.environ.pop(name, None)
    for python in arguments.python:
        check_other_python(wheel, python)
    # torch takes gigabytes, so all ways share one environment, and our package is uninstalled
    # between them.
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        for way in sorted(arguments.ways, key=WAYS.index):
            if way == "wheel":
                check_wheel(wheel, environment)
            else:
                check_source(way, sdist, environment)


if __name__ == "__main__":
    main()
