"""Retrying: `retry` for a step that is taken once, and `converge` to keep an outside resource as it is planned."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from msgspec import Struct

from containerboot.base import log
from containerboot.base.errors import Fatal, Refused, Shortage, Transient, naming_shortages
from containerboot.base.facts import Changes, Fact
from containerboot.base.progress import Progress, Step
from containerboot.base.troubles import Effect, Source, Topic, Troubles

P = TypeVar("P")
T = TypeVar("T")

BOOT = Source(Topic.BOOT)
TICK_SECONDS = 12  # Audits and polls share this period, so that an idle proxy wakes once for all of them.
_STARTED = time.monotonic()


def until_tick(period_seconds: float) -> float:
    """Return the wait until the next multiple of a period, so that checks that fall together share a wake-up."""
    return period_seconds - (time.monotonic() - _STARTED) % period_seconds


class Stopwatch:
    """Counts the time in which we ran. A longer gap between readings than expected means that we were paused."""

    def __init__(self, longest_gap_seconds: float) -> None:
        self._longest_gap = longest_gap_seconds
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._longest_gap)
        self._read_at = now
        return self._seconds


class Backoff:
    """Delays that double, with jitter so that replicas do not retry in step."""

    def __init__(self, first_seconds: float = 0.25, longest_seconds: float = 30, patience_seconds: float | None = None):
        self._first = first_seconds
        self._longest = longest_seconds
        self._patience = patience_seconds
        self.reset()

    def reset(self) -> None:
        self._next = self._first
        self.be_patient()

    def be_patient(self) -> None:
        """Start the time towards giving up again, since the last failure was no evidence of a lasting fault."""
        self._failing: Stopwatch | None = None

    def delay(self, reason: str) -> float:
        """Return the wait after one more failure. Raises Fatal once patience has run out."""
        self._failing = self._failing or Stopwatch(self._longest + TICK_SECONDS)
        delay = self._next * (1 - os.urandom(1)[0] / 1024)
        self._next = min(self._next * 2, self._longest)
        if self._patience is None:
            return delay
        left = self._patience - self._failing.read()
        if left <= 0:
            raise Fatal(f"Giving up after {self._patience:g} s: {reason}")
        return min(delay, left)


async def retry(
    troubles: Troubles,
    what: str,
    attempt: Callable[[], Awaitable[T]],
    longest_seconds: float = 2,
    source: Source = BOOT,
) -> T:
    """Repeat a step until it raises no Transient, with a trouble meanwhile. Any deadline is the caller's."""
    backoff = Backoff(longest_seconds=longest_seconds)
    while True:
        try:
            with naming_shortages():
                result = await attempt()
        except Transient as error:
            troubles.set(source, f"Cannot {what} yet: {str(error).rstrip('.')}.", gist=what)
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

    topic: Topic  # Also its label in metrics.
    effect = Effect.NOT_READY  # Of a failure.
    failure: str  # Begins the message for a Transient error.
    inputs: Sequence[Fact[Any]]  # What `plan` reads.
    voided_by: Sequence[Fact[Any]] = ()  # A change of one means that the resource has forgotten our write.
    refusal_inputs: Sequence[Fact[Any]] = ()  # What a refusal could depend on, besides the plan.
    refusal_retry_seconds: float = 120
    patience_seconds: float | None = None
    longest_retry_seconds: float = 30
    audit_seconds: float | None = None
    audit_inputs: Sequence[Fact[Any]] = ()  # A change of one brings the audit forward.
    first_audit_seconds: float = float("inf")  # After a write.

    async def plan(self) -> P | None:
        """Return what the resource should hold, or None to keep the last plan."""
        raise NotImplementedError

    async def apply(self, wanted: P, done: P | None) -> None:
        """Write `wanted` and leave a receipt. `done` is the last success, if the resource is known to hold it."""
        raise NotImplementedError

    async def is_intact(self, done: P) -> bool:
        """Return whether the resource still holds `done`. `converge` asks every `audit_seconds`."""
        return True


async def converge(applier: Applier[P], troubles: Troubles, tally: Tally) -> NoReturn:
    """Keep one outside resource equal to the newest plan."""
    source = Source(applier.topic, effect=applier.effect)
    planning = source._replace(detail="planning")
    backoff = Backoff(longest_seconds=applier.longest_retry_seconds, patience_seconds=applier.patience_seconds)
    progress = Progress[P]()
    since_refusal: Changes | None = None
    since_audit = Changes(*applier.audit_inputs)
    since_write = Changes(*applier.voided_by)
    while True:
        changes = Changes(*applier.inputs, *applier.voided_by, *applier.refusal_inputs, *applier.audit_inputs)
        if (planned := await retry(troubles, f"plan the {applier.topic}", applier.plan, 2, planning)) is not None:
            progress.wanted = planned
        if since_write:
            progress.note_void()
            since_write = Changes(*applier.voided_by)
        now = time.monotonic()
        step = progress.next_step(now, audit_is_asked_for=bool(since_audit), refusal_is_stale=bool(since_refusal))
        if step is Step.WAIT:
            await changes.wait(None if progress.due is None else progress.due - now)
            continue
        since_refusal = None
        since_attempt = Changes(*applier.refusal_inputs)
        runs_before = tally.runs
        if step is Step.AUDIT or progress.done is None:
            since_audit = Changes(*applier.audit_inputs)
        try:
            with naming_shortages():
                await _carry_out(step, applier, progress, tally)
        except Transient as error:
            reason = f"{applier.failure}: {str(error).rstrip('.')}."
            was_writing = tally.runs != runs_before
            troubles.set(source, reason, gist=applier.failure)
            if isinstance(error, Shortage) or not was_writing:  # An audit that fails has found nothing wrong.
                backoff.be_patient()
            progress.note_failure(time.monotonic() + backoff.delay(reason), was_writing=was_writing)
        except Refused as error:
            troubles.set(source, str(error))
            progress.note_failure(time.monotonic() + applier.refusal_retry_seconds, was_writing=True)
            since_refusal = since_attempt
        else:
            troubles.set(source, "")
            backoff.reset()
            progress.note_success(_next_audit(applier, has_written=tally.runs != runs_before))


async def _carry_out(step: Step, applier: Applier[P], progress: Progress[P], tally: Tally) -> None:
    if step is Step.AUDIT and progress.done is not None and not await applier.is_intact(progress.done):
        tally.repairs += 1
        progress.note_loss()
    if progress.wanted is not None and progress.wanted != progress.done:
        await _timed(applier, progress.wanted, progress.done, tally)


def _next_audit(applier: Applier[P], *, has_written: bool) -> float | None:
    if applier.audit_seconds is None:
        return None
    longest_wait = applier.first_audit_seconds if has_written else applier.audit_seconds
    return time.monotonic() + min(longest_wait, until_tick(applier.audit_seconds))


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
    log.debug(f"Applied {applier.topic} in {(time.monotonic() - started) * 1000:.1f} ms")
