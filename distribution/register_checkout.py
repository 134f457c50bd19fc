"""Gives the checkout's package its entry points in this environment, without building a wheel."""

import shutil
import sysconfig
import tomllib
from pathlib import Path


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    site, stem = Path(sysconfig.get_path("purelib")), project["name"].replace("-", "_")
    for old in site.glob(f"{stem}-*.dist-info"):
        if (old / "INSTALLER").read_text() != "make\n":
            raise SystemExit(f"{old} would hide the checkout: pip uninstall {project['name']}")
        shutil.rmtree(old)
    files = {
        "INSTALLER": ["make"],
        "METADATA": [
            "Metadata-Version: 2.1",
            f"Name: {project['name']}",
            f"Version: {project['version']}",
        ],
        "entry_points.txt": [
            line
            for group, entries in project["entry-points"].items()
            for line in (f"[{group}]", *map(" = ".join, entries.items()))
        ],
    }
    folder = site / f"{stem}-{project['version']}.dist-info"
    # With this, pip can take the checkout out again.
    files["RECORD"] = [f"{stem}.pth,,", *(f"{folder.name}/{name},," for name in (*files, "RECORD"))]
    folder.mkdir()
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
