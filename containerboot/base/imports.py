"""Keeping libraries from loading optional parts that we have no use for."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def as_if_missing(*names: str) -> Iterator[None]:
    """Imports of these fail meanwhile, so a library takes its own path for when they are not installed."""
    hidden = [name for name in names if name not in sys.modules]
    # None in sys.modules is Python's documented way to make an import fail.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in hidden:
            del sys.modules[name]
