"""The routing rules that keep the container's own traffic out of accepted routes."""

import ipaddress
from collections.abc import Iterable
from typing import NamedTuple

from containerboot.base.addresses import EXIT_ROUTES, FAMILIES, TAILNET_RANGES, Address, family, host_prefix

TAILSCALE_TABLE = 52
MAIN_TABLE = 254
# tailscaled's rules for its own packets end at 5250, and its table is consulted at 5270.
PRIORITIES = _TAILNET, _REPLIES, _FORWARDED, _SERVERS, _NARROWER, _OWN_RANGES = range(5260, 5266)
MOST_ADVERTISED = 32  # The kernel tries the rules in turn, and an app connector advertises thousands of addresses.


class Rule(NamedTuple):
    priority: int
    ip_version: int
    table: int
    link: str = ""  # That the packet came by. "lo" means that it was made here.
    source: str = ""
    destination: str = ""
    longer_than: int = -1  # Only a route with a longer prefix counts.


class Surroundings(NamedTuple):
    addresses: tuple[Address, ...]  # The container's, outside the tunnel.
    subnets: tuple[str, ...]
    servers: tuple[Address, ...]  # The cluster's API server and DNS server.


def plan_rules(tunnel: str, around: Surroundings, advertised: Iterable[str], *, forwards_to_cluster: bool) -> set[Rule]:
    """`forwards_to_cluster` means that what comes out of the tunnel is never meant for another peer's subnet."""
    offered = sorted((route for route in advertised if route not in EXIT_ROUTES), key=_prefix_length)[:MOST_ADVERTISED]
    rules = {Rule(_TAILNET, family(each), TAILSCALE_TABLE, destination=each) for each in TAILNET_RANGES}
    for address in around.addresses:
        # An address that we advertise is also asked for through the tunnel, by other sites.
        if not any(ipaddress.ip_address(address) in ipaddress.ip_network(route) for route in offered):
            rules.add(Rule(_REPLIES, family(address), MAIN_TABLE, "lo", source=host_prefix(address)))
    if forwards_to_cluster:
        rules |= {Rule(_FORWARDED, ip_version, MAIN_TABLE, tunnel) for ip_version in FAMILIES}
    rules |= {Rule(_SERVERS, family(each), MAIN_TABLE, "lo", destination=host_prefix(each)) for each in around.servers}
    for own in (*around.subnets, *offered):
        for link in ("lo", tunnel):
            # As in any routing table, the narrower of two routes wins.
            rules.add(Rule(_NARROWER, family(own), TAILSCALE_TABLE, link, "", own, _prefix_length(own)))
            rules.add(Rule(_OWN_RANGES, family(own), MAIN_TABLE, link, "", own))
    return rules


def _prefix_length(route: str) -> int:
    return int(route.partition("/")[2])
