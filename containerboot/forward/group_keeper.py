"""Writing groups of rules, and knowing whether each is still as written. Every call blocks, and needs no event loop."""

from typing import NamedTuple

from containerboot.forward.listing import Chains
from containerboot.forward.netfilter import Backend
from containerboot.forward.rule_group import RuleGroup


class _Baseline(NamedTuple):
    group: RuleGroup
    families: list[int]
    as_printed: Chains


class GroupKeeper:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.last_reading: Chains = {}
        self._baselines: dict[str, _Baseline] = {}

    def read(self) -> Chains:
        self.last_reading = self.backend.read()
        return self.last_reading

    def write(self, group: RuleGroup) -> bool:
        """Return whether the group was there when it was read back. A flush may come between the two."""
        self._baselines.pop(group.table, None)
        families = self.backend.write(group)
        reading = self.read()
        name = self.backend.name
        if not (group.takes_its_actions_in(reading, name, families) and group.comes_first_in(reading, name, families)):
            return False
        self._baselines[group.table] = _Baseline(group, families, group.chains_in(reading, name))
        return True

    def is_intact(self, group: RuleGroup, reading: Chains) -> bool:
        """Return whether this very group was written, and the reading still shows it as the read-back did."""
        baseline = self._baselines.get(group.table)
        if baseline is None or baseline.group != group:
            return False
        if group.chains_in(reading, self.backend.name) != baseline.as_printed:
            return False
        return group.comes_first_in(reading, self.backend.name, baseline.families)
