"""What `converge` knows of one resource, and what it should do next. This has no I/O and no clock."""

from enum import Enum, auto
from typing import Generic, TypeVar

P = TypeVar("P")


class Step(Enum):
    WAIT = auto()
    AUDIT = auto()  # Then write, if the audit fails or the plan has changed.
    WRITE = auto()


class Progress(Generic[P]):
    def __init__(self) -> None:
        self.wanted: P | None = None  # The newest plan.
        self.done: P | None = None  # The plan that the resource is known to hold.
        self.due: float | None = None  # When to try again, or to audit.
        self._tried: P | None = None

    def next_step(self, now: float, *, audit_is_asked_for: bool = False, refusal_is_stale: bool = False) -> Step:
        """Return what to do now. Unless that is to wait, the caller then notes how it went."""
        if self.wanted is None:
            return Step.WAIT
        time_has_come = self.due is not None and now >= self.due
        is_due = time_has_come or refusal_is_stale or (audit_is_asked_for and self.done is not None)
        is_new = self.wanted is not self._tried and self.wanted != self._tried  # A large plan is slow to compare.
        if not (is_due or is_new):
            return Step.WAIT
        self._tried = self.wanted
        if is_due or self.done is None:
            self.due = None
        return Step.AUDIT if is_due and self.done is not None else Step.WRITE

    def note_void(self) -> None:
        """The resource has forgotten our write, so the plan is written at once, even if it has just failed."""
        self.done = self._tried = None

    def note_loss(self) -> None:
        """An audit has found that the resource no longer holds the plan."""
        self.done = None

    def note_failure(self, retry_at: float, *, was_writing: bool) -> None:
        self.due = retry_at
        if was_writing:  # Part of the write may have landed, so even the old plan would need writing again.
            self.done = None

    def note_success(self, audit_at: float | None) -> None:
        self.done = self.wanted
        if audit_at is None or self.due is None:
            self.due = audit_at
        else:  # A stream of changes must not put the audit off for ever.
            self.due = min(self.due, audit_at)
