"""Finding out whether the network's MTU is too small for a whole tunnel packet."""

from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base import sockets

TUNNEL_BYTES = 1280
_WRAPPING_BYTES = {4: 60, 6: 80}  # WireGuard's 32, UDP's 8, and the IP header.
_PADDING_BYTES = 16  # WireGuard pads each packet to a multiple of this.
NO_GSO = "TS_DEBUG_DISABLE_UDP_GSO"
TUNNEL_MTU = "TS_DEBUG_MTU"


class SmallMtu(NamedTuple):
    mtu: int
    packet_bytes: int  # The largest packet in the tunnel that needs no fragments.

    def __str__(self) -> str:
        return f"The network's MTU is {self.mtu}, too small for a whole tunnel packet"

    @property
    def with_firewall(self) -> str:
        return f"TCP is kept to packets of {self.packet_bytes} bytes, and the rest is sent in fragments"

    @property
    def without_firewall(self) -> str:
        """The cure where we can write no rule."""
        return (
            f"tailscaled gets {NO_GSO}=true, unless that is set. Before v1.102 that has no effect, and transfers crawl:"
            f" set {TUNNEL_MTU}={self.packet_bytes}, which gives up IPv6 in the tunnel"
        )


def find_small_mtu(environ: Mapping[str, str]) -> SmallMtu | None:
    given = environ.get(TUNNEL_MTU, "")
    tunnel_bytes = int(given) if given.isascii() and given.isdigit() and len(given) < 6 else TUNNEL_BYTES
    routes = [
        SmallMtu(mtu, mtu - _WRAPPING_BYTES[each])
        for each, address in sockets.BY_DEFAULT_ROUTE.items()
        if (mtu := sockets.path_mtu(address))
    ]
    mtu, room = min(routes, key=lambda route: route.packet_bytes, default=(0, tunnel_bytes))
    return SmallMtu(mtu, room - room % _PADDING_BYTES) if room < tunnel_bytes else None
