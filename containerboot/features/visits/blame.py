"""Finding the backend of an error that names none. Each such error ends a connection, and the kernel tells when."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from containerboot.base.addresses import Endpoint

NEAR_SECONDS = 0.15
MOST_BLAMED = 8


class Closed(NamedTuple):
    at: float
    remote: Endpoint
    was_answered: bool


def blame(failed_at: Sequence[float], closed: Sequence[Closed]) -> Iterator[tuple[Endpoint, int]]:
    """Yield each backend with how many of these failures it accounts for. Both lists are in order of time.

    A busy backend ends connections all the time, so the one comes first that ends fewest at other times.
    """
    by_remote: dict[Endpoint, list[float]] = {}
    for each in closed:
        by_remote.setdefault(each.remote, []).append(each.at)
    left = list(failed_at)
    for _ in range(MOST_BLAMED):
        rests = {remote: _unmatched(left, times) for remote, times in by_remote.items()}
        fit = {remote: (len(left) - len(rest)) / (len(by_remote[remote]) + len(rest)) for remote, rest in rests.items()}
        best = max(fit, key=fit.__getitem__, default=None)
        if best is None or not fit[best]:
            return
        yield best, len(left) - len(rests[best])
        left = rests[best]
        del by_remote[best]


def _unmatched(failed_at: Sequence[float], closed_at: Sequence[float]) -> list[float]:
    """Return the failures that are left once each connection has accounted for one near its end."""
    rest = []
    index = 0
    for at in failed_at:
        while index < len(closed_at) and closed_at[index] < at - NEAR_SECONDS:
            index += 1
        if index < len(closed_at) and closed_at[index] <= at + NEAR_SECONDS:
            index += 1
        else:
            rest.append(at)
    return rest
