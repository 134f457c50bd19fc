"""Gives a wheel the oldest manylinux tag that auditwheel confirms for it.

python distribution/tag_wheel.py WHEEL FOLDER

oneDNN takes one symbol from the wheel's own libstdc++, in a version that older systems lack.
auditwheel counts that as a demand on the system, so the symbol is made unversioned first.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

SYMBOL, VERSION, OLDER_VERSION = "__cxa_call_terminate", "CXXABI_1.3.15", "CXXABI_1.3"


def drop_version(library: Path) -> None:
    """patchelf leaves the version in the list of those needed, so an older one overwrites it."""
    subprocess.run(["patchelf", "--clear-symbol-version", SYMBOL, library], check=True)
    with library.open("r+b") as file:
        elf = ELFFile(file)
        needs = elf.get_section_by_name(".gnu.version_r")
        entries = {aux.name: aux.entry for _, group in needs.iter_versions() for aux in group}
        if VERSION not in entries:
            return
        entry, older, encode = (
            entries[VERSION],
            entries[OLDER_VERSION],
            elf.structs.Elf_Vernaux.build,
        )
        file.seek(needs["sh_offset"] + needs.data().index(encode(entry)))
        entry.vna_hash, entry.vna_name = older.vna_hash, older.vna_name
        file.write(encode(entry))


def main(wheel: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        draft, library = Path(scratch, wheel.name), Path(scratch, "library")
        with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(draft, "w") as target:
            for member in source.infolist():
                contents = source.read(member)
                if "libortt_dnnl" in member.filename:
                    library.write_bytes(contents)
                    drop_version(library)
                    contents = library.read_bytes()
                target.writestr(member, contents, zipfile.ZIP_STORED)
        # This also brings the wheel's record of its files up to date.
        repair = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", str(folder)]
        subprocess.run([*repair, str(draft)], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
