"""The Python package's layers: which parts import which, and where torch's private names appear."""

import ast
import graphlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from torch import nn

import onnxruntime_training

ROOT = Path(onnxruntime_training.__file__).parent
MODULES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
OF_THE_STANDARD_LIBRARY = {"_getframe", "_asdict"}
PRIVATE_PATH = re.compile(r"\btorch(\.\w+)*[.:]_[^_]")


def part_of(path: Path) -> str:
    """A part is a subpackage, or a module at the top of the package."""
    return path.parts[0].removesuffix(".py")


def imports(path: Path, tree: ast.AST) -> Iterator[str]:
    """The full name of all that a module imports, inside functions too."""
    package = [ROOT.name, *path.parent.parts]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


def test_imports_between_parts_form_no_cycle() -> None:
    needs = {part_of(path): set[str]() for path in MODULES}
    for path, tree in MODULES.items():
        for package, _, rest in (name.partition(".") for name in imports(path, tree)):
            if package == ROOT.name:
                part = rest.partition(".")[0]
                needs[part_of(path)].add(part if part in (*needs, "_C") else "__init__")
    assert {"_capture", "_lowering", "_export"} <= needs["ortmodule"]
    graphlib.TopologicalSorter({part: needs[part] - {part} for part in needs}).prepare()


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name)
                | ast.Name(name, ast.Store())
                | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                yield name


OUTSIDE = {path: tree for path, tree in MODULES.items() if part_of(path) != "_torch_private"}
OURS = {name for tree in OUTSIDE.values() for name in defined_names(tree)}
OF_A_MODULE = set(filter(is_private, dir(nn.Module())))
OF_A_TENSOR = set(filter(is_private, dir(torch.Tensor)))


def private_uses(path: Path, tree: ast.AST) -> Iterator[str]:
    """Syntax shows no types, so any private attribute that the package does not define counts."""
    yield from filter(PRIVATE_PATH.match, imports(path, tree))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) if is_private(name):
                is_foreign = name not in OURS and name not in OF_THE_STANDARD_LIBRARY
                if is_foreign or PRIVATE_PATH.match(ast.unparse(node)):
                    yield name
            case ast.Constant(str(text)):
                if text in OF_A_MODULE or text in OF_A_TENSOR or PRIVATE_PATH.match(text):
                    yield text
            case ast.ClassDef(_, bases) if "nn.Module" in map(ast.unparse, bases):
                yield from OF_A_MODULE.intersection(defined_names(node))


def test_private_names_of_torch_stay_in_their_package() -> None:
    uses = [(str(path), use) for path, tree in OUTSIDE.items() for use in private_uses(path, tree)]
    assert uses == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "torch._check(x)",
        "tensor._version",
        "getattr(module, '_parameters')",
        "name == 'torch._C'",
        "class Wrapper(nn.Module):\n def _apply(self): ...",
    ],
)
def test_each_kind_of_private_use_is_found(source: str) -> None:
    assert list(private_uses(Path("example.py"), ast.parse(source)))
