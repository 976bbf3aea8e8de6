"""Packet counters of our forwards, read independently of the program that wrote the rules."""

from collections.abc import Iterator

from containerboot.base.addresses import FAMILIES, family
from containerboot.base.errors import Transient
from containerboot.forward.legacy_counters import ChainCounts
from containerboot.forward.netfilter import Nftables
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import iptables_chain


def packet_counts(backend: str, rules: Ruleset, legacy: ChainCounts) -> list[int | None]:
    """One for each forward. None where the kernel cannot be read or does not hold these rules."""
    sizes = {each: sum(family(rule.to) == each for rule in rules.forwards) for each in FAMILIES}
    if backend == Nftables.name:
        try:
            counts = Nftables().packet_counts(rules.tunnel)
        except Transient:
            counts = {}
    else:
        counts = {each: legacy.get((each, iptables_chain("PREROUTING", rules.tunnel)), []) for each in FAMILIES}
    by_family = {each: _if_complete(counts.get(each, []), size) for each, size in sizes.items()}
    return [next(by_family[family(rule.to)]) for rule in rules.forwards]


def _if_complete(counts: list[int], size: int) -> Iterator[int | None]:
    return iter(counts) if len(counts) == size else iter([None] * size)
