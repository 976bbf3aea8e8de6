"""The kernel's rules as the event loop sees them: reads and writes run in order, in one thread."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from containerboot.base import log, programs
from containerboot.base.converge import TICK_SECONDS, retry
from containerboot.base.errors import Transient
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.forward.connections import Connections
from containerboot.forward.extra_rules import resets, segment_limit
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
        self.backend_name, self.nat_families = firewall.backend.name, firewall.nat_families
        self.audit_seconds = AUDIT_SECONDS
        self._firewall, self._keeper = firewall, GroupKeeper(firewall.backend)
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
        chains, other = await self.read(), self._firewall.other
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

    async def remove_leftovers(self, tunnel: str, troubles: Troubles, *, has_rules: bool, limits_tcp: bool) -> None:
        """Remove the rules that an earlier run of ours left in this network, in another mode or backend."""
        firewall, places = self._firewall, [place_of(hook, tunnel) for hook in HOOKS]
        source = Source(Topic.FIREWALL, "leftovers")

        async def remove_extras() -> None:
            chains = await self.read()
            for extra in (resets(tunnel, only_backends=False), *([] if limits_tcp else [segment_limit(tunnel, 0)])):
                for each in (firewall.backend, firewall.other):
                    if extra.chains_in(chains, each.name):
                        await self._worker.run(each.remove, extra.table, extra.places)

        await retry(troubles, "remove the rules of an earlier run", remove_extras, 30, source)
        for backend in [firewall.other] if has_rules else [firewall.backend, firewall.other]:
            what = f"the {backend.name} rules of an earlier run"
            attempt = partial(self._worker.run, backend.remove, nft_table(tunnel), places)
            if await retry(troubles, f"remove {what}", attempt, 30, source):
                log.info(f"Removed {what}")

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
