"""Installs the package in each supported way, into new environments, and trains with it there.

python tools/check_install.py dist [wheel sdist folder git]

Each way but the wheel compiles everything. `git` and `folder` take the last commit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROBE = Path(__file__).with_name("install_probe.py")
TORCH_RELEASES = ("2.15.*", "2.16.*")
WAYS = ("wheel", "sdist", "folder", "git")


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def pip(self, *arguments: object, cwd: Path | None = None) -> None:
        command = [self.python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
        subprocess.run(list(map(str, command)), check=True, cwd=cwd or self.folder)

    def install(self, *requirements: object, cwd: Path | None = None) -> None:
        self.pip("install", "--no-compile", *requirements, cwd=cwd)

    def probe(self, label: str, *arguments: str) -> None:
        """With no compiler, conda or checkout in reach. Anything that it prints is a failure."""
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


def check_wheel(wheel: Path, environment: Environment) -> None:
    environment.install(wheel, "mypy")
    environment.probe("wheel, without torch", "no-torch")
    environment.probe("wheel, type information", "types")
    for release in TORCH_RELEASES:
        environment.install(f"{wheel}[torch]", f"torch=={release}", "onnxruntime")
        environment.probe(f"wheel, torch {release}", "torch")
    for first in ("torch", "onnx", "onnxruntime", "onnxruntime_training"):
        environment.probe(f"wheel, {first} imported first", "torch", first)


def check_source(way: str, sdist: Path, environment: Environment) -> None:
    environment.pip("uninstall", "--yes", "ort-training")
    environment.install(f"torch=={TORCH_RELEASES[-1]}", "onnxruntime")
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
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"there is no way named {unknown.pop()}")
    files = [list(arguments.dist.resolve().glob(pattern)) for pattern in ("*.whl", "*.tar.gz")]
    if list(map(len, files)) != [1, 1]:
        parser.error(f"{arguments.dist} must hold one wheel and one sdist")
    [wheel], [sdist] = files
    for name in ("PYTHONPATH", "DEPS"):  # A new user has neither.
        os.environ.pop(name, None)
    # torch takes gigabytes, so the ways share one environment, which loses our package in between.
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        for way in sorted(arguments.ways, key=WAYS.index):
            if way == "wheel":
                check_wheel(wheel, environment)
            else:
                check_source(way, sdist, environment)


if __name__ == "__main__":
    main()
