"""Wait for a condition, never for a duration."""

import resource
import time

# CPU is what limits the tests, so a condition that starts programs is asked less often than one that reads a file.
PAUSE_PER_CPU_SECOND = 20
LONGEST_PAUSE_SECONDS = 1


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def _pause_after(cpu_seconds_before, shortest):
    cost = _cpu_seconds() - cpu_seconds_before
    return max(shortest, min(cost * PAUSE_PER_CPU_SECOND, LONGEST_PAUSE_SECONDS))


def eventually(condition, timeout=30, interval=None):
    """The first true result. A network error, a missing item or a failed assertion counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        cpu_seconds = _cpu_seconds()
        try:
            if result := condition():
                return result
            last = AssertionError(f"the last result was {result!r}")
        except (OSError, AssertionError, LookupError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {last!r}") from last
        time.sleep(interval or _pause_after(cpu_seconds, 0.05))


def throughout(condition, seconds, interval=None):
    """For what must not happen: check again and again, for as long as it would take to happen."""
    deadline = time.monotonic() + seconds
    while True:
        cpu_seconds = _cpu_seconds()
        assert condition()
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(left, interval or _pause_after(cpu_seconds, 0.1)))
