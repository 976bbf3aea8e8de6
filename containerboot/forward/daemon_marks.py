"""What a reading of the firewall shows of tailscaled's own rules. A mark is the name of one part of them."""

import re
from collections.abc import Iterator

from containerboot.forward.listing import Chains
from containerboot.tailscale.tailnet import Prefs

_FAMILIES = {"4": 4, "ip": 4, "6": 6, "ip6": 6}
_DAEMON_CHAINS = ("ts-input", "ts-forward", "ts-postrouting")


def daemon_rule_marks(chains: Chains, tunnel: str) -> set[str]:
    """Name the parts of tailscaled's rules that are there. Their content follows its prefs, and is not judged."""
    marks = set()
    for (table, chain), rules in chains.items():
        if (each := _FAMILIES.get(table.partition(" ")[0])) is None:
            continue
        # Another tailscaled on this network fills the same chains with rules for its own tunnel.
        is_ours = chain == "ts-postrouting" or any(tunnel in re.split(r'[ "*]', rule) for rule in rules)
        if chain in _DAEMON_CHAINS and rules and is_ours:
            marks.add(f"IPv{each} rules in {chain}")
        elif chain in ("INPUT", "FORWARD", "POSTROUTING"):
            marks |= {f"IPv{each} jump to {to}" for to in _DAEMON_CHAINS if any(rule.endswith(to) for rule in rules)}
    return marks


def marks_for_input(chains: Chains) -> set[str]:
    """Name the parts of tailscaled's rules that let its packets in, in each family whose INPUT chain drops any."""
    guarded = {
        each
        for (table, chain), rules in chains.items()
        if chain == "INPUT" and (each := _FAMILIES.get(table.partition(" ")[0]))
        if any(re.search(r"\b(drop|reject)\b", rule, re.IGNORECASE) for rule in rules)
    }
    return {f"IPv{each} {part} ts-input" for each in guarded for part in ("jump to", "rules in")}


def marks_for_forwarding(prefs: Prefs) -> Iterator[str]:
    """Name the parts of tailscaled's rules without which a backend's answers would not come back by this node."""
    if prefs.netfilter_mode == 2 and not prefs.no_snat:
        for chain in ("ts-forward", "ts-postrouting"):
            yield from (f"IPv4 jump to {chain}", f"IPv4 rules in {chain}")
