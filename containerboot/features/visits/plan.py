"""Whether the visits of one site or forward mostly fail, from what was counted between one look and the next."""

from collections import Counter
from typing import NamedTuple

FEWEST_FAILURES = 3  # At one backend or port.
FAILURES_A_PASS = 1.5  # Above one, so that a site where every second visit fails does not flap.
LOOKS = 2  # So that a backend's restart is no notice. It takes one more if a probe passes.
QUIET_LOOKS = 5  # After so many with no failure a doubt ends,
QUIET_LOOKS_OF_A_NOTICE = 50  # and after so many its notice, which nothing else would end while nobody visits.
SCANNED_PLACES = 10
MOST_PLACES = 1000
# The subjects for what belongs to no site or forward, and for an error that does not say to which site.
THIS_NODE = "this node"
SOME_SITE = "a site of this node"


class Failure(NamedTuple):
    subject: str  # The site or the forward.
    place: str  # The backend, or the address and port, at which the visit has ended.
    error: str
    probe: str = ""  # The backend to probe, if a probe would meet the same fault.


class Doubt:
    """The visits since one has failed. It is over once they pass again."""

    def __init__(self) -> None:
        self.is_over = False
        self.is_failing = False
        self._before = Counter[str]()  # Failures by place, up to the last look.
        self._since = Counter[str]()
        self._latest: dict[str, Failure] = {}
        self._passed = 0
        self._looks = 0
        self._quiet_looks = 0

    def add(self, failure: Failure, count: int = 1) -> None:
        if failure.place in self._latest or len(self._latest) < MOST_PLACES:
            self._latest[failure.place] = failure
            self._since[failure.place] += count

    @property
    def suspect(self) -> Failure | None:
        """The last failure at the place that has most, once that has enough."""
        for place, count in _without_scans(self._before + self._since).most_common(1):
            return self._latest[place] if count >= FEWEST_FAILURES else None
        return None

    @property
    def counts(self) -> tuple[int, int]:
        """How many visits have failed, and of how many."""
        failed = _without_scans(self._before).total()
        return failed, failed + self._passed

    def look(self, passed: int | None, probe_passes: bool | None = None) -> None:
        """Judge the time since the last look. None stands for what is not known."""
        self._before += self._since
        failed = sum(self._since[place] for place in _without_scans(self._before))
        self._quiet_looks = 0 if failed else self._quiet_looks + 1
        self._since.clear()
        if passed is None and probe_passes is not None:
            passed = failed * probe_passes
        self._passed += passed or 0
        self._looks += passed is not None
        allowed = (passed or 0) * (1 if self.is_failing else FAILURES_A_PASS)
        passes_again = failed <= allowed and (passed or probe_passes)
        if passes_again or self._quiet_looks >= (QUIET_LOOKS_OF_A_NOTICE if self.is_failing else QUIET_LOOKS):
            self.is_over = True
            self.is_failing = False
        elif self._looks >= LOOKS + bool(probe_passes) and self.suspect:
            self.is_failing = True


def _without_scans(failures: Counter[str]) -> Counter[str]:
    """A scan fails about equally often at many ports, so then only a place that stands out from those counts."""
    if len(failures) <= SCANNED_PLACES:
        return failures
    usual = sorted(failures.values())[len(failures) // 2]
    return Counter({place: count for place, count in failures.items() if count > FEWEST_FAILURES * usual})
