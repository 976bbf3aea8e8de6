"""The kill switch's second layer: routing rules that hold when the firewall is flushed. Every call blocks.

What tailscaled's table has no route for goes to the sink, a link that nobody reads. A rule of "unreachable" would close
as well, but our own lookups and the replies from published ports need some route before the firewall can mark them.
"""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from containerboot.base import sockets, sysctls, tun
from containerboot.base.addresses import EXIT_ROUTES, TAILNET_RANGES, Address, maybe_address
from containerboot.base.errors import Transient
from containerboot.base.sockets import socket_family
from containerboot.features.kill_switch.plan import ON_LINK, OWN_MARK, OWN_MASK, KillSwitchRules
from containerboot.features.names.marks import DOCKER_RESOLVER
from containerboot.forward.routing_rules import MAIN_TABLE, TAILSCALE_TABLE, if_supported, in_child
from containerboot.settings.model import sink_link

SINK_TABLE = 5151
ANYWHERE = Address("203.0.113.255"), Address("3fff::1")  # Reserved for examples, so only a default route leads there.
# tailscaled's own rules have the priorities 5210 to 5270.
_PRIORITIES = _TAILNET, _SUBNETS, _SUBNET_ROUTES, _BYPASS, _MARKED, _LINK, _SINK, _END = (
    *range(5150, 5154),
    *range(5300, 5304),
)
_LOCAL_TABLE = 255
_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_PLAIN_TUN = 0x1001
_NEW_LINK = 16
_DEL_LINK = 17
_SET_LINK = 19
_DEL_ROUTE = 25
_DEL_RULE = 33
_LINKS_ROUTES_AND_RULES = 0x1 | 0x40 | 0x80 | 0x400 | 0x40000


class Rule(NamedTuple):
    priority: int
    to: str
    table: int  # 0 means unreachable.


def plan_routing(switch: KillSwitchRules) -> list[Rule]:
    """Plan the rules. The container's subnets come before the tailnet's routes, and those before the bypass."""
    return [
        *(Rule(_TAILNET, each, TAILSCALE_TABLE) for each in TAILNET_RANGES),
        *(Rule(_SUBNETS, each, MAIN_TABLE) for each in switch.subnets),
        *(Rule(_SUBNET_ROUTES, each, TAILSCALE_TABLE) for each in switch.bypass),
        *(Rule(_BYPASS, each, MAIN_TABLE) for each in switch.bypass),
        *(Rule(_MARKED, each, MAIN_TABLE) for each in EXIT_ROUTES),
        *(Rule(_LINK, each, MAIN_TABLE) for each in ON_LINK),
        *(Rule(_SINK, each, SINK_TABLE) for each in EXIT_ROUTES),
        *(Rule(_END, each, 0) for each in EXIT_ROUTES),  # For a socket that is bound to a link, or if the sink is gone.
    ]


def write_routes(switch: KillSwitchRules) -> bool:
    """Put the sink and the routing rules in place, and return whether any rule was not."""
    sink = sink_link(switch.tunnel)
    try:
        with open(tun.TUN, "rb", 0) as device:
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", sink.encode(), _PLAIN_TUN))
            fcntl.ioctl(device, _TUNSETPERSIST, 1)
    except OSError as error:
        if not sysctls.has_link(sink):
            raise Transient(f"the link {sink} cannot be made: {error.strerror}") from None
    return bool(in_child(_write, "changed", sink, plan_routing(switch)))


def remove_routes(tunnel: str) -> None:
    in_child(_write, "changed", sink_link(tunnel), [])


