"""Address translation for two things that an exit node would break. The switch holds without it. Every call blocks.

A UDP server that listens on every address answers from the tunnel's, and so through the exit node. A datagram from afar
is therefore given that address as its destination, and its reply is then known as one. Likewise our own DNS queries
get the tunnel's address, which must be replaced when they go around the tunnel.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from containerboot.base import programs, sockets
from containerboot.base.addresses import FAMILIES, family, maybe_address
from containerboot.features.kill_switch.plan import (
    OWN_MARK,
    OWN_MASK,
    KillSwitchRules,
    nat_places,
    nft_family,
    nft_transaction,
)
from containerboot.features.kill_switch.routes import ANYWHERE
from containerboot.forward.flows import forget_flows_if
from containerboot.forward.flows_plan import Flow
from containerboot.forward.listing import Chains
from containerboot.forward.netfilter import Iptables, Nftables

MOST_PORTS = 1000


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
    def __init__(self, backend: Iptables | Nftables) -> None:
        self._backend = backend
        self._written: tuple[KillSwitchRules, frozenset[Redirect]] | None = None
        self._rule_count = 0

    def keep(self, switch: KillSwitchRules, redirects: frozenset[Redirect], found: Chains) -> None:
        """Write the rules if they have changed, or if `found`, a reading of the firewall, has lost some."""
        count = _count_rules(found, switch)
        if count == self._rule_count and (
            self._written == (switch, redirects) or not (count or redirects or switch.name_servers)
        ):
            return
        before, self._written = self._written, (switch, redirects)  # A kernel without NAT is not asked again and again.
        try:
            self._write(switch, sorted(redirects))
        finally:
            self._rule_count = _count_rules(self._backend.read(), switch)
        wanted = {(each.address, each.port): each.to for each in redirects}
        touched = wanted.keys() | {(each.address, each.port) for each in (before[1] if before else ())}

        def is_stale(flow: Flow) -> bool:
            place = flow.destination, flow.port
            is_translated = flow.reply_source != flow.destination
            return place in touched and is_translated != (place in wanted)

        if touched:
            forget_flows_if(is_stale)  # NAT is decided at a flow's first packet, and a UDP flow may never end.

    def _write(self, switch: KillSwitchRules, redirects: list[Redirect]) -> None:
        if isinstance(self._backend, Nftables):
            near = [f'iifname "{switch.tunnel}"', *(f"{nft_family(each)} saddr {each}" for each in switch.ranges)]
            arriving = [
                f"{nft_family(to)} daddr {address} udp dport {port} dnat {nft_family(to)} to {to}"
                for address, port, to in redirects
            ]
            marked = f"meta mark & {OWN_MASK:#x} == {OWN_MARK:#x}"
            chains = {
                ("nat", "prerouting"): arriving and [*(f"{match} return" for match in near), *arriving],
                ("nat", "postrouting"): [
                    f"{nft_family(each)} daddr {each} {marked} masquerade" for each in switch.name_servers
                ],
            }
            programs.run(["nft", "-f", "-"], "\n".join(nft_transaction(f"{switch.table}_nat", chains, -99)) + "\n")
            return
        inbound, outbound = nat_places(switch.tunnel)
        for wanted in FAMILIES:
            near = [f"-i {switch.tunnel}", *(f"-s {each}" for each in switch.ranges if family(each) == wanted)]
            arriving = [
                f"-d {address} -p udp -m udp --dport {port} -j DNAT --to-destination {to}"
                for address, port, to in redirects
                if family(to) == wanted
            ]
            marked = f"-m mark --mark {OWN_MARK:#x}/{OWN_MASK:#x}"
            leaving = [f"-d {each} {marked} -j MASQUERADE" for each in switch.name_servers if family(each) == wanted]
            self._backend.own_chains(
                wanted,
                {inbound: arriving and [*(f"{match} -j RETURN" for match in near), *arriving], outbound: leaving},
            )


def _count_rules(chains: Chains, switch: KillSwitchRules) -> int:
    """Count our rules of translation, with the jumps to them."""
    names = {place.chain for place in nat_places(switch.tunnel)}
    return sum(
        table == f"inet {switch.table}_nat" or chain in names or rule.removeprefix("-j ") in names
        for (table, chain), rules in chains.items()
        for rule in rules
        if not rule.startswith("type ")
    )
