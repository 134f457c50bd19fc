"""The C++ core knows no operator by name, and its folders depend on each other one way."""

import graphlib
import re

import onnx
from exports import ROOT

SOURCES = {
    path: re.sub(r"//.*", "", path.read_text())
    for path in (ROOT / "core").rglob("*")
    if path.suffix in {".cc", ".h"}
}


def test_core_names_no_operator():
    operators = {schema.name for schema in onnx.defs.get_all_schemas()}
    assert SOURCES
    for path, code in SOURCES.items():
        strings = re.findall(r'"([\w:]+)"', code)
        assert not [s for s in strings if s in operators or s.startswith("ortt::")], path


def test_includes_between_the_folders_of_core_form_no_cycle():
    needs = {path.parent.name: set() for path in SOURCES}
    for path, code in SOURCES.items():
        needs[path.parent.name] |= set(re.findall(r'#include "core/(\w+)/', code))
    assert "passes" in needs["runtime"]
    graphlib.TopologicalSorter({name: needs[name] - {name} for name in needs}).prepare()
