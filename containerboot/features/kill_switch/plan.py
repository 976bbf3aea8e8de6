"""The kill switch in the words of iptables and of nftables.

It judges each packet as it leaves, after every decision on routes and addresses, so nothing can accept one past it.
Connections that came in by another interface are marked, and their replies take the route that tailscaled's own do.
"""

from typing import NamedTuple

from containerboot.base.addresses import family
from containerboot.forward.listing import Chains
from containerboot.forward.syntax import IPTABLES, Place, suffix

GROUP = 65151  # The entrypoint, tailscaled and the CLI run with this group. Any user namespace can map it.
_OWN_MARK, _OWN_MASK = 0x80000, 0xFF0000  # tailscaled's routing rules send such packets around the tunnel.
_INBOUND = 0x10000000
# No router passes these on. Neighbour discovery and DHCP need them.
_ON_LINK = ("224.0.0.0/24", "255.255.255.255/32", "fe80::/10", "ff02::/16")


class KillSwitchRules(NamedTuple):
    tunnel: str
    table: str  # In nftables.
    ranges: tuple[str, ...]  # What the app may reach outside the tunnel.
    has_group: bool


def places(tunnel: str) -> tuple[Place, Place, Place]:
    return (
        Place("mangle", "POSTROUTING", f"CB-GUARD{suffix(tunnel)}"),
        Place("mangle", "PREROUTING", f"CB-INBOUND{suffix(tunnel)}"),
        Place("mangle", "OUTPUT", f"CB-REPLY{suffix(tunnel)}"),
    )


def iptables_chains(switch: KillSwitchRules, wanted: int) -> dict[Place, list[str]]:
    own, inbound = f"{_OWN_MARK:#x}/{_OWN_MASK:#x}", f"{_INBOUND:#x}/{_INBOUND:#x}"
    passing = ["-o lo", f"-o {switch.tunnel}", f"-m mark --mark {own}"]
    if switch.has_group:
        passing.append(f"-m owner --gid-owner {GROUP}")
    passing += [f"-d {each}" for each in (*switch.ranges, *_ON_LINK) if family(each) == wanted]
    # Conntrack also takes a TCP connection for new that it picks up midway, which may be one that the app opened.
    opening = ("-p tcp -m tcp --syn", "! -p tcp")
    leaving, arriving, replying = places(switch.tunnel)
    return {
        leaving: [*(f"{match} -j RETURN" for match in passing), "-j DROP"],
        arriving: [
            f"-i {switch.tunnel} -j RETURN",
            "-i lo -j RETURN",
            *(f"{match} -m conntrack --ctstate NEW -j CONNMARK --set-xmark {inbound}" for match in opening),
        ],
        replying: [f"-m connmark --mark {inbound} -j MARK --set-xmark {own}"],
    }


def nft_transaction(switch: KillSwitchRules) -> list[str]:
    """Return the rules as one transaction of nftables."""
    tunnel, table = f'"{switch.tunnel}"', f"inet {switch.table}"
    passing = ['oifname "lo"', f"oifname {tunnel}", f"meta mark & {_OWN_MASK:#x} == {_OWN_MARK:#x}"]
    if switch.has_group:
        passing.append(f"meta skgid {GROUP}")
    passing += [f"{'ip6' if family(each) == 6 else 'ip'} daddr {each}" for each in (*switch.ranges, *_ON_LINK)]
    opening = ("tcp flags & (fin | syn | rst | ack) == syn", "meta l4proto != tcp")
    chains = {
        ("filter", "postrouting"): [*(f"{match} return" for match in passing), "drop"],
        ("filter", "prerouting"): [
            f"iifname {tunnel} return",
            'iifname "lo" return',
            *(f"{match} ct state new ct mark set ct mark | {_INBOUND:#x}" for match in opening),
        ],
        ("route", "output"): [
            f"ct mark & {_INBOUND:#x} != 0 meta mark set meta mark & {0xFFFFFFFF ^ _OWN_MASK:#x} | {_OWN_MARK:#x}"
        ],
    }
    lines = [f"add table {table}", f"flush table {table}", f"table {table} {{"]
    for (kind, hook), listed in chains.items():
        lines += [f"  chain {hook} {{", f"    type {kind} hook {hook} priority -149; policy accept;"]
        lines += [*(f"    {rule}" for rule in listed), "  }"]
    return [*lines, "}"]


def rules_listing(switch: KillSwitchRules, backend: str) -> list[str]:
    """Return the rules as `check` prints them."""
    if backend != IPTABLES:
        return nft_transaction(switch)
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
