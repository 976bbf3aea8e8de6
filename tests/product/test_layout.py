"""The rules of docs/contributing/architecture.md that import-linter's layers do not cover."""

import ast
import graphlib

from tests.lab.parts import CHECKOUT

PACKAGE = CHECKOUT / "containerboot"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}


def file_of(module):
    path = module.partition(".")[2].replace(".", "/")
    return next((name for name in (f"{path}.py", f"{path}/__init__.py".lstrip("/")) if name in SOURCES), None)


def test_there_is_no_circle_of_imports_late_ones_included():
    imports = {
        name: {
            file_of(f"{node.module}.{alias.name}") or file_of(node.module)
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.module.startswith("containerboot")
            for alias in node.names
        }
        for name, tree in TREES.items()
    }
    assert "features/kill_switch/install.py" in imports["run/late.py"]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(SOURCES)
