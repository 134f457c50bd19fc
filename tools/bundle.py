"""Copies the extension into the package, with the libraries that it needs under private names.

PyPI's onnx and torch bring their own protobuf, ONNX and oneDNN into the process. The loader
matches libraries by name, so ours must not share one with theirs.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

# One OpenMP runtime must serve the whole process, so whichever is loaded first is shared.
SHARED_BY_NAME = {"libgomp.so.1"}
FROM_SYSTEM = {"libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"}
# oneDNN needs a symbol that older systems' libstdc++ lacks, and torch may have loaded that one.
NEEDS_NEWER = {"libdnnl": {"libstdc++.so.6"}}


class Bundler:
    def __init__(self, patchelf: str, libraries: Path, folder: Path) -> None:
        self.patchelf = patchelf
        self.libraries = libraries
        self.folder = folder

    def install(self, source: Path, target: Path, search_path: str) -> None:
        """Copies one binary, and points it at private copies of its dependencies."""
        # A running process may have the old file mapped, so it is replaced, never overwritten.
        draft = target.with_name(target.name + ".tmp")
        shutil.copyfile(source, draft)
        from_system = FROM_SYSTEM - NEEDS_NEWER.get(source.name.split(".")[0], set())
        renames = []
        for needed in self._patch(draft, "--print-needed").split():
            if needed not in from_system and (self.libraries / needed).exists():
                renames += ["--replace-needed", needed, self._bundled(needed)]
        if renames:
            self._patch(draft, *renames)
        self._patch(draft, "--set-soname", target.name)
        self._patch(draft, "--set-rpath", search_path)
        draft.replace(target)

    def _bundled(self, name: str) -> str:
        private = name if name in SHARED_BY_NAME else name.replace("lib", "libortt_", 1)
        source, target = self.libraries / name, self.folder / private
        if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
            self.install(source, target, "$ORIGIN")
        return private

    def _patch(self, binary: Path, *arguments: str) -> str:
        return subprocess.check_output([self.patchelf, *arguments, binary], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patchelf", required=True)
    parser.add_argument("--libraries", type=Path, required=True, help="the folder to bundle from")
    parser.add_argument("extension", type=Path)
    parser.add_argument("package", type=Path)
    arguments = parser.parse_args()
    folder = arguments.package / "_libs"
    folder.mkdir(parents=True, exist_ok=True)
    bundler = Bundler(arguments.patchelf, arguments.libraries, folder)
    bundler.install(
        arguments.extension, arguments.package / arguments.extension.name, "$ORIGIN/_libs"
    )


if __name__ == "__main__":
    main()
