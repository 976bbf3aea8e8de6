"""Reading what the container's engine has written to resolv.conf."""

from containerboot.features.names.plan import Network, parse_network
from containerboot.tailscale.resolv_conf import read_engines_resolv_conf


def read_network() -> Network:
    return parse_network(read_engines_resolv_conf().decode(errors="replace"))
