"""Wait for a condition, never for a duration."""

import time


def eventually(condition, timeout=30, interval=0.05):
    """The first true result. A network error, a missing item or a failed assertion counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
            last = AssertionError(f"the last result was {result!r}")
        except (OSError, AssertionError, LookupError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {last!r}") from last
        time.sleep(interval)


def throughout(condition, seconds, interval=0.1):
    """For what must not happen: check again and again, for as long as it would take to happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(interval)
