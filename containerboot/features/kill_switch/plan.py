"""The kill switch's first layer, in the syntax of iptables and of nftables.

It judges each packet as it leaves, after every decision on routes and addresses, so nothing can accept one past it.
Replies to what came in by another interface get tailscaled's mark, and so the route of its own packets. So does what
our own group sends while the tunnel is down.
"""

import os
from binascii import crc32
from functools import lru_cache
from typing import NamedTuple

from containerboot.base.addresses import FAMILIES, family
from containerboot.forward.rule_group import Hook, RuleGroup
from containerboot.forward.syntax import Place, nft_family, suffix
from containerboot.settings.model import DEFAULT_TUNNEL

GROUP = 65151  # The entrypoint, tailscaled and the CLI run with this group. Any user namespace can map it.
# tailscaled's routing rules send such packets around the tunnel.
OWN_MARK = 0x80000
OWN_MASK = 0xFF0000
_INBOUND = 0x10000000
_PRIORITY = -149  # Just after the legacy mangle table.
# No router passes these on. Neighbour discovery and DHCP need them.
ON_LINK = ("224.0.0.0/24", "255.255.255.255/32", "fe80::/10", "ff02::/16")
_NEIGHBOUR_DISCOVERY = (135, 136)  # A router may ask from any of its addresses.


class KillSwitchRules(NamedTuple):
    tunnel: str
    subnets: tuple[str, ...]  # The container's own, and the API server.
    bypass: tuple[str, ...]
    has_group: bool
    name_servers: tuple[str, ...] = ()  # Those that our own group must reach outside the tunnel, and the app must not.

    @property
    def table(self) -> str:
        return kill_switch_table(self.tunnel)

    @property
    def ranges(self) -> tuple[str, ...]:
        """What the app may reach outside the tunnel."""
        return tuple(sorted({*self.subnets, *self.bypass}))


def kill_switch_table(tunnel: str) -> str:
    return "containerboot_guard" if tunnel == DEFAULT_TUNNEL else f"containerboot_guard-{tunnel}"


def sink_link(tunnel: str) -> str:
    """Name the link that leads nowhere. A link's name has 15 characters at most."""
    return "cb-closed" if tunnel == DEFAULT_TUNNEL else f"cb-{crc32(os.fsencode(tunnel)):08x}"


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
    legacy = {each: _iptables_chains(switch, each) for each in FAMILIES}
    # With no IPv6 address but link-local ones, nothing of that family can leave.
    needs_ipv6 = any(family(subnet) == 6 for subnet in switch.ranges)
    return RuleGroup(switch.table, _nft_chains(switch), legacy, needs_ipv6)


def _iptables_chains(switch: KillSwitchRules, wanted: int) -> dict[Place, list[str]]:
    own = f"{OWN_MARK:#x}/{OWN_MASK:#x}"
    inbound = f"{_INBOUND:#x}/{_INBOUND:#x}"
    passing = ["-o lo", f"-o {switch.tunnel}", f"-m mark --mark {own}"]
    if switch.has_group:
        passing.append(f"-m owner --gid-owner {GROUP}")
    passing += [f"-d {each}" for each in (*switch.ranges, *ON_LINK) if family(each) == wanted]
    passing += [f"-p ipv6-icmp -m icmp6 --icmpv6-type {kind}" for kind in _NEIGHBOUR_DISCOVERY if wanted == 6]
    # Conntrack also takes a TCP connection for new that it picks up midway, which may be one that the app opened.
    opening = ("-p tcp -m tcp --syn", "! -p tcp")
    ours = [f"-o {sink_link(switch.tunnel)}"]
    ours += [
        f"-d {each} -p {p} -m {p} --dport 53"
        for each in switch.name_servers
        if family(each) == wanted
        for p in ("udp", "tcp")
    ]
    leaving, arriving, replying = places(switch.tunnel)
    return {
        leaving: [*(f"{match} -j RETURN" for match in passing), "-j DROP"],
        arriving: [
            f"-i {switch.tunnel} -j RETURN",
            "-i lo -j RETURN",
            *(f"{match} -m conntrack --ctstate NEW -j CONNMARK --set-xmark {inbound}" for match in opening),
        ],
        replying: [
            f"-m connmark --mark {inbound} -j MARK --set-xmark {own}",
            *(f"{match} -m owner --gid-owner {GROUP} -j MARK --set-xmark {own}" for match in ours if switch.has_group),
        ],
    }


def _nft_chains(switch: KillSwitchRules) -> dict[Hook, list[str]]:
    tunnel = f'"{switch.tunnel}"'
    passing = ['oifname "lo"', f"oifname {tunnel}", f"meta mark & {OWN_MASK:#x} == {OWN_MARK:#x}"]
    if switch.has_group:
        passing.append(f"meta skgid {GROUP}")
    passing += [f"{nft_family(each)} daddr {each}" for each in (*switch.ranges, *ON_LINK)]
    passing += [f"icmpv6 type {kind}" for kind in _NEIGHBOUR_DISCOVERY]
    opening = ("tcp flags & (fin | syn | rst | ack) == syn", "meta l4proto != tcp")
    ours = [f'oifname "{sink_link(switch.tunnel)}"']
    ours += [f"{nft_family(each)} daddr {each} {p} dport 53" for each in switch.name_servers for p in ("udp", "tcp")]
    mark = f"meta mark set meta mark & {0xFFFFFFFF ^ OWN_MASK:#x} | {OWN_MARK:#x}"
    return {
        Hook("filter", "postrouting", _PRIORITY): [*(f"{match} return" for match in passing), "drop"],
        Hook("filter", "prerouting", _PRIORITY): [
            f"iifname {tunnel} return",
            'iifname "lo" return',
            *(f"{match} ct state new ct mark set ct mark | {_INBOUND:#x}" for match in opening),
        ],
        Hook("route", "output", _PRIORITY): [
            f"ct mark & {_INBOUND:#x} != 0 {mark}",
            *(f"{match} meta skgid {GROUP} {mark}" for match in ours if switch.has_group),
        ],
    }
