"""The one store of what is wrong. The log, the probes, Events, metrics and `status` all read it.

No code branches on a trouble: it is only reported.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, StrEnum, auto
from itertools import islice
from typing import NamedTuple

from containerboot.base import log

MOST_PER_SOURCE = 500
REMEMBERED_GISTS = 4


class Effect(Enum):
    LOGGED = auto()  # Traffic does not depend on it, so it shows only in the log.
    NOTICE = auto()  # It needs a person, as a key that expires soon does, but the node stays ready.
    NOT_READY = auto()  # Something configured is not in force, so a plain /readyz answers 503.
    UNHEALTHY = auto()  # /healthz and the kubelet's probe fail too.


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
    METRICS = auto()
    MTU = auto()
    NETWORK = auto()
    NODE = auto()
    ROUTE = auto()
    ROUTING = auto()
    SECRET = auto()
    SERVE = auto()
    SERVICES = auto()
    SHUTDOWN = auto()


class Kind(StrEnum):
    """What a notice is about. Each is a metric's label and an Event's reason, so none may be renamed."""

    AUTH_KEY = auto()
    BACKEND = auto()
    CERTIFICATE = auto()
    CERTIFICATE_EXPIRY = auto()
    DAEMON_HEALTH = auto()
    DNS = auto()
    EGRESS_TARGET = auto()
    EXIT_NODE_APPROVAL = auto()
    FAILOVER = auto()
    FUNNEL = auto()
    KEY_EXPIRY = auto()
    LIMIT = auto()
    NAME = auto()
    RELAY = auto()
    ROUTE_APPROVAL = auto()
    SERVICE_APPROVAL = auto()
    TAGS = auto()
    TARGET = auto()
    VISITS = auto()
    WATCH = auto()


class Source(NamedTuple):
    """The part of the code that reports a trouble. Its next report replaces what it said before."""

    topic: Topic | Kind
    detail: str = ""
    effect: Effect = Effect.NOT_READY

    def __str__(self) -> str:
        return f"{self.topic} {self.detail}".rstrip()


class Trouble(NamedTuple):
    source: Source
    subject: str  # Such as a service's name, if the source has several troubles.
    reason: str  # With its fix.
    since: float  # Unix time.
    is_derived: bool = False


class Lack(NamedTuple):
    """Something that is not in force yet. It is worked out from receipts when asked for, so it is never stale."""

    topic: Topic
    reason: str
    effect: Effect = Effect.NOT_READY
    since: float = 0  # Unix time. 0 means since it was first seen.


_LASTING_LACKS = Source(Topic.NODE, effect=Effect.LOGGED)
_LOG_THEMSELVES = (Topic.NODE, Topic.SHUTDOWN)  # The login and the stop have lines of their own.


class Troubles:
    """The current troubles. Each is logged when it begins, and again only if its gist changes."""

    def __init__(self, of_container: "Troubles | None" = None) -> None:
        self._of_container = of_container or self
        self._of_daemon: Troubles | None = None
        self._by_source: dict[Source, dict[str, Trouble]] = {}
        self._first_seen: dict[Source, dict[str, float]] = {}
        self._logged: dict[tuple[Source, str], deque[str]] = {}
        self._finders: list[Callable[[], Iterable[Lack]]] = []
        self._lacks_first_seen: dict[Lack, float] = {}

    def of_next_daemon(self) -> "Troubles":
        """Return the part of this store for one tailscaled's troubles, and drop those of the one before."""
        self._of_daemon = Troubles(self)
        return self._of_daemon

    def report(self, source: Source, reasons: Mapping[str, str], *, gist: str = "", after_seconds: float = 0) -> None:
        """Replace all that `source` said before. `reasons` is by subject, such as a service's name.

        A retry gives a `gist`, since the words of its failures vary. Otherwise each reason is its own gist.
        A new trouble counts only once it has lasted `after_seconds`.
        """
        now = time.time()
        before = self._by_source.pop(source, {})
        seen_before = self._first_seen.pop(source, {})
        reasons = _at_most(reasons, source)
        first_seen = {subject: seen_before.get(subject, now) for subject in reasons}
        after = {
            subject: Trouble(source, subject, log.clean(reasons[subject]), since)
            for subject, since in first_seen.items()
            if subject in before or not after_seconds or now - since >= after_seconds
        }
        if reasons:
            self._first_seen[source] = first_seen
            self._by_source[source] = after
        for trouble in after.values():
            self._log_once(trouble, gist or trouble.reason)
        for subject in before.keys() - after.keys():
            self._log_end(before[subject])

    def set(self, source: Source, reason: str, *, gist: str = "") -> None:
        """Report the one trouble of a source. An empty reason clears it."""
        self.report(source, {"": reason} if reason else {}, gist=gist)

    def notice(self, kind: Kind, reasons: Mapping[str, str], after_seconds: float = 0) -> None:
        """Replace all notices of a kind. Each is logged once, and outlives tailscaled."""
        self._of_container.report(Source(kind, effect=Effect.NOTICE), reasons, gist=kind, after_seconds=after_seconds)

    def derive(self, find: Callable[[], Iterable[Lack]]) -> None:
        """Count what `find` yields among the troubles, whenever those are read. It must do no I/O."""
        self._finders.append(find)

    def current(self) -> list[Trouble]:
        troubles = [trouble for by_subject in self._by_source.values() for trouble in by_subject.values()]
        if self._of_daemon:
            troubles += self._of_daemon.current()
        return troubles + self._derived()

    def log_lasting_lacks(self, lasting_seconds: float) -> None:
        """Log each lack that has outlasted what a start or a change takes."""
        now = time.time()
        lasting = {
            trouble.source.topic.value: f"Not ready: {trouble.reason.rstrip('.')}."
            for trouble in why_not_ready(self.current())
            if trouble.is_derived
            and now - trouble.since >= lasting_seconds
            and trouble.source.topic not in _LOG_THEMSELVES
        }
        self.report(_LASTING_LACKS, lasting)

    def _derived(self) -> list[Trouble]:
        now = time.time()
        lacks = [lack for find in self._finders for lack in find()]
        self._lacks_first_seen = {lack: self._lacks_first_seen.get(lack, now) for lack in lacks}
        return [
            Trouble(Source(lack.topic, effect=lack.effect), "", lack.reason, lack.since or first_seen, is_derived=True)
            for lack, first_seen in self._lacks_first_seen.items()
        ]

    def _log_once(self, trouble: Trouble, gist: str) -> None:
        logged = self._logged.setdefault((trouble.source, trouble.subject), deque(maxlen=REMEMBERED_GISTS))
        if gist in logged:
            return
        logged.append(gist)
        if trouble.source.effect is Effect.NOTICE:
            log.notice(trouble.reason)
        else:
            log.warning(trouble.reason)

    def _log_end(self, trouble: Trouble) -> None:
        del self._logged[trouble.source, trouble.subject]
        if trouble.source.effect is Effect.NOTICE:
            log.info(f"No longer a notice: {trouble.source} {trouble.subject}".rstrip())
        else:
            log.info(f"No longer in trouble: {trouble.subject or trouble.source}")


