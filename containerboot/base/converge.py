"""The Store of facts, and the loops that retry: nothing else does."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from containerboot.base import log
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.troubles import Troubles
from containerboot.run.snapshot import Hold, Snapshot

P = TypeVar("P")
T = TypeVar("T")


class Store:
    """The newest Snapshot. There is no queue, so a burst of changes is one wake-up."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._changed = asyncio.Event()
        self._changed_at = {"node": time.time()}

    def update(self, **facts: Any) -> None:
        before = self.snapshot
        changed = [name for name, new in facts.items() if (old := getattr(before, name)) is not new and old != new]
        if not changed:
            return
        self.snapshot = replace(before, **facts)
        if self.snapshot.node != before.node:
            changed.append("node")
        self._changed_at |= dict.fromkeys(changed, time.time())
        self._changed.set()
        self._changed = asyncio.Event()

    def changed_at(self, *facts: str) -> float:
        """The Unix time at which any of these last changed."""
        return max(self._changed_at.get(name, 0.0) for name in facts)

    async def until(self, find: Callable[[Snapshot], T | None]) -> T:
        """The first true result of `find`."""
        while not (found := find(self.snapshot)):
            await self._changed.wait()
        return found

    async def changed_since(self, seen: Snapshot, timeout_seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self.until(lambda now: now is not seen)


class Backoff:
    """Delays that double, with jitter so that replicas do not retry in step."""

    def __init__(self, first_seconds: float = 0.25, longest_seconds: float = 30, patience_seconds: float | None = None):
        self._first, self._longest, self._patience = first_seconds, longest_seconds, patience_seconds
        self.reset()

    def reset(self) -> None:
        self._next = self._first
        self._failing_since: float | None = None

    def delay(self, reason: str) -> float:
        """The wait after one more failure. Fatal once patience has run out."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        delay = self._next * (1 - os.urandom(1)[0] / 1024)
        self._next = min(self._next * 2, self._longest)
        if self._patience is None:
            return delay
        left = self._failing_since + self._patience - now
        if left <= 0:
            raise Fatal(f"Giving up after {self._patience:g} s: {reason}")
        return min(delay, left)


async def retry(
    troubles: Troubles, source: str, what: str, attempt: Callable[[], Awaitable[T]], longest_seconds: float = 2
) -> T:
    """For a step of boot. Its caller holds the deadline."""
    backoff = Backoff(longest_seconds=longest_seconds)
    while True:
        try:
            result = await attempt()
        except Transient as error:
            troubles.set(source, f"Cannot {what} yet: {str(error).rstrip('.')}.")
            await asyncio.sleep(backoff.delay(str(error)))
        else:
            troubles.set(source, "")
            return result


class Tally(Struct):
    runs: int = 0
    failures: int = 0
    seconds: float = 0.0
    repairs: int = 0


class Applier(Generic[P]):
    """Says what one outside resource should hold, and how to write it. `converge` does the rest."""

    name: str
    failure: str  # Begins the message for a Transient error.
    patience_seconds: float | None = None
    longest_retry_seconds: float = 30
    audit_seconds: float | None = None

    def plan(self, snapshot: Snapshot) -> P | Hold | None:
        """None or Hold keeps the last plan."""
        raise NotImplementedError

    async def apply(self, wanted: P, done: P | None) -> None:
        """Write `wanted` and leave a receipt. `done` is the last success, if the resource is known to hold it."""
        raise NotImplementedError

    async def is_intact(self, done: P) -> bool:
        """Asked every `audit_seconds`."""
        return True


async def converge(applier: Applier[P], store: Store, troubles: Troubles, tally: Tally) -> NoReturn:
    """Keep one outside resource equal to the newest plan."""
    backoff = Backoff(longest_seconds=applier.longest_retry_seconds, patience_seconds=applier.patience_seconds)
    wanted: P | None = None
    done: P | None = None
    tried: P | None = None
    due: float | None = None  # When to retry `tried`, or to audit `done`.
    try:
        while True:
            seen = store.snapshot
            planned = applier.plan(seen)
            troubles.set(f"{applier.name} plan", planned.reason if isinstance(planned, Hold) else "")
            if planned is not None and not isinstance(planned, Hold):
                wanted = planned
            is_due = due is not None and time.monotonic() >= due
            if wanted is None or not (is_due or (wanted is not tried and wanted != tried)):
                await store.changed_since(seen, None if due is None else due - time.monotonic())
                continue
            tried, wait_seconds = wanted, applier.audit_seconds
            try:
                if is_due and done is not None and not await applier.is_intact(done):
                    tally.repairs += 1
                    done = None
                if wanted != done:
                    await _timed(applier, wanted, done, tally)
            except Transient as error:
                reason = f"{applier.failure}: {str(error).rstrip('.')}."
                troubles.set(applier.name, reason)
                # Part of it may have landed, so even the old plan would need writing again.
                done, wait_seconds = None, backoff.delay(reason)
            except Refused as error:
                troubles.set(applier.name, str(error))
                done, wait_seconds = None, None
            else:
                troubles.set(applier.name, "")
                backoff.reset()
                done = wanted
            # A stream of changes must not put the audit off for ever.
            if is_due or due is None or done is None or wait_seconds is None:
                due = None if wait_seconds is None else time.monotonic() + wait_seconds
    finally:
        troubles.forget(applier.name)
        troubles.forget(f"{applier.name} plan")


async def _timed(applier: Applier[P], wanted: P, done: P | None, tally: Tally) -> None:
    started = time.monotonic()
    tally.runs += 1
    try:
        await applier.apply(wanted, done)
    except (Transient, Refused):
        tally.failures += 1
        raise
    finally:
        tally.seconds += time.monotonic() - started
    log.debug(f"Applied {applier.name} in {(time.monotonic() - started) * 1000:.1f} ms")
