"""Keeping libraries from loading optional parts that we have no use for."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# asyncio and msgspec load these if they can, which is 5 MiB that only the Kubernetes client has a use for.
UNUSED_EXTRAS = ("ssl", "typing_extensions")


def never_load(*names: str) -> None:
    """Make imports of these modules fail from now on, so that libraries do without them."""
    # None in sys.modules is Python's documented way to make an import fail.
    sys.modules.update(dict.fromkeys(name for name in names if name not in sys.modules))  # type: ignore[arg-type]


@contextmanager
def as_if_missing(*names: str) -> Iterator[None]:
    """Make imports of these modules fail inside the `with` block."""
    hidden = [name for name in names if name not in sys.modules]
    never_load(*hidden)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def without_library_search() -> Iterator[None]:
    """Have ctypes find no library inside the block. To find the C library, which is loaded, it would run `ldconfig`."""
    import ctypes.util

    search = ctypes.util.find_library
    ctypes.util.find_library = lambda name: None
    try:
        yield
    finally:
        ctypes.util.find_library = search


def skip_init(*packages: str) -> None:
    """Let the modules of these packages be imported without the package's `__init__`, which would load all of them.

    None of our libraries supports this, so tests/product/test_hosts.py runs each release that we allow.
    """
    import importlib.machinery
    import importlib.util

    for name in packages:
        top, _, inner = name.partition(".")
        spec = None if name in sys.modules else importlib.util.find_spec(top)
        if spec and inner:  # find_spec would run the outer package's `__init__`, and so this one's.
            spec = importlib.machinery.PathFinder.find_spec(name, spec.submodule_search_locations)
        if spec:
            sys.modules[name] = importlib.util.module_from_spec(spec)
