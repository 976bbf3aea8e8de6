"""Everything known at one moment: facts from sources, and receipts for what appliers really did."""

from collections.abc import Mapping

from msgspec import Struct

from containerboot.base import limits
from containerboot.base.addresses import Address
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.services import EgressService, IngressService, Services
from containerboot.serve.model import ServeConfig
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.generations import Generation
from containerboot.tailscale.tailnet import Node, Tailnet


class Hold(Struct, frozen=True):
    """A planner's answer when it cannot plan, for a reason that people should see."""

    reason: str


class FirewallPlan(Struct, frozen=True):
    """Rules, and the claims that they make true."""

    rules: Ruleset
    node: Node
    ingress_status: bytes | None = None
    egress_status: bytes | None = None
    problems: Mapping[str, str] = {}  # By service.


class ServePlan(Struct, frozen=True):
    config: ServeConfig | None  # None: leave tailscaled's as it is.
    https_endpoint: str | None
    declined: str = ""


SecretPlan = Mapping[str, bytes | None]  # None removes the key.


class Snapshot(Struct, frozen=True):
    """None means unknown, never empty."""

    # Facts that outlive the daemon.
    daemon_config: DaemonConfig | None = None
    serve_file: ServeConfig | None = None
    serve_file_is_blank: bool = False
    ingress: Services[IngressService] | None = None
    egress: Services[EgressService] | None = None
    backends: frozenset[Address] | None = None
    status_room_bytes: int = limits.SECRET_BYTES - limits.SECRET_HEADROOM_BYTES
    flags_record: bytes | None = None
    stopping: bool = False

    # Facts and receipts of one life of the daemon.
    generation: Generation | None = None
    tailnet: Tailnet | None = None
    firewall: FirewallPlan | None = None
    firewall_commits: int = 0
    serve: ServePlan | None = None
    secret: SecretPlan | None = None
    loaded_config: DaemonConfig | None = None

    @property
    def node(self) -> Node | None:
        return self.tailnet.running_node if self.tailnet else None
