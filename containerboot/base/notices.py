"""What needs a person, but is not this node's failure. No notice changes a route's answer or an exit code."""

import time
from collections.abc import Mapping
from enum import StrEnum, auto

from msgspec import Struct

from containerboot.base import log
from containerboot.base.troubles import at_most


class Kind(StrEnum):
    """Each is a metric's label, and gives an Event's reason, such as KeyExpiryNotice. None may be renamed."""

    BACKEND = auto()
    CERTIFICATE_EXPIRY = auto()
    DAEMON_HEALTH = auto()
    DNS = auto()
    EXIT_NODE_APPROVAL = auto()
    FUNNEL = auto()
    KEY_EXPIRY = auto()
    NAME = auto()
    ROUTE_APPROVAL = auto()
    SERVICE_APPROVAL = auto()
    TARGET = auto()


class Notice(Struct, frozen=True):
    kind: Kind
    subject: str
    reason: str  # With its fix.
    since: float  # Unix time.


class Notices:
    def __init__(self) -> None:
        self._first_seen: dict[Kind, dict[str, float]] = {}
        self._given: dict[Kind, dict[str, Notice]] = {}

    def report(self, kind: Kind, reasons: Mapping[str, str], after_seconds: float = 0) -> None:
        """Replace all of a kind. One is given, and logged, at the first report after it has lasted that long."""
        now, seen, before = time.time(), self._first_seen.get(kind, {}), self._given.get(kind, {})
        reasons = at_most(reasons, f"{kind} notices")
        seen = self._first_seen[kind] = {subject: seen.get(subject, now) for subject in reasons}
        given = self._given[kind] = {
            subject: Notice(kind, subject, log.clean(reasons[subject]), since)
            for subject, since in seen.items()
            if subject in before or now - since >= after_seconds
        }
        for subject in given.keys() - before.keys():
            log.notice(given[subject].reason)
        for subject in before.keys() - given.keys():
            log.info(f"No longer a notice: {kind} {subject}".rstrip())

    def current(self) -> list[Notice]:
        return [notice for kind in Kind for notice in self._given.get(kind, {}).values()]
