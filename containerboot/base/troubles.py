"""What is wrong right now, and since when. Each trouble is logged when it begins, not each time it is seen."""

import time
from collections.abc import Mapping

from containerboot.base import log
from containerboot.run.report import Trouble


class Troubles:
    def __init__(self) -> None:
        self._by_source: dict[str, dict[str, Trouble]] = {}

    def report(self, source: str, reasons: Mapping[str, str], *, quiet: bool = False) -> None:
        """Replace all that `source` said before. `reasons` is by subject, such as a service's name."""
        before, now = self._by_source.get(source, {}), {}
        for subject, raw in reasons.items():
            reason, known = log.clean(raw), before.get(subject)
            now[subject] = Trouble(source, subject, reason, known.since if known else time.time())
            if not quiet and (known is None or known.reason != reason):
                log.warning(reason)
        if not quiet:
            for subject in before.keys() - now.keys():
                log.info(f"No longer in trouble: {subject or source}")
        self._by_source[source] = now

    def set(self, source: str, reason: str) -> None:
        """For a source with one trouble at a time. An empty reason clears it."""
        self.report(source, {"": reason} if reason else {})

    def forget(self, source: str) -> None:
        self._by_source.pop(source, None)

    def current(self) -> list[Trouble]:
        return [trouble for troubles in self._by_source.values() for trouble in troubles.values()]
