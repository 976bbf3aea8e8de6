"""A Ruleset into the kernel, through iptables-legacy or nftables. Every call blocks.

We own whole chains, replace them whole, and touch no other rule.
"""

import re
import socket
import struct
from typing import Protocol

from containerboot.base import programs
from containerboot.base.addresses import FAMILIES
from containerboot.base.errors import Transient
from containerboot.forward.listing import Chains, parse_nft, parse_save
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import (
    HOOKS,
    IPTABLES,
    NFTABLES,
    iptables_chain,
    iptables_rules,
    nft_script,
    nft_table,
)

_IPTABLES = {4: "iptables-legacy", 6: "ip6tables-legacy"}
_NETLINK_NETFILTER, _GET_GENERATION, _GENERATION = 12, 0xA10, 0xA0F


class Locked(Transient):
    """Another program holds the legacy tables' lock, which says nothing of whether they work."""


class Backend(Protocol):
    name: str

    def probe(self) -> bool:
        """Whether it already holds anyone's rules. Raises Transient if it does not work here."""

    def has_ipv6_nat(self) -> bool: ...

    def replace(self, rules: Ruleset, *, afresh: bool) -> set[int]:
        """The families whose counters start again. `afresh`: the kernel may not hold what we last wrote."""

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        """For each family's forwards, in the Ruleset's order."""

    def read(self) -> Chains:
        """Everyone's rules."""

    def remove(self, tunnel: str) -> bool:
        """Take away all that is ours, and say whether there was anything."""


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
        for each in FAMILIES:
            wanted, before = iptables_rules(rules, each), None if afresh else self._written.get(each)
            if before and all(bool(before[hook]) == bool(wanted[hook]) for hook in HOOKS):
                # The same chains and jumps as before, so there is no need to read the kernel.
                changed = {hook: listed for hook, listed in wanted.items() if listed != before[hook]}
                self._restore(each, rules.tunnel, changed, None)
            else:
                changed = wanted
                self._write_all(each, rules.tunnel, wanted)
            self._written[each] = wanted
            rewritten |= {each} if "PREROUTING" in changed else set()
        return rewritten

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        pattern = rf"(?m)^\[(\d+):\d+\] -A {re.escape(iptables_chain('PREROUTING', tunnel))} "
        return {
            each: [*map(int, re.findall(pattern, programs.run([f"{_IPTABLES[each]}-save", "-c", "-t", "nat"])))]
            for each, written in self._written.items()
            if written["PREROUTING"]
        }

    def read(self) -> Chains:
        return self._read(4, is_needed=True) | self._read(6, is_needed=any(self._written.get(6, {}).values()))

    def remove(self, tunnel: str) -> bool:
        removed = [self._write_all(each, tunnel, {hook: [] for hook in HOOKS}) for each in FAMILIES]
        return any(removed)

    def _rehearse(self, each: int) -> None:
        """Open each table that we or tailscaled need, and commit nothing."""
        script = "".join(f"*{table}\nCOMMIT\n" for table in ("filter", "mangle", "nat"))
        try:
            programs.run([f"{_IPTABLES[each]}-restore", "--test", "--noflush", "-w", "1"], script)
        except programs.Failed as error:
            raise (Locked(str(error)) if error.status == 4 and "holding" in error.said else error) from None

    def _read(self, each: int, *, is_needed: bool) -> Chains:
        """Every table in use. Naming none keeps the kernel from loading one that nobody needs."""
        try:
            return parse_save(each, programs.run([f"{_IPTABLES[each]}-save"]))
        except Transient:
            if is_needed:
                raise
            return {}  # A family that does not work holds nothing of ours.

    def _write_all(self, each: int, tunnel: str, wanted: dict[str, list[str]]) -> bool:
        found = self._read(each, is_needed=any(wanted.values()))
        changed, jumps = {}, {}
        for hook, listed in wanted.items():
            table, chain = f"{each} {HOOKS[hook]}", iptables_chain(hook, tunnel)
            if listed or (table, chain) in found:
                changed[hook], jumps[hook] = listed, found.get((table, hook), []).count(f"-j {chain}")
        self._restore(each, tunnel, changed, jumps)
        return bool(changed)

    def _restore(self, each: int, tunnel: str, changed: dict[str, list[str]], jumps: dict[str, int] | None) -> None:
        """One atomic commit for each table. Given how many jumps there are, it leaves one, ahead of any other rule."""
        tables: dict[str, list[str]] = {}
        for hook, listed in changed.items():
            chain = iptables_chain(hook, tunnel)
            lines = tables.setdefault(HOOKS[hook], [])
            lines += [f":{chain} - [0:0]", *(f"-A {chain} {rule}" for rule in listed)]
            if jumps is not None:
                lines += [f"-D {hook} -j {chain}"] * jumps[hook]
                lines.append(f"-I {hook} -j {chain}" if listed else f"-X {chain}")
        if tables:
            script = "".join("\n".join((f"*{table}", *lines, "COMMIT\n")) for table, lines in tables.items())
            programs.run([f"{_IPTABLES[each]}-restore", "--noflush", "-w", "10"], script)


class Nftables:
    name = NFTABLES

    def __init__(self) -> None:
        self._last: tuple[bytes, Chains] | None = None

    def probe(self) -> bool:
        return any(not rule.startswith("type ") for rules in self.read().values() for rule in rules)

    def has_ipv6_nat(self) -> bool:
        return True

    def replace(self, rules: Ruleset, *, afresh: bool) -> set[int]:
        programs.run(["nft", "-f", "-"], "\n".join(nft_script(rules)) + "\n")
        return set(FAMILIES)

    def read(self) -> Chains:
        generation = _nft_generation()
        if not (generation and self._last and self._last[0] == generation):
            listed = programs.run(["nft", "--stateless", "--terse", "--numeric-priority", "list", "ruleset"])
            self._last = generation, parse_nft(listed)
        return self._last[1]

    def remove(self, tunnel: str) -> bool:
        if found := any(table == f"inet {nft_table(tunnel)}" for table, _ in self.read()):
            programs.run(["nft", "delete", "table", "inet", nft_table(tunnel)])
        return found

    def packet_counts(self, tunnel: str) -> dict[int, list[int]]:
        listed = programs.run(["nft", "list", "table", "inet", nft_table(tunnel)])
        pattern = r"counter packets (\d+) bytes \d+ dnat {} "
        return {each: [*map(int, re.findall(pattern.format(ip), listed))] for each, ip in ((4, "ip"), (6, "ip6"))}


def _nft_generation() -> bytes:
    """A number that every change to any table raises, or nothing. It spares an idle proxy a run of `nft`."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
            netlink.settimeout(1)
            netlink.send(struct.pack("IHHII4x", 20, _GET_GENERATION, 1, 0, 0))
            answer = netlink.recv(1024)
    except OSError:
        return b""
    return answer[24:28] if struct.unpack_from("4xH", answer) == (_GENERATION,) else b""
