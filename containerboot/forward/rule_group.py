"""A set of rules in chains or a table of its own, for both backends, and what a reading shows of it."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from containerboot.forward.listing import Chains, leads_first_to, owned_chains
from containerboot.forward.syntax import IPTABLES, Place, iptables_command, nft_transaction, with_nft_family

_ACTION = r"-j \S+|\b(return|drop|reject|dnat|masquerade|set)\b"


class Hook(NamedTuple):
    """A base chain of nftables."""

    kind: str
    name: str
    priority: int
    link: str = ""  # In a table of the family netdev.

    @property
    def chain(self) -> str:
        return f"{self.name}-{self.link}" if self.link else self.name

    def __str__(self) -> str:
        device = f' device "{self.link}"' if self.link else ""
        return f"type {self.kind} hook {self.name}{device} priority {self.priority}"


class RuleGroup(NamedTuple):
    table: str  # Its table in nftables, and its name. See `with_nft_family`.
    nft: Mapping[Hook, list[str]]
    legacy: Mapping[int, Mapping[Place, list[str]]]  # By family. A chain with no rules is removed.
    needs_ipv6: bool = True  # If not, it counts as written on a kernel that lacks the legacy IPv6 tables.

    @property
    def places(self) -> list[Place]:
        return list(self.legacy[4])

    def nft_script(self) -> list[str]:
        return nft_transaction(self.table, {(hook.chain, str(hook)): rules for hook, rules in self.nft.items()})

    def listing(self, backend: str) -> list[str]:
        """Return the rules as `check` prints them."""
        if backend != IPTABLES:
            return self.nft_script()
        return [
            iptables_command(family, place, rule)
            for family, chains in self.legacy.items()
            for place, rules in chains.items()
            for rule in rules
        ]

    def chains_in(self, reading: Chains, backend: str) -> Chains:
        return owned_chains(reading, backend, self.table, self.places)

    def takes_its_actions_in(self, reading: Chains, backend: str, families: Iterable[int]) -> bool:
        """Return whether each chain takes the planned actions. Rules do not read back as they were written."""
        if backend != IPTABLES:
            for hook, rules in self.nft.items():
                found = reading.get((with_nft_family(self.table), hook.chain))
                if not found or _actions(found[1:]) != _actions(rules):  # The first line of a base chain is its hook.
                    return False
            return True
        return all(
            _actions(reading.get((f"{family} {place.table}", place.chain), [])) == _actions(rules)
            for family in families
            for place, rules in self.legacy[family].items()
        )

    def comes_first_in(self, reading: Chains, backend: str, families: Iterable[int]) -> bool:
        """Return whether each legacy chain is reached before others' rules. In nftables its priority decides that."""
        return backend != IPTABLES or all(
            _comes_first(place, reading.get((f"{family} {place.table}", place.hook), []))
            for family in families
            for place, rules in self.legacy[family].items()
            if rules
        )


def _comes_first(place: Place, rules: list[str]) -> bool:
    if not leads_first_to(place.chain, rules):
        return False
    return "-j ts-input" not in rules[: rules.index(f"-j {place.chain}")]  # That chain of tailscaled's drops packets.


def _actions(rules: list[str]) -> list[str]:
    return [found[0] if (found := re.search(_ACTION, rule)) else "" for rule in rules]
