"""Packet counters of our forwards, read independently of the program that wrote the rules."""

from collections.abc import Iterator

from containerboot.base import programs
from containerboot.base.addresses import FAMILIES, family
from containerboot.base.errors import Transient
from containerboot.base.helper import python_argv
from containerboot.forward.netfilter import Nftables
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import iptables_chain


def packet_counts(backend: str, rules: Ruleset) -> list[int | None]:
    """One for each forward. None where the kernel cannot be read or does not hold these rules."""
    sizes = {each: sum(family(rule.to) == each for rule in rules.forwards) for each in FAMILIES}
    if backend == Nftables.name:
        try:
            counts = Nftables().packet_counts(rules.tunnel)
        except Transient:
            counts = {}
    else:
        counts = {each: _legacy_counts(each, rules.tunnel) for each, size in sizes.items() if size}
    by_family = {each: _if_complete(counts.get(each, []), size) for each, size in sizes.items()}
    return [next(by_family[family(rule.to)]) for rule in rules.forwards]


def _if_complete(counts: list[int], size: int) -> Iterator[int | None]:
    return iter(counts) if len(counts) == size else iter([None] * size)


def _legacy_counts(each: int, tunnel: str) -> list[int]:
    reader = python_argv("containerboot.forward.legacy_counters")
    try:
        return [
            int(count) for count in programs.run([*reader, str(each), iptables_chain("PREROUTING", tunnel)]).split()
        ]
    except (Transient, ValueError):  # python-iptables is an optional extra.
        return []
