"""The parts that tailscaled puts in the kernel, and which of them a reading of the firewall shows."""

import re
from enum import Enum
from typing import NamedTuple

from containerboot.base.addresses import Address
from containerboot.forward.listing import Chains
from containerboot.tailscale.tailnet import Prefs

INPUT_CHAIN = "ts-input"
_FORWARD_CHAIN = "ts-forward"
_NAT_CHAIN = "ts-postrouting"
_DAEMON_CHAINS = (INPUT_CHAIN, _FORWARD_CHAIN, _NAT_CHAIN)
_IP_VERSIONS = {"4": 4, "ip": 4, "6": 6, "ip6": 6}  # By the first word of a table's name.


class PartKind(Enum):
    """Each value is how a message names such a part."""

    RULES = "IPv{ip_version} rules in {chain}"
    JUMP = "IPv{ip_version} jump to {chain}"
    ADDRESS = "address {address}"
    ANY_ADDRESS = "tunnel address"
    ROUTES = "routes"


class Part(NamedTuple):
    kind: PartKind
    ip_version: int = 0
    chain: str = ""
    address: Address | None = None

    def __str__(self) -> str:
        return self.kind.value.format(**self._asdict())


ANY_ADDRESS = Part(PartKind.ANY_ADDRESS)
ROUTES = Part(PartKind.ROUTES)


def address_part(address: Address | None) -> Part:
    return Part(PartKind.ADDRESS, address=address)


def parts_in(chains: Chains, tunnel: str) -> set[Part]:
    """Return the parts of tailscaled's rules that are there. Their content follows its prefs, and is not judged."""
    parts = set()
    for (table, chain), rules in chains.items():
        ip_version = _ip_version_of(table)
        if ip_version is None:
            continue
        # Another tailscaled on this network fills the same chains with rules for its own tunnel.
        is_ours = chain == _NAT_CHAIN or any(tunnel in re.split(r'[ "*]', rule) for rule in rules)
        if chain in _DAEMON_CHAINS and rules and is_ours:
            parts.add(Part(PartKind.RULES, ip_version, chain))
        elif chain in ("INPUT", "FORWARD", "POSTROUTING"):
            reached = (to for to in _DAEMON_CHAINS if any(rule.endswith(to) for rule in rules))
            parts |= {Part(PartKind.JUMP, ip_version, to) for to in reached}
    return parts


def parts_for_input(chains: Chains) -> set[Part]:
    """Return the parts that let tailscaled's packets in, in each family whose INPUT chain drops any."""
    parts = set()
    for (table, chain), rules in chains.items():
        ip_version = _ip_version_of(table)
        if chain == "INPUT" and ip_version and any(re.search(r"(?i)\b(drop|reject)\b", rule) for rule in rules):
            parts |= _whole_chain(ip_version, INPUT_CHAIN)
    return parts


def parts_for_forwarding(prefs: Prefs) -> set[Part]:
    """Return the parts without which a backend's answers would not come back by this node."""
    if prefs.netfilter_mode != 2 or prefs.no_snat:
        return set()
    return _whole_chain(4, _FORWARD_CHAIN) | _whole_chain(4, _NAT_CHAIN)


def _whole_chain(ip_version: int, chain: str) -> set[Part]:
    return {Part(PartKind.JUMP, ip_version, chain), Part(PartKind.RULES, ip_version, chain)}


def _ip_version_of(table: str) -> int | None:
    return _IP_VERSIONS.get(table.partition(" ")[0])
