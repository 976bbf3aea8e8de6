"""Whether a running tailscaled has set its tunnel up."""

from containerboot.base import sockets
from containerboot.base.addresses import of_family
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Node


def tunnel_is_bare(settings: Settings, node: Node) -> bool:
    """After a race at its start, v1.94 says Running, and never sets addresses, routes or rules."""
    return not settings.userspace and bool(of_family(node.addresses, 4)) and sockets.lacks_ipv4(settings.tunnel)
