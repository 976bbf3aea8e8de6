"""Our rules into the kernel, through iptables-legacy or nftables. Every call blocks.

We own whole chains, replace them whole, and touch no other rule.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from containerboot.base import programs, sysctls
from containerboot.base.addresses import FAMILIES, family
from containerboot.base.errors import Refused, Shortage, Transient
from containerboot.forward.listing import Chains, parse_nft, parse_save
from containerboot.forward.nft_query import nft_generation, nft_is_unused
from containerboot.forward.rule_group import RuleGroup
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import (
    HOOKS,
    IPTABLES,
    NFTABLES,
    Place,
    iptables_chain,
    iptables_rules,
    nft_script,
    nft_table,
    place_of,
    with_nft_family,
)
from containerboot.settings.model import Settings

_IPTABLES = {4: "iptables-legacy", 6: "ip6tables-legacy"}


class Locked(Transient):
    """Another program holds the legacy tables' lock, which says nothing of whether they work."""


class Backend(Protocol):
    name: str

    def probe(self) -> bool:
        """Return whether the backend holds anyone's rules. Raises Transient if it does not work here."""

    def has_ipv6_nat(self) -> bool: ...

    def replace(self, rules: Ruleset, *, afresh: bool) -> set[int]:
        """Write the rules, and return the families whose counters start again. `afresh` distrusts our last write."""

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        """Return the packet counts of each family's forwards, in the Ruleset's order."""

    def read(self) -> Chains:
        """Return every rule in this backend, ours and others'."""

    def write(self, group: RuleGroup) -> list[int]:
        """Replace a group's rules, and return the families that now have them."""

    def remove(self, table: str, places: Iterable[Place]) -> bool:
        """Remove this nftables table or these legacy chains, and return whether they were there.

        A backend that does not work holds nothing of ours, so Transient means that the rules are still there.
        """


def _placed(by_hook: Mapping[str, list[str]], tunnel: str) -> dict[Place, list[str]]:
    return {place_of(hook, tunnel): listed for hook, listed in by_hook.items()}


def _run_restore(ip_version: int, script: str, *options: str) -> None:
    try:
        programs.run([f"{_IPTABLES[ip_version]}-restore", *options], script)
    except programs.Failed as error:
        if error.status == 4 and "holding" in error.said:
            raise Locked(str(error)) from None
        raise


class Iptables:
    name = IPTABLES

    def __init__(self) -> None:
        self._written: dict[int, dict[str, list[str]]] = {}

    def probe(self) -> bool:
        self._rehearse(4)
        return any(self._read(4, is_needed=True).values())

    def has_ipv6_nat(self) -> bool:
        try:
            self._rehearse(6)
        except Locked:
            raise
        except Transient:
            return False
        return True

    def replace(self, rules: Ruleset, *, afresh: bool) -> set[int]:
        rewritten = set()
        for ip_version in FAMILIES:
            wanted = iptables_rules(rules, ip_version)
            before = None if afresh else self._written.get(ip_version)
            if before and all(bool(before[hook]) == bool(wanted[hook]) for hook in HOOKS):
                # The same chains and jumps as before, so there is no need to read the kernel.
                changed = {hook: listed for hook, listed in wanted.items() if listed != before[hook]}
                self._restore(ip_version, _placed(changed, rules.tunnel), None)
            else:
                changed = wanted
                self._replace_chains(ip_version, _placed(wanted, rules.tunnel))
            self._written[ip_version] = wanted
            if "PREROUTING" in changed:
                rewritten.add(ip_version)
        return rewritten

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        pattern = rf"(?m)^\[(\d+):\d+\] -A {re.escape(iptables_chain('PREROUTING', tunnel))} .*-j DNAT "
        return {
            ip_version: [
                *map(int, re.findall(pattern, programs.run([f"{_IPTABLES[ip_version]}-save", "-c", "-t", "nat"])))
            ]
            for ip_version, written in self._written.items()
            if written["PREROUTING"]
        }

    def read(self) -> Chains:
        return self._read(4, is_needed=True) | self._read(6, is_needed=any(self._written.get(6, {}).values()))

    def read_if_possible(self) -> Chains:
        return self._read(4, is_needed=False) | self._read(6, is_needed=False)

    def write(self, group: RuleGroup) -> list[int]:
        self._replace_chains(4, group.legacy[4])
        try:
            self._replace_chains(6, group.legacy[6])
        except Transient as error:
            if group.needs_ipv6 or isinstance(error, Locked | Shortage):
                raise
            return [4]  # A kernel may lack the IPv6 tables.
        return [4, 6]

    def remove(self, table: str, places: Iterable[Place]) -> bool:
        emptied: dict[Place, list[str]] = {place: [] for place in places}
        removed = [self._replace_chains(ip_version, emptied) for ip_version in FAMILIES]
        return any(removed)

    def _rehearse(self, ip_version: int) -> None:
        """Open each table that we or tailscaled need, and commit nothing."""
        script = "".join(f"*{table}\nCOMMIT\n" for table in ("filter", "mangle", "nat"))
        _run_restore(ip_version, script, "--test", "--noflush", "-w", "1")

    def _read(self, ip_version: int, *, is_needed: bool) -> Chains:
        """Read every table that is in use. Naming none keeps the kernel from loading one that nobody needs."""
        try:
            return parse_save(ip_version, programs.run([f"{_IPTABLES[ip_version]}-save"]))
        except Transient:
            if is_needed:
                raise
            return {}  # A family that does not work holds nothing of ours.

    def _replace_chains(self, ip_version: int, wanted: Mapping[Place, list[str]]) -> bool:
        """Give each chain these rules and one jump, or remove it if it has none. Return whether any was written."""
        found = self._read(ip_version, is_needed=any(wanted.values()))
        changed = {}
        jumps = {}
        for place, listed in wanted.items():
            table = f"{ip_version} {place.table}"
            if listed or (table, place.chain) in found:
                changed[place] = listed
                jumps[place] = found.get((table, place.hook), []).count(f"-j {place.chain}")
        self._restore(ip_version, changed, jumps)
        return bool(changed)

    def _restore(self, ip_version: int, changed: Mapping[Place, list[str]], jumps: Mapping[Place, int] | None) -> None:
        """Commit each table in one step. If `jumps` says how many jumps there are, leave one, ahead of other rules."""
        tables: dict[str, list[str]] = {}
        for place, listed in changed.items():
            table, hook, chain = place
            lines = tables.setdefault(table, [])
            lines += [f":{chain} - [0:0]", *(f"-A {chain} {rule}" for rule in listed)]
            if jumps is not None:
                lines += [f"-D {hook} -j {chain}"] * jumps[place]
                lines.append(f"-I {hook} -j {chain}" if listed else f"-X {chain}")
        if tables:
            script = "".join("\n".join((f"*{table}", *lines, "COMMIT\n")) for table, lines in tables.items())
            _run_restore(ip_version, script, "--noflush", "-w", "10")


