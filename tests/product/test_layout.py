"""The rules of docs/architecture.md that import-linter's layers do not cover."""

import ast
import graphlib
import re

import pytest

from tests.lab.parts import CHECKOUT

PACKAGE = CHECKOUT / "containerboot"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}
STORES = {"Context", "Shared", "DaemonRun"}
# The Feature and StateStore classes fix these signatures, whatever one subclass needs.
INTERFACE = {"daemon_loops", "lacks", "start_reset", "secret_state"}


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
    assert "features/kill_switch/apply.py" in imports["run/late.py"]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(SOURCES)


@pytest.mark.parametrize(
    ("feature", "words"), [("kill_switch", r"kill.?switch"), ("serve_words", r"CONTAINERBOOT_SERVE|serve.?words")]
)
def test_a_feature_is_named_in_few_files_outside_its_own(feature, words):
    naming = {name for name, text in SOURCES.items() if re.search(words, text, re.IGNORECASE)}
    own = {name for name in SOURCES if name.startswith((f"features/{feature}/", f"settings/{feature}.py"))}
    assert len(own) >= 4
    assert len(naming - own) <= 5, sorted(naming - own)


def fields_used(function, argument):
    """None if the function keeps the whole store, or passes it on."""
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == argument]
    fields = [node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.value in uses]
    return set(fields) if len(fields) == len(uses) else None


def test_no_function_takes_a_store_to_use_two_fields_of_it():
    takers = {
        f"{name}: {function.name}({argument.arg})": fields_used(function, argument.arg)
        for name, tree in TREES.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) and function.name not in INTERFACE
        for argument in (*function.args.args, *function.args.kwonlyargs)
        if argument.annotation and ast.unparse(argument.annotation) in STORES
    }
    assert len(takers) > 10
    assert {taker: fields for taker, fields in takers.items() if fields is not None and len(fields) <= 2} == {}
