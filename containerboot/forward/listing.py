"""The rules as the kernel's tools print them, and what they show of our forwarding rules."""

import re
from collections.abc import Iterable

from containerboot.base.addresses import FAMILIES, family
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import (
    HOOKS,
    IPTABLES,
    NFT_DNAT_PRIORITY,
    Place,
    iptables_chain,
    iptables_rules,
    nft_rules,
    nft_table,
    place_of,
    with_nft_family,
)

# Each chain's rules, by table and name. A legacy table is "4 nat" or "6 nat", and one of nftables "ip nat".
Chains = dict[tuple[str, str], list[str]]

POLICY_DROP = "policy drop"  # It stands first in such a legacy chain, as it does in the hook line of nftables.
_DROPS = (":INPUT DROP", ":FORWARD DROP")
_LEGACY_DNAT_PRIORITY = -100


def parse_save(ip_version: int, saved: str) -> Chains:
    chains: Chains = {}
    table = ""
    for line in saved.splitlines():
        if line.startswith("-A "):
            chain, _, rule = line[3:].partition(" ")
            chains.setdefault((table, chain), []).append(rule)
        elif line.startswith(":"):
            chains[table, line[1:].partition(" ")[0]] = [POLICY_DROP] if line.startswith(_DROPS) else []
        elif line.startswith("*"):
            table = f"{ip_version} {line[1:]}"
    return chains


def parse_nft(listed: str) -> Chains:
    """Parse `nft list ruleset`. The first line of a base chain is its hook."""
    chains: Chains = {}
    table = ""
    rules = []
    for line in listed.splitlines():
        if line.startswith("\t\t"):
            rules.append(line.strip())
        elif line.startswith("table "):
            table = " ".join(line.split()[1:3])
            rules = []
        elif line.startswith("\tchain "):
            rules = chains[table, line.split()[1]] = []
        else:
            rules = []
    return chains


def owned_chains(chains: Chains, backend: str, table: str, places: Iterable[Place]) -> Chains:
    """Return the chains of this nftables table, or these legacy chains."""
    if backend == IPTABLES:
        names = {place.chain for place in places}
        return {key: rules for key, rules in chains.items() if key[1] in names}
    return {key: rules for key, rules in chains.items() if key[0] == with_nft_family(table)}


def our_chains(chains: Chains, backend: str, tunnel: str) -> Chains:
    return owned_chains(chains, backend, nft_table(tunnel), [place_of(hook, tunnel) for hook in HOOKS])


def is_in_place(chains: Chains, backend: str, rules: Ruleset) -> bool:
    """Return whether our chains come first and have the planned backends. Rules do not read back as written."""
    if backend != IPTABLES:
        found = {hook: chains.get((f"inet {nft_table(rules.tunnel)}", hook.lower()), [])[1:] for hook in HOOKS}
        return _is_like(found, nft_rules(rules), [rule.to for rule in rules.forwards])
    for ip_version in FAMILIES:
        wanted = iptables_rules(rules, ip_version)
        found = {}
        for hook, table in HOOKS.items():
            chain = iptables_chain(hook, rules.tunnel)
            found[hook] = chains.get((f"{ip_version} {table}", chain), [])
            if wanted[hook] and not leads_first_to(chain, chains.get((f"{ip_version} {table}", hook), [])):
                return False
        if not _is_like(found, wanted, [rule.to for rule in rules.forwards if family(rule.to) == ip_version]):
            return False
    return True


def _is_like(found: dict[str, list[str]], wanted: dict[str, list[str]], backends: list[str]) -> bool:
    if any(len(found[hook]) != len(wanted[hook]) for hook in HOOKS):
        return False
    endings = (rule.rpartition(" ")[2] for rule in found["PREROUTING"][len(found["PREROUTING"]) - len(backends) :])
    return all(
        ending == to or ending.startswith((f"{to}:", f"[{to}]")) for ending, to in zip(endings, backends, strict=True)
    )


def leads_first_to(chain: str, rules: list[str]) -> bool:
    """Return whether one jump leads to `chain`, behind only rules that do no harm."""
    jump = f"-j {chain}"
    return rules.count(jump) == 1 and all(map(_is_harmless, rules[: rules.index(jump)]))


def _is_harmless(rule: str) -> bool:
    """Return whether the rule is tailscaled's or a second node's. tailscaled also puts rules on marks first."""
    return rule.startswith(("-j ts-", "-j CB-", POLICY_DROP)) or "-j CONNMARK " in rule


def tables_ahead(chains: Chains, backend: str, rules: Ruleset) -> set[str]:
    """Return the nftables tables that translate our traffic before we see it. We cannot go ahead of those."""
    ours = _LEGACY_DNAT_PRIORITY if backend == IPTABLES else NFT_DNAT_PRIORITY
    hooks = {
        key
        for key, listed in chains.items()
        if listed
        and (hook := re.match(r"type nat hook prerouting priority (-?\d+)", listed[0]))
        and int(hook[1]) <= ours
        and not key[0].startswith("inet containerboot")
    }
    if not (hooks and rules.forwards):
        return set()
    tables = {table for table, _ in hooks}
    addresses = {rule.destination for rule in rules.forwards if rule.destination}
    ports = {str(rule.port) for rule in rules.forwards if rule.port}

    def takes_ours(rule: str, *, sees_all: bool) -> bool:
        matches, *verdict = re.split(r"\b(?:dnat|redirect)\b", rule, maxsplit=1)
        words = set(matches.replace(",", " ").split())
        if not verdict or "daddr" in words:
            return bool(verdict and words & addresses)
        return sees_all and ("dport" not in words or bool(words & ports))

    return {
        key[0]
        for key, listed in chains.items()
        if key[0] in tables and any(takes_ours(rule, sees_all=key in hooks) for rule in listed)
    }
