"""The kill switch's first layer: firewall rules.

It judges each packet as it leaves, after every decision on routes and addresses, so nothing can accept one past it.
Replies to what came in by another interface get tailscaled's mark, and so the route of its own packets. So does what
our own group sends while the tunnel is down.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from containerboot.base.addresses import TAILNET_RANGES, Endpoint, family
from containerboot.features.names.marks import DNS_PORT, DOCKER_RESOLVER, OWN_QUERY_MARK, RESOLVER_MARK
from containerboot.forward.phrases import (
    DROP,
    IS_NEW,
    IS_SENT_HERE,
    PROTOCOLS,
    RETURN,
    Phrase,
    arriving_by,
    as_group,
    by_group,
    coming_from,
    leaving_by,
    marked,
    rule,
    set_mark,
    to,
    to_port,
)
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, suffix
from containerboot.settings.model import sink_link

GROUP = 65151  # The entrypoint and tailscaled run with this group. Any user namespace can map it.
LOGIN_GROUP = 65152  # The CLI's, where tailscaled is a proxy for the app and so may not send unmarked packets.
# tailscaled's routing rules send such packets around the tunnel.
OWN_MARK = 0x80000
OWN_MASK = 0xFF0000
_INBOUND = 0x10000000
_PRIORITY = -149  # Just after the legacy mangle table.
# No router passes these on. Neighbour discovery and DHCP need them.
ON_LINK = ("224.0.0.0/24", "255.255.255.255/32", "fe80::/10", "ff02::/16")
_NEIGHBOUR_DISCOVERY = (135, 136)  # A router may ask from any of its addresses.

_IS_DAEMONS = marked(OWN_MARK, OWN_MASK)
_NOT_RESOLVERS = marked(0, RESOLVER_MARK)
_GO_AROUND_TUNNEL = set_mark(OWN_MARK, OWN_MASK)
_NOT_BY_OUR_GROUPS = Phrase(f"-m owner ! --gid-owner {GROUP}-{LOGIN_GROUP}", f"meta skgid != {GROUP}-{LOGIN_GROUP}")
# Conntrack also takes a TCP connection for new that it picks up midway, which may be one that the app opened.
_OPENINGS = (
    Phrase("-p tcp -m tcp --syn", "tcp flags & (fin | syn | rst | ack) == syn"),
    Phrase("! -p tcp", "meta l4proto != tcp"),
)
_NOTE_AS_INBOUND = Phrase(
    f"-j CONNMARK --set-xmark {_INBOUND:#x}/{_INBOUND:#x}", f"ct mark set ct mark | {_INBOUND:#x}"
)
_IS_INBOUND = Phrase(f"-m connmark --mark {_INBOUND:#x}/{_INBOUND:#x}", f"ct mark & {_INBOUND:#x} != 0")


class KillSwitchRules(NamedTuple):
    tunnel: str
    subnets: tuple[str, ...]  # The API server, and the container's own if they are allowed.
    bypass: tuple[str, ...]
    free_group: int | None  # Its packets pass with no mark. None if we cannot change our group.
    own_addresses: tuple[str, ...] = ()  # Of the container's links.
    own_subnets: tuple[str, ...] = ()  # Whether or not they are allowed.
    links: tuple[str, ...] = ()  # Those that are guarded against raw frames.
    api_servers: tuple[Endpoint, ...] = ()
    has_resolver: bool = True
    dns_servers: tuple[str, ...] = ()  # Those that the app may ask by address.
    closed_ports: tuple[int, ...] = ()  # Of tailscaled's proxies, while it has no exit node.
    older_ports: tuple[tuple[int, int], ...] = ()  # Ranges of UDP ports from which the app may have sent before.

    @property
    def table(self) -> str:
        return kill_switch_table(self.tunnel)

    @property
    def ranges(self) -> tuple[str, ...]:
        """What the app may reach outside the tunnel."""
        return tuple(sorted({*self.subnets, *self.bypass}))


def kill_switch_table(tunnel: str) -> str:
    return f"containerboot_guard{suffix(tunnel)}"


def frames_table(tunnel: str) -> str:
    return f"netdev {kill_switch_table(tunnel)}"


def places(tunnel: str) -> tuple[Place, Place, Place]:
    return (
        Place("mangle", "POSTROUTING", f"CB-GUARD{suffix(tunnel)}"),
        Place("mangle", "PREROUTING", f"CB-INBOUND{suffix(tunnel)}"),
        Place("mangle", "OUTPUT", f"CB-REPLY{suffix(tunnel)}"),
    )


def nat_places(tunnel: str) -> tuple[Place, Place]:
    return Place("nat", "PREROUTING", f"CB-UDP{suffix(tunnel)}"), Place("nat", "POSTROUTING", f"CB-OWN{suffix(tunnel)}")


def tables_and_places(tunnel: str) -> dict[str, tuple[Place, ...]]:
    """Return all that the kill switch may own: each table of nftables, with the legacy chains that do its work."""
    table = kill_switch_table(tunnel)
    return {f"{table}_nat": nat_places(tunnel), table: places(tunnel)}


@lru_cache(maxsize=1)  # Each audit asks again.
def guard_rules(switch: KillSwitchRules) -> RuleGroup:
    leaving, arriving, sent = places(switch.tunnel)
    chains = {
        (Hook("filter", "postrouting", _PRIORITY), leaving): list(_for_leaving(switch)),
        (Hook("filter", "prerouting", _PRIORITY), arriving): list(_for_arriving(switch)),
        (Hook("route", "output", _PRIORITY), sent): list(_for_sent(switch)),
    }
    # With no IPv6 address but link-local ones, nothing of that family can leave.
    return as_group(switch.table, chains, needs_ipv6=6 in map(family, switch.own_addresses))


def _for_leaving(switch: KillSwitchRules) -> Iterator[Phrase]:
    if switch.has_resolver:  # Docker would ask the host's servers, from outside this network.
        yield rule(to(DOCKER_RESOLVER), _NOT_RESOLVERS, DROP)
    for passing in (leaving_by("lo"), leaving_by(switch.tunnel), _IS_DAEMONS):
        yield rule(passing, RETURN)
    if switch.free_group:
        yield rule(by_group(switch.free_group), _NOT_RESOLVERS, RETURN)
    if switch.has_resolver:  # A query that gets here has missed the resolver.
        yield from (rule(to(server), RETURN) for server in switch.dns_servers)
        yield from (rule(to_port(each, DNS_PORT), IS_SENT_HERE, _NOT_RESOLVERS, DROP) for each in PROTOCOLS)
    yield from (rule(to(each), RETURN) for each in (*switch.ranges, *ON_LINK))
    for kind in _NEIGHBOUR_DISCOVERY:
        yield rule(Phrase(f"-p ipv6-icmp -m icmp6 --icmpv6-type {kind}", f"icmpv6 type {kind}", 6), RETURN)
    yield DROP


def _for_arriving(switch: KillSwitchRules) -> Iterator[Phrase]:
    yield from (rule(to_port("tcp", port), DROP) for port in switch.closed_ports)
    yield rule(arriving_by(switch.tunnel), RETURN)
    yield rule(arriving_by("lo"), RETURN)
    yield from (rule(opening, IS_NEW, _NOTE_AS_INBOUND) for opening in _OPENINGS)
    if switch.older_ports:  # An answer to what the app sent before would make its flow look like a caller's.
        yield from (rule(coming_from(each), RETURN) for each in switch.ranges)
        yield from (rule(to_port("udp", *ports), IS_NEW, DROP) for ports in switch.older_ports)


def _for_sent(switch: KillSwitchRules) -> Iterator[Phrase]:
    if switch.free_group:  # NET_RAW is enough to mark a socket.
        yield rule(_NOT_BY_OUR_GROUPS, _IS_DAEMONS, set_mark(0, OWN_MASK))
        for mark in (RESOLVER_MARK, OWN_QUERY_MARK):
            yield rule(_NOT_BY_OUR_GROUPS, marked(mark, mark), set_mark(0, mark))
        for protocol in PROTOCOLS if switch.has_resolver else ():
            yield rule(
                to_port(protocol, DNS_PORT), by_group(switch.free_group), set_mark(OWN_QUERY_MARK, OWN_QUERY_MARK)
            )
    yield rule(_IS_INBOUND, _GO_AROUND_TUNNEL)
    for server in switch.api_servers:  # A later rule of this network may give the packet another address.
        yield rule(to(server.host), to_port("tcp", server.port), _GO_AROUND_TUNNEL)
    if switch.free_group:
        yield from (rule(to(each), RETURN) for each in TAILNET_RANGES)
        yield rule(leaving_by(sink_link(switch.tunnel)), by_group(switch.free_group), _NOT_RESOLVERS, _GO_AROUND_TUNNEL)


@lru_cache(maxsize=1)
def frame_rules(switch: KillSwitchRules) -> RuleGroup:
    """Plan the rules for frames of packet sockets, which meet no other hook. Only nftables has this one."""
    was_routed = "meta rtclassid >= 0"  # Only a packet that has a route has a class, and no sender can forge that.
    passing = [was_routed, "meta protocol arp", *(to(each).nft for each in (*switch.ranges, *ON_LINK))]
    rules = [*(f"{match} return" for match in passing), "drop"]
    return RuleGroup(
        frames_table(switch.tunnel), {Hook("filter", "egress", 0, link): rules for link in switch.links}, {4: {}}
    )
