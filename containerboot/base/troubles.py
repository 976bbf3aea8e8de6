"""Troubles and notices: the two kinds of problem that we report. No code branches on either.

A trouble means that something configured is not in force, and makes a plain /readyz answer 503. A notice, such as a key
that expires soon, needs a person but leaves the node ready.
"""

import time
from collections import deque
from collections.abc import Mapping
from enum import StrEnum, auto
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from containerboot.base import log

MOST_PER_SOURCE = 500
REMEMBERED_GISTS = 4


class Topic(StrEnum):
    """What a trouble is about. Each gives an Event's reason, such as FirewallTrouble, so none may be renamed."""

    ADVERTISE = auto()
    AUTH = auto()
    BOOT = auto()
    CERT_DIR = auto()
    CERTIFICATE = auto()
    CERTIFICATES = auto()
    CLOSED_PORTS = auto()
    CONFIG = auto()
    CONNTRACK = auto()
    CONTROL = auto()
    DAEMON = auto()
    DNS = auto()
    EGRESS = auto()
    EVENTS = auto()
    FAILOVER = auto()
    FIREWALL = auto()
    FORWARDING = auto()
    HTTPS = auto()
    IDENTITY = auto()
    INGRESS = auto()
    KILL_SWITCH = auto()
    MTU = auto()
    NETWORK = auto()
    NODE = auto()
    ROUTE = auto()
    ROUTING = auto()
    SECRET = auto()
    SERVE = auto()
    SERVICES = auto()
    SHUTDOWN = auto()


class Source(NamedTuple):
    """The part of the code that reports a trouble. Its next report replaces what it said before."""

    topic: Topic
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.topic} {self.detail}".rstrip()


class Trouble(Struct, frozen=True):
    source: str
    subject: str
    reason: str
    since: float  # Unix time.
    topic: Topic


def at_most(reasons: Mapping[str, str], what: str) -> Mapping[str, str]:
    if (extra := len(reasons) - MOST_PER_SOURCE) <= 0:
        return reasons
    rest = f"{extra:,} more {what} are not listed. Correct those above first."
    return {**dict(islice(reasons.items(), MOST_PER_SOURCE)), "others": rest}


class Troubles:
    """The current troubles. Each is logged when it begins, and again only if its gist changes."""

    def __init__(self) -> None:
        self._by_source: dict[Source, dict[str, Trouble]] = {}
        self._logged: dict[tuple[Source, str], deque[str]] = {}

    def report(self, source: Source, reasons: Mapping[str, str], *, gist: str = "") -> None:
        """Replace all that `source` said before. `reasons` is by subject, such as a service's name.

        A retry gives a `gist`, since the words of its failures vary. Otherwise each reason is its own.
        """
        before, now = self._by_source.pop(source, {}), {}
        for subject, raw in at_most(reasons, f"troubles with {source}").items():
            reason, known = log.clean(raw), before.get(subject)
            now[subject] = Trouble(str(source), subject, reason, known.since if known else time.time(), source.topic)
            logged = self._logged.setdefault((source, subject), deque(maxlen=REMEMBERED_GISTS))
            if (gist or reason) not in logged:
                logged.append(gist or reason)
                log.warning(reason)
        for subject in before.keys() - now.keys():
            del self._logged[source, subject]
            log.info(f"No longer in trouble: {subject or source}")
        if now:
            self._by_source[source] = now

    def set(self, source: Source, reason: str, *, gist: str = "") -> None:
        """Report the one trouble of a source. An empty reason clears it."""
        self.report(source, {"": reason} if reason else {}, gist=gist)

    def current(self) -> list[Trouble]:
        return [trouble for troubles in self._by_source.values() for trouble in troubles.values()]


class Kind(StrEnum):
    """What a notice is about. Each is a metric's label and an Event's reason, so none may be renamed."""

    AUTH_KEY = auto()
    BACKEND = auto()
    CERTIFICATE = auto()
    CERTIFICATE_EXPIRY = auto()
    DAEMON_HEALTH = auto()
    DNS = auto()
    EXIT_NODE_APPROVAL = auto()
    FAILOVER = auto()
    FUNNEL = auto()
    KEY_EXPIRY = auto()
    NAME = auto()
    RELAY = auto()
    ROUTE_APPROVAL = auto()
    SERVICE_APPROVAL = auto()
    TARGET = auto()
    WATCH = auto()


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
        """Replace all notices of a kind. A new one is shown and logged once it has lasted `after_seconds`."""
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