def why_not_ready(troubles: Iterable[Trouble]) -> list[Trouble]:
    """Return what makes a plain /readyz fail. A lack is left out if a failure of the same topic explains it."""
    unready = [each for each in troubles if each.source.effect in (Effect.NOT_READY, Effect.UNHEALTHY)]
    explained = {each.source.topic for each in unready if not each.is_derived}
    return [each for each in unready if not (each.is_derived and each.source.topic in explained)]


def why_unhealthy(troubles: Iterable[Trouble]) -> str:
    """Return why /healthz fails, or nothing."""
    return next((each.reason for each in troubles if each.source.effect is Effect.UNHEALTHY), "")


def notices_among(troubles: Iterable[Trouble]) -> list[Trouble]:
    notices = [each for each in troubles if each.source.effect is Effect.NOTICE]
    return sorted(notices, key=lambda notice: notice.source.topic)


def _at_most(reasons: Mapping[str, str], source: Source) -> Mapping[str, str]:
    extra = len(reasons) - MOST_PER_SOURCE
    if extra <= 0:
        return reasons
    what = f"{source} notices" if source.effect is Effect.NOTICE else f"troubles with {source}"
    rest = f"{extra:,} more {what} are not listed. Correct those above first."
    return {**dict(islice(reasons.items(), MOST_PER_SOURCE)), "others": rest}
