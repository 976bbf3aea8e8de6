"""Values that loops share. There is no queue, so a burst of changes is one wake-up."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Fact(Generic[T]):
    """A value whose changes can be awaited. Where it may be None, that means unknown, and never empty."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.changes = 0
        self.changed_at = time.time()
        self.waiters: set[asyncio.Event] = set()

    def set(self, value: T) -> None:
        if value is not self.value and value != self.value:
            self.value = value
            self._announce()

    def put(self: "Fact[dict[str, R]]", key: str, value: R) -> None:
        """Change one entry of a dict in place, since a copy for each of many would take quadratic time."""
        self.value[key] = value
        self._announce()

    def _announce(self) -> None:
        self.changes = self.changes + 1
        self.changed_at = time.time()
        for waiter in self.waiters:
            waiter.set()

    async def until(self, find: Callable[[T], R | None]) -> R:
        """Wait until `find` gives a true result for the value, and return that result."""
        return await until(lambda: find(self.value), self)

    async def known(self: "Fact[R | None]") -> R:
        while self.value is None:
            await Changes(self).wait()
        return self.value


class Changes:
    """True once any of the given facts has changed since this object was made."""

    def __init__(self, *facts: Fact[Any]) -> None:
        self._seen = {fact: fact.changes for fact in facts}

    def __bool__(self) -> bool:
        return any(fact.changes != seen for fact, seen in self._seen.items())

    async def wait(self, timeout_seconds: float | None = None) -> None:
        if self:
            return
        changed = asyncio.Event()
        for fact in self._seen:
            fact.waiters.add(changed)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await changed.wait()
        finally:
            for fact in self._seen:
                fact.waiters.remove(changed)


async def until(find: Callable[[], R | None], *facts: Fact[Any]) -> R:
    """Wait until `find`, which reads only these facts, gives a true result, and return that result."""
    while not (found := find()):
        await Changes(*facts).wait()
    return found