class Nftables:
    name = NFTABLES

    def __init__(self) -> None:
        self._last: tuple[bytes, Chains] | None = None

    def probe(self) -> bool:
        return any(not rule.startswith("type ") for rules in self._list().values() for rule in rules)

    def has_ipv6_nat(self) -> bool:
        return True

    def replace(self, rules: Ruleset, *, afresh: bool) -> set[int]:
        programs.run(["nft", "-f", "-"], "\n".join(nft_script(rules)) + "\n")
        return set(FAMILIES)

    def read(self) -> Chains:
        generation = nft_generation()
        if not (generation and self._last and self._last[0] == generation):
            self._last = generation, {} if nft_is_unused() else self._list()
        return self._last[1]

    def _list(self) -> Chains:
        return parse_nft(programs.run(["nft", "--stateless", "--terse", "--numeric-priority", "list", "ruleset"]))

    def write(self, group: RuleGroup) -> list[int]:
        programs.run(["nft", "-f", "-"], "\n".join(group.nft_script()) + "\n")
        return list(FAMILIES)

    def remove(self, table: str, places: Iterable[Place]) -> bool:
        try:
            found = any(name == with_nft_family(table) for name, _ in self.read())
        except Transient:
            return False
        if found:
            programs.run(["nft", "delete", "table", *with_nft_family(table).split()])
        return found

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        listed = programs.run(["nft", "list", "table", "inet", nft_table(tunnel)])
        pattern = r"counter packets (\d+) bytes \d+ dnat {} "
        return {
            ip_version: [*map(int, re.findall(pattern.format(ip), listed))]
            for ip_version, ip in ((4, "ip"), (6, "ip6"))
        }


class Firewall(NamedTuple):
    backend: Backend
    other: Backend
    why: str
    nat_families: frozenset[int]


def choose_firewall(settings: Settings) -> Firewall:
    """Choose the backend. Raises Locked while the legacy tables cannot be tried, since a guess could be wrong."""
    backend, other, why = _choose(settings.firewall_mode)
    no_ipv6 = sysctls.why_no_ipv6()
    if not no_ipv6 and settings.has_rules and not backend.has_ipv6_nat():
        if settings.firewall_mode != backend.name and _probe(other) is not None:
            backend, other, why = other, backend, "the legacy tables have no IPv6 NAT here"
        else:
            no_ipv6 = "ip6tables has no nat table here (the kernel module is ip6table_nat)"
    fixed = {
        "TS_DEST_IP": settings.dest_ip,
        "TS_TAILNET_TARGET_IP": settings.target_ip,
        "POD_IP": settings.cluster_traffic_ip,
    }
    for name, address in fixed.items():
        if address and family(address) == 6 and no_ipv6:
            raise Refused(f"{name}={address} is IPv6, but {no_ipv6}. Turn IPv6 on, or give an IPv4 address.")
    return Firewall(backend, other, why, frozenset({4} if no_ipv6 else {4, 6}))


def _choose(mode: str) -> tuple[Backend, Backend, str]:
    legacy = Iptables()
    nft = Nftables()
    if mode in (legacy.name, nft.name):
        asked, other = (legacy, nft) if mode == legacy.name else (nft, legacy)
        try:
            asked.probe()
        except Locked:
            raise
        except Transient as error:
            raise Refused(
                f"TS_DEBUG_FIREWALL_MODE={mode} does not work here: {error}."
                " Set it to auto, or load that backend's kernel modules on the host."
            ) from None
        return asked, other, "TS_DEBUG_FIREWALL_MODE asks for it"
    try:
        legacy_in_use = legacy.probe()
    except Locked:
        raise
    except Transient as legacy_error:
        try:
            nft.probe()
        except Transient as nft_error:
            raise Refused(
                f"No firewall backend works here: {legacy_error}; {nft_error}. Give the container NET_ADMIN and"
                " NET_RAW and load nf_tables or iptable_nat on the host, or set TS_USERSPACE=true."
            ) from None
        return nft, legacy, f"the legacy tables do not work here ({legacy_error})"
    if mode == "auto" and not legacy_in_use and not nft_is_unused() and _probe(nft):
        return nft, legacy, "only nftables already holds rules"
    return legacy, nft, "the kernel has the legacy tables"


def _probe(backend: Backend) -> bool | None:
    """Return whether the backend holds rules, or None if it does not work."""
    try:
        return backend.probe()
    except Transient:
        return None
