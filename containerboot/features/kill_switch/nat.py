"""Address translation for two things that an exit node would break. The switch holds without it. Every call blocks.

A UDP server that listens on every address answers from the tunnel's, and so through the exit node. A datagram from afar
is therefore given that address as its destination, and its reply is then known as one. Likewise our own DNS queries
get the tunnel's address, which must be replaced when they go around the tunnel.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import psutil

from containerboot.base import sockets
from containerboot.base.addresses import FAMILIES, family, maybe_address
from containerboot.base.errors import Transient
from containerboot.features.kill_switch.plan import OWN_MARK, OWN_MASK, KillSwitchRules, nat_places
from containerboot.features.kill_switch.routes import ANYWHERE
from containerboot.forward.flows import forget_flows_if
from containerboot.forward.flows_plan import Flow
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, nft_family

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
        Redirect(address, port, to)
        for to in sources
        for port in sorted(set(_ports_on_every_address(family(to))) - daemons)[:MOST_PORTS]
        for address in own
        if family(address) == family(to)
    )


def _ports_on_every_address(wanted: int) -> Iterator[int]:
    for name in ("udp6", "udp") if wanted == 4 else ("udp6",):  # An IPv6 socket usually takes IPv4 too.
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            bound = (line.split()[1].partition(":") for line in table)
            yield from (int(port, 16) for address, _, port in bound if port and not address.strip("0"))


class NatWriter:
    def __init__(self, keeper: GroupKeeper) -> None:
        self._keeper = keeper
        self._flows_follow: frozenset[Redirect] = frozenset()

    def keep(self, switch: KillSwitchRules, redirects: frozenset[Redirect]) -> None:
        """Write the rules, unless the keeper's last reading shows them."""
        keeper = self._keeper
        group = _nat_rules(switch, redirects)
        if group.is_empty and not group.chains_in(keeper.last_reading, keeper.backend.name):
            needs_write = False  # So a kernel without NAT is not asked for it.
        else:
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

    if touched:
        forget_flows_if(is_stale)


@lru_cache(maxsize=1)  # Each audit asks again, and there may be thousands of rules.
def _nat_rules(switch: KillSwitchRules, redirects: frozenset[Redirect]) -> RuleGroup:
    in_order = sorted(redirects)
    legacy = {each: _iptables_chains(switch, in_order, each) for each in FAMILIES}
    return RuleGroup(f"{switch.table}_nat", _nft_chains(switch, in_order), legacy)


def _nft_chains(switch: KillSwitchRules, redirects: list[Redirect]) -> dict[Hook, list[str]]:
    near = [f'iifname "{switch.tunnel}"', *(f"{nft_family(each)} saddr {each}" for each in switch.ranges)]
    arriving = [
        f"{nft_family(to)} daddr {address} udp dport {port} dnat {nft_family(to)} to {to}"
        for address, port, to in redirects
    ]
    if arriving:
        arriving = [f"{match} return" for match in near] + arriving
    marked = f"meta mark & {OWN_MASK:#x} == {OWN_MARK:#x}"
    leaving = [f"{nft_family(each)} daddr {each} {marked} masquerade" for each in switch.name_servers]
    return {Hook("nat", "prerouting", _PRIORITY): arriving, Hook("nat", "postrouting", _PRIORITY): leaving}


def _iptables_chains(switch: KillSwitchRules, redirects: list[Redirect], wanted: int) -> dict[Place, list[str]]:
    near = [f"-i {switch.tunnel}", *(f"-s {each}" for each in switch.ranges if family(each) == wanted)]
    arriving = [
        f"-d {address} -p udp -m udp --dport {port} -j DNAT --to-destination {to}"
        for address, port, to in redirects
        if family(to) == wanted
    ]
    if arriving:
        arriving = [f"{match} -j RETURN" for match in near] + arriving
    marked = f"-m mark --mark {OWN_MARK:#x}/{OWN_MASK:#x}"
    leaving = [f"-d {each} {marked} -j MASQUERADE" for each in switch.name_servers if family(each) == wanted]
    inbound, outbound = nat_places(switch.tunnel)
    return {inbound: arriving, outbound: leaving}
