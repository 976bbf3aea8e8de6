"""What a run of probes says of a backend, and which to probe next. Times are by a monotonic clock."""

from collections.abc import Iterable, Mapping
from heapq import nsmallest

from msgspec import Struct

ROUND_SECONDS = 6  # Rounds are the largest part of an idle replica's CPU. Every second one shares the audits' wake-up.
MOST_AT_ONCE = 500
ROUTINE_A_SECOND = 50
# What each result weighs. So twelve refusals are steady, and three silences, which take about as long.
PASSED, REFUSED, SILENT = 2, -1, -4
STEADY = 12
STEADY_AFTER_FLAPS = 40  # A backend that fails every second probe passes 20 in a row once in a million.
FRESH_PASSES = 4


class Reach(Struct, frozen=True):
    streak: int = 0  # The sum of the like results in a row: positive for passes.
    needed: int = STEADY
    has_turned: bool = False
    times: tuple[float, ...] = (float("-inf"),) * FRESH_PASSES  # When the last probes began.

    @property
    def probed_at(self) -> float:
        return self.times[-1]

    def is_steadily_up(self, since: float) -> bool:
        """Only probes after `since` show that what has struck another replica has not struck this one."""
        return self.streak >= self.needed and self.times[0] >= since

    @property
    def is_steadily_down(self) -> bool:
        return -self.streak >= self.needed

    @property
    def is_suspect(self) -> bool:
        return -self.needed < self.streak < 0

    def after(self, result: int, probed_at: float) -> "Reach":
        times = (*self.times[1:], probed_at)
        if result * self.streak >= 0:
            return Reach(self.streak + result, self.needed, self.has_turned, times)
        is_flapping = self.has_turned and abs(self.streak) < STEADY_AFTER_FLAPS
        return Reach(result, STEADY_AFTER_FLAPS if is_flapping else STEADY, has_turned=True, times=times)


def choose_probes(known: Mapping[str, Reach], urgent: Iterable[str], now: float, rested_seconds: float) -> list[str]:
    """Return the urgent backends, and those whose turn it is. A failure may be one of many, so it adds a turn."""

    def age(backend: str) -> tuple[float, str]:
        return known[backend].probed_at, backend

    chosen = nsmallest(MOST_AT_ONCE, urgent, key=age)
    due = {backend for backend, reach in known.items() if now - reach.probed_at >= ROUND_SECONDS * 0.75}
    turns = ROUTINE_A_SECOND * min(rested_seconds, ROUND_SECONDS) + sum(each.is_suspect for each in known.values())
    return chosen + nsmallest(min(int(turns), MOST_AT_ONCE - len(chosen)), due.difference(chosen), key=age)
