"""What the entrypoint says of itself, to /readyz, /metrics, `status`, `health` and `doctor`."""

from msgspec import Struct

from containerboot.forward.ruleset import Ruleset
from containerboot.tailscale.tailnet import Node


class Trouble(Struct, frozen=True):
    source: str
    subject: str
    reason: str
    since: float  # Unix time.


class Certificate(Struct, frozen=True):
    domain: str
    next_attempt: float = 0.0
    failures: int = 0
    expires: float | None = None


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
    waiting: tuple[Trouble, ...]  # Why /readyz is 503; empty while it is 200.
    firewall: str
    rules: Ruleset | None
    repairs: int
    served: tuple[tuple[str, str], ...]
    served_services: tuple[str, ...]
    advertised: tuple[str, ...]
    certificates: tuple[Certificate, ...]
    secret_name: str
    secret_state: str  # "current", "behind", "read-only", or "" without a Secret.


def report_socket(daemon_socket: str) -> str:
    return f"{daemon_socket}.boot"
