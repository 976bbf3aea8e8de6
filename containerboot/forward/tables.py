"""The kernel's rules as the event loop sees them: reads and writes run in order, in one thread."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial

from containerboot.base import programs
from containerboot.base.converge import TICK_SECONDS
from containerboot.base.errors import Transient
from containerboot.base.tasks import Args, T, Worker
from containerboot.forward.connections import Connections
from containerboot.forward.group_keeper import GroupKeeper
from containerboot.forward.listing import Chains
from containerboot.forward.netfilter import Firewall, Nftables
from containerboot.forward.rule_group import RuleGroup
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import HOOKS, IPTABLES, nft_table, place_of

AUDIT_SECONDS = TICK_SECONDS
_FRESH_SECONDS = 0.5  # The audits of our rules and of tailscaled's fall together, and share one reading.


class Tables:
    def __init__(self, firewall: Firewall, *, counts_connections: bool) -> None:
        self.backend_name = firewall.backend.name
        self.nat_families = firewall.nat_families
        self.audit_seconds = AUDIT_SECONDS
        self._firewall = firewall
        self._keeper = GroupKeeper(firewall.backend)
        self._worker = Worker("netfilter")
        self._last: tuple[float, Chains] | None = None
        self._connections = Connections() if counts_connections else None  # It costs a reading before each write.
        self._tunnel = ""
        self.has_unread_rules = False  # At the last reading, tailscaled's may have been where we cannot look.

    @property
    def connections(self) -> Mapping[str, int]:
        return self._connections.totals if self._connections else {}

    async def count_connections(self) -> None:
        await self._worker.run(self._count)

    async def replace(self, rules: Ruleset, *, afresh: bool) -> None:
        await self._worker.run(partial(self._replace, rules, afresh=afresh))

    async def read(self) -> Chains:
        return await self._worker.run(self._read)

    async def read_both(self) -> Chains:
        """Also read the legacy tables if nftables is our backend. A packet must pass the filters of both."""
        chains = await self.read()
        other = self._firewall.other
        return (
            chains | await self._worker.run(other.read) if other.name == IPTABLES and _has_legacy_tables() else chains
        )

    async def write(self, group: RuleGroup) -> bool:
        """Return whether the group was there when it was read back."""
        return await self._worker.run(self._write, group)

    async def is_intact(self, group: RuleGroup) -> bool:
        return self._keeper.is_intact(group, await self.read())

    async def remove(self, group: RuleGroup) -> None:
        await self._worker.run(self._firewall.backend.remove, group.table, group.places)

    async def remove_from_both(self, group: RuleGroup) -> None:
        """Remove a group that an earlier run may have left, with either backend."""
        chains = await self.read()
        for backend in (self._firewall.backend, self._firewall.other):
            if group.chains_in(chains, backend.name):
                await self._worker.run(backend.remove, group.table, group.places)

    async def remove_forwarding(self, tunnel: str, backend_name: str) -> bool:
        """Remove the forwarding rules from one backend, and return whether it had any."""
        backend = self._firewall.backend if backend_name == self.backend_name else self._firewall.other
        return await self._worker.run(backend.remove, nft_table(tunnel), [place_of(hook, tunnel) for hook in HOOKS])

    async def in_turn(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Work on a table that no audit judges, whichever backend is ours."""
        return await self._worker.run(function, *args)

    def _write(self, group: RuleGroup) -> bool:
        self._last = None
        return self._keeper.write(group)

    def _replace(self, rules: Ruleset, *, afresh: bool) -> None:
        self._last = None
        self._count()
        started_again = self._firewall.backend.replace(rules, afresh=afresh)
        if self._connections:
            self._tunnel = rules.tunnel
            self._connections.follow(rules, started_again)

    def _count(self) -> None:
        if self._connections and self._connections.totals:
            with suppress(Transient):
                self._connections.add(self._firewall.backend.packet_counts(self._tunnel))

    def _read(self) -> Chains:
        if self._last is None or time.monotonic() - self._last[0] > _FRESH_SECONDS:
            chains = self._firewall.backend.read()
            if isinstance(self._firewall.other, Nftables):
                try:  # Its rules can come ahead of the legacy ones, but it need not work here.
                    chains = chains | self._firewall.other.read()
                    self.has_unread_rules = False
                except Transient:
                    # With iptables-nft as `iptables`, tailscaled's rules are in nftables whichever backend it is told.
                    self.has_unread_rules = _iptables_writes_nftables()
            self._last = time.monotonic(), chains
        return self._last[1]


def _iptables_writes_nftables() -> bool:
    with suppress(Transient):
        return "nf_tables" in _iptables_version()
    return False


@cache
def _iptables_version() -> str:
    return programs.run(["iptables", "--version"])


def _has_legacy_tables() -> bool:
    with suppress(OSError), open("/proc/net/ip_tables_names") as names:
        return bool(names.read())
    return False
