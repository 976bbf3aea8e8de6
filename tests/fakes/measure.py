"""Runs pytest with these arguments, and writes coverage's data for every process that it started.

coverage's tracer would double the cost of each start, and would lose a process that is killed. So the package is
compiled once with a mark before each statement, and every process sets those marks in one shared file.
"""

import ast
import marshal
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from coverage import Coverage, CoverageData

from tests.fakes.seams.marked_code import MARKS, VARIABLE


class _Marker(ast.NodeTransformer):
    def __init__(self, source, places):
        self._source, self._places = source, places

    def _mark(self, node):
        self._places.append((self._source, node.lineno))
        (mark,) = ast.parse(f"{MARKS}[{len(self._places) - 1}] = 1").body
        for part in ast.walk(mark):
            ast.copy_location(part, node)
        return mark

    def visit(self, node):
        self.generic_visit(node)
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            node.body.insert(0, self._mark(getattr(node, "pattern", node)))
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.value.value != ...
        if not isinstance(node, ast.stmt) or is_docstring or getattr(node, "module", "") == "__future__":
            return node
        return [*map(self._mark, [*getattr(node, "decorator_list", ()), node]), node]


class MarkedCopy:
    def __init__(self, directory):
        self._marks, self._places = directory / MARKS, []
        package = Path(find_spec("containerboot").origin).resolve().parent
        for source in package.rglob("*.py"):
            tree = _Marker(str(source), self._places).visit(ast.parse(source.read_bytes()))
            name = ".".join(source.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
            (directory / name).write_bytes(marshal.dumps(compile(tree, source, "exec")))
        self._marks.write_bytes(bytes(len(self._places)))

    def lines_run(self):
        lines = {source: [] for source, _ in self._places}
        for (source, line), is_marked in zip(self._places, self._marks.read_bytes(), strict=True):
            lines[source] += [line] * is_marked
        return lines


def main():
    with tempfile.TemporaryDirectory(prefix="marked-") as directory:
        copy, data = MarkedCopy(Path(directory)), CoverageData(Coverage().get_option("run:data_file"))
        os.environ[VARIABLE] = directory
        status = subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]])
        data.erase()
        data.add_lines(copy.lines_run())
    return status


if __name__ == "__main__":
    sys.exit(main())
