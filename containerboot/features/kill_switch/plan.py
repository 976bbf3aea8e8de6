"""The kill switch's first layer, in the words of iptables and of nftables.

It judges each packet as it leaves, after every decision on routes and addresses, so nothing can accept one past it.
Replies to what came in by another interface get tailscaled's mark, and so the route of its own packets. So does what
our own group sends while the tunnel is down.
"""

import os
from binascii import crc32
from collections.abc import Iterable
from typing import NamedTuple

from containerboot.base.addresses import family
from containerboot.forward.listing import Chains
from containerboot.forward.syntax import IPTABLES, Place, suffix
from containerboot.settings.model import DEFAULT_TUNNEL

GROUP = 65151  # The entrypoint, tailscaled and the CLI run with this group. Any user namespace can map it.
OWN_MARK, OWN_MASK = 0x80000, 0xFF0000  # tailscaled's routing rules send such packets around the tunnel.
_INBOUND = 0x10000000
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


def iptables_chains(switch: KillSwitchRules, wanted: int) -> dict[Place, list[str]]:
    own, inbound = f"{OWN_MARK:#x}/{OWN_MASK:#x}", f"{_INBOUND:#x}/{_INBOUND:#x}"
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


def nft_chains(switch: KillSwitchRules) -> dict[tuple[str, str], list[str]]:
    """Return the rules of each chain, by its type and its hook."""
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
        ("filter", "postrouting"): [*(f"{match} return" for match in passing), "drop"],
        ("filter", "prerouting"): [
            f"iifname {tunnel} return",
            'iifname "lo" return',
            *(f"{match} ct state new ct mark set ct mark | {_INBOUND:#x}" for match in opening),
        ],
        ("route", "output"): [
            f"ct mark & {_INBOUND:#x} != 0 {mark}",
            *(f"{match} meta skgid {GROUP} {mark}" for match in ours if switch.has_group),
        ],
    }


def nft_family(address: str) -> str:
    return "ip6" if family(address) == 6 else "ip"


def nft_transaction(table: str, chains: dict[tuple[str, str], list[str]], priority: int = -149) -> list[str]:
    """Return the lines that replace a table's rules in one step."""
    lines = [f"add table inet {table}", f"flush table inet {table}", f"table inet {table} {{"]
    for (kind, hook), listed in chains.items():
        lines += [f"  chain {hook} {{", f"    type {kind} hook {hook} priority {priority}; policy accept;"]
        lines += [*(f"    {rule}" for rule in listed), "  }"]
    return [*lines, "}"]


def rules_listing(switch: KillSwitchRules, backend: str) -> list[str]:
    """Return the rules as `check` prints them."""
    if backend != IPTABLES:
        return nft_transaction(switch.table, nft_chains(switch))
    return [
        f"{program} -t {place.table} -A {place.chain} {rule}"
        for each, program in ((4, "iptables"), (6, "ip6tables"))
        for place, listed in iptables_chains(switch, each).items()
        for rule in listed
    ]


def as_found(chains: Chains, switch: KillSwitchRules) -> dict[tuple[str, str], object]:
    """Return what an audit compares: our chains, the jumps to them, and whether the first rule is still our jump."""
    found: dict[tuple[str, str], object] = {
        key: rules for key, rules in chains.items() if key[0] == f"inet {switch.table}"
    }
    for table in ("4 mangle", "6 mangle"):
        for place in places(switch.tunnel):
            found[table, place.chain] = chains.get((table, place.chain))
            rules = chains.get((table, place.hook), [])
            if place.hook == "POSTROUTING":
                rules = [rule for rule in rules if rule == f"-j {place.chain}" or not rule.startswith("-j CB-")][:1]
            found[table, place.hook] = f"-j {place.chain}" in rules
    return found


def is_as_planned(chains: Chains, switch: KillSwitchRules, families: Iterable[int] | None) -> bool:
    """Return whether a reading has as many rules as the plan, in nftables or else in these families' legacy tables.

    Rules do not read back as they were written, so only a reading that passes this can be the baseline of audits.
    """
    if families is None:
        planned = nft_chains(switch).items()
        return all(
            len(chains.get((f"inet {switch.table}", hook), ())) == 1 + len(rules) for (_, hook), rules in planned
        )
    found = as_found(chains, switch)
    return all(
        found[f"{each} mangle", place.hook] and len(chains.get((f"{each} mangle", place.chain), ())) == len(rules)
        for each in families
        for place, rules in iptables_chains(switch, each).items()
    )
