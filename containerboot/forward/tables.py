"""The kernel's rules as the event loop sees them: reads and writes run in order, in one thread."""

import time
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, partial

from containerboot.base import log, programs
from containerboot.base.addresses import FAMILIES, family
from containerboot.base.converge import TICK_SECONDS, retry
from containerboot.base.errors import Transient
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.forward.extra_rules import ExtraRules, resets, segment_limit
from containerboot.forward.listing import Chains
from containerboot.forward.netfilter import Firewall, Nftables
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.syntax import HOOKS, IPTABLES, nft_table, place_of

AUDIT_SECONDS = TICK_SECONDS
_FRESH_SECONDS = 0.5  # The audits of our rules and of tailscaled's fall together, and share one reading.


class Tables:
    def __init__(self, firewall: Firewall, *, counts_connections: bool) -> None:
        self.backend_name, self.nat_families = firewall.backend.name, firewall.nat_families
        self.audit_seconds = AUDIT_SECONDS
        self._firewall = firewall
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

    async def add(self, extra: ExtraRules) -> None:
        await self._worker.run(self._firewall.backend.add, extra)
        self._last = None

    async def remove(self, extra: ExtraRules) -> None:
        await self._worker.run(self._firewall.backend.remove, extra.table, extra.places)

    async def remove_leftovers(self, tunnel: str, troubles: Troubles, *, has_rules: bool, limits_tcp: bool) -> None:
        """Remove the rules that an earlier run of ours left in this network, in another mode or backend."""
        firewall, places = self._firewall, [place_of(hook, tunnel) for hook in HOOKS]
        source = Source(Topic.FIREWALL, "leftovers")

        async def remove_extras() -> None:
            chains = await self.read()
            for extra in (resets(tunnel, only_backends=False), *([] if limits_tcp else [segment_limit(tunnel, 0)])):
                for each in (firewall.backend, firewall.other):
                    if extra.has_trace_in(chains, each.name):
                        await self._worker.run(each.remove, extra.table, extra.places)

        await retry(troubles, "remove the rules of an earlier run", remove_extras, 30, source)
        for backend in [firewall.other] if has_rules else [firewall.backend, firewall.other]:
            what = f"the {backend.name} rules of an earlier run"
            attempt = partial(self._worker.run, backend.remove, nft_table(tunnel), places)
            if await retry(troubles, f"remove {what}", attempt, 30, source):
                log.info(f"Removed {what}")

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
