"""Routes and links, for `doctor`. Every call blocks."""

import socket
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from containerboot.base.addresses import Address
from containerboot.base.sockets import socket_family

_MAIN_TABLE = 254  # Without naming it, Tailscale's own table is listed first.


class Link(NamedTuple):
    name: str
    mtu: int


def default_link() -> Link | None:
    with IPRoute() as netlink:
        for kind in (socket.AF_INET, socket.AF_INET6):
            routes = netlink.get_routes(family=kind, table=_MAIN_TABLE)
            if defaults := [route for route in routes if route["dst_len"] == 0 and route.get("oif")]:
                best = min(defaults, key=lambda route: route.get("priority") or 0)
                (link,) = netlink.get_links(best.get("oif"))
                return Link(link.get("ifname"), link.get("mtu"))
    return None


def interfaces_towards(addresses: set[Address]) -> dict[Address, str | None]:
    """The interface that the kernel would send to each address by; None if it has no route."""
    found: dict[Address, str | None] = {}
    with IPRoute() as netlink:
        for address in addresses:
            try:
                (route,) = netlink.route("get", dst=address, family=socket_family(address))
                found[address] = socket.if_indextoname(route.get("oif"))
            except (NetlinkError, OSError):
                found[address] = None
    return found