def _write(netlink: Any, sink: str, listed: list[list[Any]]) -> bool:
    wanted = {Rule(*each) for each in listed}
    present = {
        Rule(
            rule.get("priority"),
            f"{rule.get('dst')}/{rule['dst_len']}" if rule["dst_len"] else every,
            rule.get("table"),
        )
        for every in EXIT_ROUTES
        for rule in netlink.get_rules(family=socket_family(every))
        if rule.get("priority") in _PRIORITIES and rule["family"] == socket_family(every)
    }
    has_changed = False
    for rule in (*sorted(wanted - present), *sorted(present - wanted, reverse=True)):
        with if_supported():
            netlink.rule("add" if rule in wanted else "del", **_fields(rule))
            has_changed = True
    if wanted:
        link = socket.if_nametoindex(sink)
        netlink.link("set", index=link, state="up", mtu=1280)
        for every, anywhere in zip(EXIT_ROUTES, ANYWHERE, strict=True):
            source = sockets.source_towards(anywhere, as_daemon=True)
            hint = {"prefsrc": source} if maybe_address(source) and not source.startswith("fe80:") else {}
            with if_supported():
                netlink.route("replace", family=socket_family(every), dst=every, oif=link, table=SINK_TABLE, **hint)
        for route in netlink.get_routes(family=socket.AF_INET, table=_LOCAL_TABLE, oif=link):
            if route.get("dst") == DOCKER_RESOLVER:  # close_first.sh has added it. The firewall guards that now.
                netlink.route("del", dst=f"{DOCKER_RESOLVER}/32", oif=link, table=_LOCAL_TABLE, scope=route["scope"])
    elif sysctls.has_link(sink):
        netlink.link("del", index=socket.if_nametoindex(sink))
    return has_changed


def _fields(rule: Rule) -> dict[str, object]:
    fields: dict[str, object] = {"priority": rule.priority, "family": socket_family(rule.to)}
    fields |= {"table": rule.table} if rule.table else {"action": "unreachable"}
    fields |= {} if rule.to in EXIT_ROUTES else {"dst": rule.to}
    if rule.table == TAILSCALE_TABLE:  # Not for tailscaled's own packets, and not by the exit node's default route.
        fields |= {"fwmark": 0, "fwmask": OWN_MASK, "suppress_prefixlen": 0}
    if rule.table == SINK_TABLE:  # tailscaled must see that a family has no route, and so must our test of the MTU.
        fields |= {"fwmark": 0, "fwmask": OWN_MASK}
    return fields | ({"fwmark": OWN_MARK, "fwmask": OWN_MASK} if rule.priority == _MARKED else {})


class RouteWatch:
    """Hears of any loss of our rules, routes or sink, so that an audit needs no process while nothing has happened."""

    def __init__(self, tunnel: str) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        self._socket.bind((0, _LINKS_ROUTES_AND_RULES))
        self._sink = sink_link(tunnel).encode() + b"\0"
        # A message holds these attributes as they are here: a rule's priority, and a route's table.
        self._signs = [struct.pack("HHI", 8, 6, each) for each in _PRIORITIES] + [struct.pack("HHI", 8, 15, SINK_TABLE)]

    def has_heard_of_loss(self) -> bool:
        has_heard = False
        while True:
            try:
                message = self._socket.recv(8192)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return has_heard
                has_heard = True  # Some were dropped.
                continue
            kind, link_flags = struct.unpack_from("4xH18xI", message.ljust(28))
            if kind in (_DEL_ROUTE, _DEL_RULE):
                has_heard |= any(sign in message for sign in self._signs)
            elif kind == _DEL_LINK or (kind == _NEW_LINK and not link_flags & 1):
                has_heard |= self._sink in message


def loosen_path_filter(tunnel: str) -> list[str]:
    """Turn a strict rp_filter into a loose one on each link but the tunnel, and return those links.

    The way back to any caller seems to be the tunnel, so a strict one drops all that comes from afar. Sysctls are
    mostly read-only in a container, and pyroute2 cannot write this message, which NET_ADMIN allows.
    """
    for_all = _path_filter("all")
    loosened = []
    for index, link in socket.if_nameindex():
        if link not in ("lo", tunnel) and max(for_all, _path_filter(link)) == 1:
            # IFLA_AF_SPEC holds AF_INET, which holds IFLA_INET_CONF, which holds RP_FILTER.
            body = struct.pack("4xi8x8HI", index, 20, 26, 16, socket.AF_INET, 12, 1, 8, 8, 2)
            with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
                netlink.send(struct.pack("IHH8x", 16 + len(body), _SET_LINK, 1) + body)
            if _path_filter(link) == 2:
                loosened.append(link)
    return loosened


def _path_filter(link: str) -> int:
    with suppress(OSError), open(os.path.join("/proc/sys/net/ipv4/conf", link, "rp_filter")) as file:
        return int(file.read())
    return 0
