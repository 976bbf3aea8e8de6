"""Routes and links, for `doctor`. Every call blocks."""

import socket
from typing import Any, NamedTuple

from containerboot.base.addresses import Address, family
from containerboot.base.imports import skip_init
from containerboot.base.sockets import socket_family

skip_init("pyroute2")  # Its IPRoute would add 5 MiB to these parts, and that counts against the container's limit.

from pyroute2.netlink import NETLINK_ROUTE, NLM_F_DUMP, NLM_F_REQUEST  # noqa: E402
from pyroute2.netlink.exceptions import NetlinkError  # noqa: E402
from pyroute2.netlink.nlsocket import NetlinkSocket  # noqa: E402
from pyroute2.netlink.rtnl import RTM_GETLINK, RTM_GETROUTE, RTM_NEWLINK, RTM_NEWROUTE  # noqa: E402
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg  # noqa: E402
from pyroute2.netlink.rtnl.rtmsg import rtmsg  # noqa: E402

_MAIN_TABLE = 254  # Tailscale's own table may have a default route too.


class Link(NamedTuple):
    name: str
    mtu: int


def default_link() -> Link | None:
    with _route_socket() as netlink:
        for kind in (socket.AF_INET, socket.AF_INET6):
            routes = _ask(netlink, RTM_GETROUTE, NLM_F_DUMP, family=kind)
            defaults = [
                each for each in routes if (each["table"], each["dst_len"]) == (_MAIN_TABLE, 0) and each.get("oif")
            ]
            if defaults:
                best = min(defaults, key=lambda route: route.get("priority") or 0)
                (link,) = _ask(netlink, RTM_GETLINK, index=best.get("oif"))
                return Link(link.get("ifname"), link.get("mtu"))
    return None


def interfaces_towards(addresses: set[Address]) -> dict[Address, str | None]:
    """The interface that the kernel would send to each address by; None if it has no route."""
    found: dict[Address, str | None] = {}
    with _route_socket() as netlink:
        for address in addresses:
            whole = {"family": socket_family(address), "dst_len": 128 if family(address) == 6 else 32}
            try:
                (route,) = _ask(netlink, RTM_GETROUTE, attrs=[("RTA_DST", address)], **whole)
                found[address] = socket.if_indextoname(route.get("oif"))
            except (NetlinkError, OSError):
                found[address] = None
    return found


def _route_socket() -> NetlinkSocket:
    netlink = NetlinkSocket(NETLINK_ROUTE)
    netlink.marshal.msg_map = {RTM_NEWROUTE: rtmsg, RTM_NEWLINK: ifinfmsg}
    return netlink


def _ask(netlink: NetlinkSocket, kind: int, flags: int = 0, **fields: object) -> Any:
    question = ifinfmsg() if kind == RTM_GETLINK else rtmsg()
    question.update(fields)
    return netlink.nlm_request(question, kind, NLM_F_REQUEST | flags)
