"""Address translation for two things that an exit node would break. The switch holds without it. Every call blocks.

A UDP server that listens on every address answers from the tunnel's, and so through the exit node. A datagram from afar
is therefore given that address as its destination, and its reply is then known as one. And a socket that was connected
while there was no tunnel has the address of the container's link, which must be replaced when it takes the tunnel.
"""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import psutil

from containerboot.base import sockets
from containerboot.base.addresses import family, is_in_ranges, maybe_address
from containerboot.base.errors import Transient
from containerboot.features.kill_switch.network import udp_sockets
from containerboot.features.kill_switch.plan import KillSwitchRules, nat_places
from containerboot.features.kill_switch.routes import ANYWHERE
from containerboot.features.names.marks import DNS_PORT, LOOPBACK
from containerboot.forward.flow_table import Which, list_flows
from containerboot.forward.flows import forget_flows
from containerboot.forward.flows_plan import Flow
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.phrases import (
    MASQUERADE,
    RETURN,
    arriving_by,
    as_group,
    coming_from,
    leaving_by,
    rule,
    send_to,
    to,
    to_port,
)
from containerboot.forward.rule_group import Hook, RuleGroup

MOST_PORTS = 1000
_PRIORITY = -99  # Just after the legacy nat table.


class Redirect(NamedTuple):
    """Send the datagrams that come from afar for this address and port to `to`."""

    address: str
    port: int
    to: str


def plan_redirects(tunnel: str, daemon_pid: int) -> frozenset[Redirect]:
    links = {link: {each.address for each in addresses} for link, addresses in psutil.net_if_addrs().items()}
    sources = [source for each in ANYWHERE if (source := sockets.source_towards(each)) in links.get(tunnel, ())]
    if not sources:
        return frozenset()
    try:
        # tailscaled's own sockets are marked, and so answer from the right address.
        daemons = {each.laddr.port for each in psutil.Process(daemon_pid).net_connections("udp") if each.laddr}
    except psutil.Error:
        return frozenset()
    own = {each for link in links.keys() - {"lo", tunnel} for each in links[link] if maybe_address(each)}
    return frozenset(
        Redirect(address, port, source)
        for source in sources
        for port in sorted(set(_ports_on_every_address(family(source))) - daemons)[:MOST_PORTS]
        for address in own
        if family(address) == family(source)
    )


def _ports_on_every_address(wanted: int) -> list[int]:
    # An IPv6 socket usually takes IPv4 too.
    return [each.port for each in udp_sockets() if each.is_on_every_address and wanted in (4, each.family)]


class NatWriter:
    def __init__(self, keeper: GroupKeeper) -> None:
        self._keeper = keeper
        self._flows_follow: frozenset[Redirect] = frozenset()

    def keep(self, switch: KillSwitchRules, redirects: frozenset[Redirect]) -> None:
        """Write the rules, unless the keeper's last reading shows them."""
        keeper = self._keeper
        group = _nat_rules(switch, redirects)
        needs_write = not keeper.is_intact(group, keeper.last_reading)
        if needs_write and not keeper.write(group):
            raise Transient("something else removes their rules at once. Find what flushes the firewall")
        if needs_write or redirects != self._flows_follow:
            _forget_stale_flows(self._flows_follow, redirects)
            self._flows_follow = redirects


def _forget_stale_flows(before: frozenset[Redirect], now: frozenset[Redirect]) -> None:
    """NAT is decided at a flow's first packet, and a UDP flow may never end."""
    wanted = {(each.address, each.port) for each in now}
    touched = wanted | {(each.address, each.port) for each in before}

    def is_stale(flow: Flow) -> bool:
        place = flow.destination, flow.port
        is_translated = flow.reply_source != flow.destination
        return place in touched and is_translated != (place in wanted)

    for address in {address for address, _ in touched}:
        forget_flows(filter(is_stale, list_flows("udp", destination=address)), "udp")


@lru_cache(maxsize=1)  # Each audit asks again, and there may be thousands of rules.
def _nat_rules(switch: KillSwitchRules, redirects: frozenset[Redirect]) -> RuleGroup:
    arriving = [rule(to(each.address), to_port("udp", each.port), send_to(each.to)) for each in sorted(redirects)]
    if arriving:
        near = [arriving_by(switch.tunnel), *map(coming_from, switch.ranges)]
        arriving = [*(rule(each, RETURN) for each in near), *arriving]
    leaving = [rule(coming_from(each), leaving_by(switch.tunnel), MASQUERADE) for each in switch.own_addresses]
    inbound, outbound = nat_places(switch.tunnel)
    chains = {
        (Hook("nat", "prerouting", _PRIORITY), inbound): arriving,
        (Hook("nat", "postrouting", _PRIORITY), outbound): leaving,
    }
    return as_group(f"{switch.table}_nat", chains, needs_ipv6=False)


def forget_older_flows(switch: KillSwitchRules) -> None:
    """Have the flows that began before the rules meet them, since each keeps the addresses of its first packet."""

    def is_stale(flow: Flow) -> bool:
        return (
            flow.source == flow.reply_destination
            and flow.destination == flow.reply_source
            and not is_near(flow.destination)
        )

    is_near = cache(partial(is_in_ranges, ranges=switch.ranges))
    if switch.has_resolver:
        queries = list_flows("udp", port=DNS_PORT)
        forget_flows((flow for flow in queries if flow.reply_source not in LOOPBACK.values()), "udp")
    for address in switch.own_addresses:
        forget_flows(filter(is_stale, list_flows("udp", source=address)), "udp")
        forget_flows(filter(is_stale, list_flows("tcp", Which.UNANSWERED, source=address)), "tcp")
