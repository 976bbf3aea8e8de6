"""What the entrypoint says of itself, to /readyz, /metrics, `status`, `health` and `doctor`."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

from containerboot.base.troubles import Kind, Topic, Trouble
from containerboot.features.certificates.schedule import Certificate
from containerboot.forward.ruleset import Ruleset
from containerboot.tailscale.tailnet import Node

if TYPE_CHECKING:  # `status` must not load asyncio.
    from containerboot.base.converge import Tally


class Depth(StrEnum):
    """What a command sends: how much its question may cost."""

    HEALTH = auto()  # Nothing, since a HEALTHCHECK asks all day. The answer is one line: "ok", or why not.
    READY = auto()  # The audits are brought forward.
    ALL = auto()  # The backends are probed too.
    PERMISSIONS = auto()  # The API server is asked. The answer is Permissions, and no Report.


class Unready(Struct, frozen=True):
    """A trouble that makes /readyz fail, with the fields that `status --json` prints."""

    source: str
    subject: str
    reason: str
    since: float  # Unix time.
    topic: Topic

    @classmethod
    def of(cls, trouble: Trouble) -> "Unready":
        return cls(str(trouble.source), trouble.subject, trouble.reason, trouble.since, Topic(trouble.source.topic))


class Notice(Struct, frozen=True):
    """A notice, with the fields that `status --json` prints."""

    kind: Kind
    subject: str
    reason: str
    since: float  # Unix time.

    @classmethod
    def of(cls, trouble: Trouble) -> "Notice":
        return cls(Kind(trouble.source.topic), trouble.subject, trouble.reason, trouble.since)


class Backend(Struct, frozen=True, gc=False, order=True):
    service: str
    backend: str
    up: bool


class Report(Struct, frozen=True):
    version: str
    mode: str
    started: float
    pid: int
    daemon_pid: int | None
    daemon_restarts: int
    state: str
    node: Node | None
    unhealthy: str  # Why /healthz is 503; empty while it is 200.
    waiting: tuple[Unready, ...]  # Why /readyz is 503; empty while it is 200.
    firewall: str
    rules: Ruleset | None
    repairs: int
    served: tuple[tuple[str, str], ...]
    served_services: tuple[str, ...]
    advertised: tuple[str, ...]
    certificates: tuple[Certificate, ...]
    secret_name: str
    secret_state: str  # "current", "behind", "read-only", or "" without a Secret.
    routes: tuple[str, ...] = ()  # Those that the node advertises.
    notices: tuple[Notice, ...] = ()
    daemon_version: str = ""
    key_expires: float | None = None
    login_url: str = ""
    public: tuple[str, ...] = ()  # What Funnel opens to the internet.
    backends: tuple[Backend, ...] = ()  # Those that were probed.
    extras: dict[str, str] = {}
    daemon_runtime: str = ""  # Such as "GOGC=40".
    receive_buffer_bytes: int | None = None  # Of tailscaled's UDP sockets, if we have lowered it.
    small_mtu: int | None = None  # The size of packet that was found to fit at the start, if a whole one does not.


class Figures(Struct, frozen=True):
    """What a scrape has besides the report."""

    tallies: "Mapping[str, Tally]"
    connections: Mapping[str, int]
    carried: Mapping[tuple[str, str], int]  # Bytes, by forward and way.
    failed_visits: Mapping[str, int]
    daemon_up: bool
    control_connected: bool
