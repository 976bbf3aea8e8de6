"""A Ruleset into the kernel, through iptables-legacy or nftables. Every call blocks.

We own whole chains and touch no other rule. Rules do not read back as they were written, so chains are replaced
whole and checked by counting.
"""

import re
from collections import Counter
from typing import Protocol

from containerboot.base import programs
from containerboot.base.addresses import FAMILIES
from containerboot.base.errors import Transient
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import HOOKS, iptables_chain, iptables_rules, nft_rules, nft_script, nft_table

_LOCK_WAIT = ["-w", "10"]
_IPTABLES = {4: "iptables-legacy", 6: "ip6tables-legacy"}


class Backend(Protocol):
    name: str

    def probe(self) -> bool:
        """Whether it already holds anyone's rules. Raises Transient if it does not work here."""

    def has_ipv6_nat(self) -> bool: ...

    def replace(self, rules: Ruleset, *, afresh: bool) -> None:
        """`afresh`: the kernel may not hold what we last wrote."""

    def holds(self, rules: Ruleset) -> bool: ...

    def remove(self, tunnel: str) -> bool:
        """Take away all that is ours, and say whether there was anything."""


class Iptables:
    name = "iptables"

    def __init__(self) -> None:
        self._written: dict[int, dict[str, list[str]]] = {}

    def probe(self) -> bool:
        self._rehearse(4)
        return "\n-A " in self._save(4)

    def has_ipv6_nat(self) -> bool:
        try:
            self._rehearse(6)
        except Transient:
            return False
        return True

    def replace(self, rules: Ruleset, *, afresh: bool) -> None:
        for each in FAMILIES:
            wanted, before = iptables_rules(rules, each), None if afresh else self._written.get(each)
            if before and all(bool(before[hook]) == bool(wanted[hook]) for hook in HOOKS):
                # The same chains and jumps as before, so there is no need to read the kernel.
                changed = {hook: listed for hook, listed in wanted.items() if listed != before[hook]}
                self._restore(each, rules.tunnel, changed, dict.fromkeys(HOOKS, 1))
            else:
                self._write_all(each, rules.tunnel, wanted)
            self._written[each] = wanted

    def holds(self, rules: Ruleset) -> bool:
        for each in FAMILIES:
            wanted = {hook: len(listed) for hook, listed in iptables_rules(rules, each).items() if listed}
            if wanted:
                saved = self._save(each)
                for hook, count in wanted.items():
                    chain = iptables_chain(hook, rules.tunnel)
                    if saved.count(f"\n-A {chain} ") != count or _jumps(saved, hook, chain) != 1:
                        return False
        return True

    def remove(self, tunnel: str) -> bool:
        removed = [self._write_all(each, tunnel, {hook: [] for hook in HOOKS}) for each in FAMILIES]
        return any(removed)

    def _rehearse(self, each: int) -> None:
        """Open each table that we or tailscaled need, and commit nothing."""
        script = "".join(f"*{table}\nCOMMIT\n" for table in ("filter", "mangle", "nat"))
        programs.run([f"{_IPTABLES[each]}-restore", "--test", "--noflush", *_LOCK_WAIT], script)

    def _save(self, each: int) -> str:
        """Every table in use. Naming none keeps the kernel from loading one that nobody needs."""
        return programs.run([f"{_IPTABLES[each]}-save"])

    def _write_all(self, each: int, tunnel: str, wanted: dict[str, list[str]]) -> bool:
        try:
            saved = self._save(each)
        except Transient:
            if any(wanted.values()):
                raise
            return False  # A family that does not work holds nothing of ours.
        chains = {hook: iptables_chain(hook, tunnel) for hook in HOOKS}
        changed = {hook: listed for hook, listed in wanted.items() if listed or f"\n:{chains[hook]} " in saved}
        self._restore(each, tunnel, changed, {hook: _jumps(saved, hook, chains[hook]) for hook in HOOKS})
        return bool(changed)

    def _restore(self, each: int, tunnel: str, changed: dict[str, list[str]], jumps: dict[str, int]) -> None:
        """One atomic commit for each table. A chain with no rules is taken away."""
        tables: dict[str, list[str]] = {}
        for hook, listed in changed.items():
            chain = iptables_chain(hook, tunnel)
            lines = tables.setdefault(HOOKS[hook], [])
            lines += [f":{chain} - [0:0]", *(f"-A {chain} {rule}" for rule in listed)]
            lines += [f"-D {hook} -j {chain}"] * (jumps[hook] - bool(listed))
            if not listed:
                lines.append(f"-X {chain}")
            elif not jumps[hook]:
                lines.append(f"-I {hook} -j {chain}")  # First, ahead of any rule that Tailscale's entrypoint left.
        if tables:
            script = "".join("\n".join((f"*{table}", *lines, "COMMIT\n")) for table, lines in tables.items())
            programs.run([f"{_IPTABLES[each]}-restore", "--noflush", *_LOCK_WAIT], script)


def _jumps(saved: str, hook: str, chain: str) -> int:
    return saved.splitlines().count(f"-A {hook} -j {chain}")


class Nftables:
    name = "nftables"

    def probe(self) -> bool:
        listed = programs.run(["nft", "--handle", "list", "ruleset"])
        return re.search(r"^\t\t.* # handle \d+$", listed, re.MULTILINE) is not None

    def has_ipv6_nat(self) -> bool:
        return True

    def replace(self, rules: Ruleset, *, afresh: bool) -> None:
        programs.run(["nft", "-f", "-"], "\n".join(nft_script(rules)) + "\n")

    def holds(self, rules: Ruleset) -> bool:
        found = Counter(chain for chain, _ in self._rules(rules.tunnel))
        return all(found[hook.lower()] == len(listed) for hook, listed in nft_rules(rules).items())

    def remove(self, tunnel: str) -> bool:
        if found := self._has_table(tunnel):
            programs.run(["nft", "delete", "table", "inet", nft_table(tunnel)])
        return found

    def packet_counts(self, tunnel: str) -> list[int]:
        """For each forward, in the Ruleset's order."""
        counted = (re.search(r"counter packets (\d+)", rule) for _, rule in self._rules(tunnel))
        return [int(match[1]) for match in counted if match]

    def _has_table(self, tunnel: str) -> bool:
        return f"table inet {nft_table(tunnel)}" in programs.run(["nft", "list", "tables", "inet"]).splitlines()

    def _rules(self, tunnel: str) -> list[tuple[str, str]]:
        try:
            listed = programs.run(["nft", "--handle", "list", "table", "inet", nft_table(tunnel)])
        except Transient:
            if self._has_table(tunnel):
                raise
            return []
        rules, chain = [], ""
        for line in listed.splitlines():
            if line.startswith("\tchain "):
                chain = line.split()[1]
            elif line.startswith("\t\t") and " # handle " in line:
                rules.append((chain, line))
        return rules
