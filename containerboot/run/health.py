"""Whether the node is healthy, and what configured work is still to be done."""

from collections.abc import Iterator

from containerboot.run.snapshot import Snapshot
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import State

_STATES = {
    State.NoState: "the node has not reached the control server yet",
    State.InUseOtherUser: "tailscaled is in use by another user",
    State.NeedsLogin: "the node is logged out. Set TS_AUTHKEY, or open the login URL in the log",
    State.NeedsMachineAuth: "the device awaits approval. Approve it in the admin console",
    State.Stopped: "the node was stopped with `tailscale down`. Run `tailscale up`, or restart the container",
    State.Starting: "the node is still connecting",
}


def why_not_running(snapshot: Snapshot) -> str:
    tailnet = snapshot.tailnet
    if tailnet is None:
        return "tailscaled is not up yet"
    if tailnet.state is not State.Running:
        return _STATES[tailnet.state]
    return "" if tailnet.node and tailnet.node.addresses else "the node has no tailnet address"


def why_unhealthy(snapshot: Snapshot) -> str:
    """Empty while /healthz is 200. The Secret and the control server play no part."""
    return why_not_running(snapshot) or ("" if snapshot.firewall else "forwarding is not set up yet")


def pending(settings: Settings, snapshot: Snapshot, *, secret_is_behind: bool) -> Iterator[tuple[str, str]]:
    """Each (source, reason) that keeps the node from ready, though nothing may have failed."""
    if snapshot.stopping:
        yield "shutdown", "the container is stopping"
    if reason := why_not_running(snapshot):
        yield "node", reason
        return
    if snapshot.firewall is None:
        yield "firewall", "forwarding is not set up yet"
    if settings.serve_config and snapshot.serve is None:
        yield "serve", "the serve config is not applied yet"
    if snapshot.daemon_config != snapshot.loaded_config:
        yield "config", "tailscaled has not loaded the newest config file yet"
    if secret_is_behind:
        yield "secret", "the state Secret is not current yet"
