"""The kill switch's second layer: routing rules that hold when the firewall is flushed. Every call blocks.

What tailscaled's table has no route for goes to the sink, a link that nobody reads. A rule of "unreachable" would close
as well, but our own lookups and the replies from published ports need some route before the firewall can mark them.
The messages are written by hand: every exit node needs them, and a process with pyroute2 would add 16 MiB to its peak.
"""

import errno
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from containerboot.base import sockets, sysctls, tun
from containerboot.base.addresses import EXIT_ROUTES, TAILNET_RANGES, Address, maybe_address
from containerboot.base.errors import Transient, raise_if_shortage
from containerboot.base.sockets import socket_family
from containerboot.features.kill_switch.plan import ON_LINK, OWN_MARK, OWN_MASK, KillSwitchRules
from containerboot.features.names.marks import DOCKER_RESOLVER
from containerboot.forward import netlink
from containerboot.forward.routing_rules import MAIN_TABLE, TAILSCALE_TABLE
from containerboot.forward.rule_query import list_routing_rules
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
_NEW_ROUTE = 24
_DEL_ROUTE = 25
_NEW_RULE = 32
_DEL_RULE = 33
_DESTINATION, _LINK_INDEX, _PRIORITY, _SOURCE, _MARK, _SUPPRESS_PREFIX_LENGTH, _TABLE, _MARK_MASK = (
    1,
    4,
    6,
    7,
    10,
    14,
    15,
    16,
)
_MTU, _AF_SPEC, _INET_CONF, _RP_FILTER = 4, 26, 1, 8
_TO_TABLE = _UNICAST = _UP = 1
_UNREACHABLE = 7
_ANY_SCOPE = 255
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
    with _naming_failure():
        has_changed = _write_rules(set(plan_routing(switch)))
        _lead_into(socket.if_nametoindex(sink))
    return has_changed


def remove_routes(tunnel: str) -> None:
    with _naming_failure():
        _write_rules(set())
        if sysctls.has_link(sink := sink_link(tunnel)):
            _change(_DEL_LINK, netlink.CHANGE, _link(socket.if_nametoindex(sink)))


@contextmanager
def _naming_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_shortage(error)
        raise Transient(f"the kernel's routing rules cannot be changed: {error.strerror or error}") from None


def _change(request: int, flags: int, body: bytes, harmless: int = 0) -> bool:
    """Return False for a family that is off, or has no routing tables. Then tailscaled has no routes there either."""
    try:
        list(netlink.exchange(netlink.ROUTING, request, flags, body))
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.EOPNOTSUPP, errno.EACCES, harmless):
            raise
        return False
    return True


def _write_rules(wanted: set[Rule]) -> bool:
    present = dict(_own_rules())
    added = [_change(_NEW_RULE, netlink.CREATE, _encode(rule)) for rule in sorted(wanted - present.keys())]
    removed = [
        _change(_DEL_RULE, netlink.CHANGE, present[rule]) for rule in sorted(present.keys() - wanted, reverse=True)
    ]
    return any(added + removed)


def _own_rules() -> Iterator[tuple[Rule, bytes]]:
    """Yield each rule of our priorities, with the kernel's own words for it."""
    for body, fields in list_routing_rules():
        kind, prefix_length = body[:2]
        priority, table = (int.from_bytes(fields.get(each, b""), sys.byteorder) for each in (_PRIORITY, _TABLE))
        if priority in _PRIORITIES and kind in (socket.AF_INET, socket.AF_INET6):
            everywhere = EXIT_ROUTES[kind == socket.AF_INET6]
            to = f"{socket.inet_ntop(kind, fields[_DESTINATION])}/{prefix_length}" if prefix_length else everywhere
            yield Rule(priority, to, table), body


def _encode(rule: Rule) -> bytes:
    numbers = {_PRIORITY: rule.priority, _TABLE: rule.table}
    if rule.table == TAILSCALE_TABLE:  # Not for tailscaled's own packets, and not by the exit node's default route.
        numbers |= {_MARK: 0, _MARK_MASK: OWN_MASK, _SUPPRESS_PREFIX_LENGTH: 0}
    if rule.table == SINK_TABLE:  # tailscaled must see that a family has no route, and so must our test of the MTU.
        numbers |= {_MARK: 0, _MARK_MASK: OWN_MASK}
    if rule.priority == _MARKED:
        numbers |= {_MARK: OWN_MARK, _MARK_MASK: OWN_MASK}
    return _message(rule.to, _TO_TABLE if rule.table else _UNREACHABLE, numbers)


def _lead_into(sink: int) -> None:
    _change(_SET_LINK, netlink.CHANGE, _link(sink, _UP) + netlink.pack({_MTU: struct.pack("I", 1280)}))
    for everywhere, anywhere in zip(EXIT_ROUTES, ANYWHERE, strict=True):
        route = _message(everywhere, _UNICAST, {_LINK_INDEX: sink, _TABLE: SINK_TABLE})
        source = sockets.source_towards(anywhere, as_daemon=True)
        if maybe_address(source) and not source.startswith("fe80:"):
            route += netlink.pack({_SOURCE: socket.inet_pton(socket_family(source), source)})
        _change(_NEW_ROUTE, netlink.REPLACE, route)
    # close_first.sh has added this one. The firewall guards Docker's resolver now.
    early = _message(f"{DOCKER_RESOLVER}/32", _UNICAST, {_LINK_INDEX: sink, _TABLE: _LOCAL_TABLE}, _ANY_SCOPE)
    _change(_DEL_ROUTE, netlink.CHANGE, early, harmless=errno.ESRCH)


def _message(to: str, action: int, numbers: dict[int, int], scope: int = 0) -> bytes:
    """Return a rule or a route, whose heads have the same shape."""
    address, _, prefix_length = to.partition("/")
    kind = socket_family(to)
    fields = {name: struct.pack("I", number) for name, number in numbers.items()}
    if to not in EXIT_ROUTES:
        fields[_DESTINATION] = socket.inet_pton(kind, address)
    return struct.pack("BB4xBB4x", kind, int(prefix_length), scope, action) + netlink.pack(fields)


def _link(index: int, flags: int = 0) -> bytes:
    return struct.pack("4xiII", index, flags, flags)


class RouteWatch:
    """Hears of any loss of our rules, routes or sink, so that an audit need not read them."""

    def __init__(self, tunnel: str) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        self._socket.bind((0, _LINKS_ROUTES_AND_RULES))
        self._sink = sink_link(tunnel).encode() + b"\0"
        # A message holds these attributes as they are here: a rule's priority, and a route's table.
        self._signs = [struct.pack("HHI", 8, _PRIORITY, each) for each in _PRIORITIES]
        self._signs.append(struct.pack("HHI", 8, _TABLE, SINK_TABLE))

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
    mostly read-only in a container, but NET_ADMIN allows this message.
    """
    for_all = _path_filter("all")
    loosened = []
    for index, link in socket.if_nameindex():
        if link not in ("lo", tunnel) and max(for_all, _path_filter(link)) == 1:
            setting = struct.pack("I", 2)
            for holder in (_RP_FILTER, _INET_CONF, socket.AF_INET, _AF_SPEC):
                setting = netlink.pack({holder: setting})
            with suppress(OSError):
                _change(_SET_LINK, netlink.CHANGE, _link(index) + setting)
            if _path_filter(link) == 2:
                loosened.append(link)
    return loosened


def _path_filter(link: str) -> int:
    with suppress(OSError), open(os.path.join("/proc/sys/net/ipv4/conf", link, "rp_filter")) as file:
        return int(file.read())
    return 0
