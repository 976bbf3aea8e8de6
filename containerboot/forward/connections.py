"""Counting the connections that each service's rules have taken, across rewrites that reset the kernel's counters."""

from collections.abc import Mapping, Sequence, Set

from containerboot.base.addresses import FAMILIES, family
from containerboot.forward.ruleset import Ruleset


class Connections:
    def __init__(self) -> None:
        self.totals: Mapping[str, int] = {}  # Replaced and never changed, since another thread reads it.
        self._names: dict[int, list[str]] = {}
        self._seen: dict[int, Sequence[int]] = {}

    def add(self, counts: Mapping[int, Sequence[int]]) -> None:
        """Add a reading of each family's counters to the totals. Rules that someone else has changed are skipped."""
        totals = dict(self.totals)
        for each, names in self._names.items():
            if len(now := counts.get(each, ())) == len(names):
                for name, seen, count in zip(names, self._seen[each], now, strict=True):
                    totals[name] += count - seen if count >= seen else count
                self._seen[each] = now
        self.totals = totals

    def follow(self, rules: Ruleset, started_again: Set[int]) -> None:
        self._names = {each: [rule.name for rule in rules.forwards if family(rule.to) == each] for each in FAMILIES}
        self._seen |= {each: [0] * len(self._names[each]) for each in started_again}
        self.totals = {rule.name: self.totals.get(rule.name, 0) for rule in rules.forwards}
