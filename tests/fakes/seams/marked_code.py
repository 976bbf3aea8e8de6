"""Loads the package from the copy that tests/fakes/measure.py made, which marks each statement that it runs."""

import builtins
import marshal
import mmap
import sys
from importlib.machinery import PathFinder

VARIABLE = "QUICK_TEST_MARKED_CODE"  # The copy's directory.
MARKS = "__statements_run__"  # A built-in name, and the file that all processes share under it.


class _Finder:
    def __init__(self, directory):
        self._directory = directory

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "containerboot" or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader.get_code = self._code
        return spec

    def _code(self, name):
        with open(f"{self._directory}/{name}", "rb") as file:
            return marshal.loads(file.read())


def install(directory):
    with open(f"{directory}/{MARKS}", "r+b") as file:
        setattr(builtins, MARKS, mmap.mmap(file.fileno(), 0))
    sys.meta_path.insert(0, _Finder(directory))
