"""Forwarding rules, for every kind of proxy. A mode without rules has an empty plan, and touches no firewall."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base import log, sysctls
from containerboot.base.addresses import Address
from containerboot.base.converge import Applier
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.listing import Chains, is_in_place, our_chains, tables_ahead
from containerboot.forward.plan import FirewallInputs, FirewallPlan, plan_firewall
from containerboot.forward.ruleset import Commit, Ruleset
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.forward.services import EgressService, IngressService, Services
    from containerboot.forward.tables import Tables

TARGET = Source(Topic.FIREWALL, "plan")
AHEAD = Source(Topic.FIREWALL, "order")
SERVICES = Source(Topic.SERVICES)


class ForwardSources(NamedTuple):
    """What other features have found that the rules are planned from. A mode that lacks one leaves it unknown."""

    ingress: Fact[Loaded[Services[IngressService]]]
    egress: Fact[Loaded[Services[EgressService]]]
    backends: Fact[frozenset[Address] | None]  # Of an ExternalName Service.
    udp_targets: Fact[Mapping[str, frozenset[Address]] | None]


class Forwarding(Feature):
    def __init__(self, context: Context, sources: ForwardSources, tables: Tables | None) -> None:
        self.commit: Fact[Commit | None] = Fact(None)  # The rules that the kernel holds.
        self._context = context
        self._sources = sources
        self._tables = tables if context.settings.has_rules else None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        applier = FirewallApplier(self._context.settings, self._tables, self._sources, self.commit, run)
        yield self._context.keep(applier, run.troubles)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if run.firewall.value is None:
            yield Lack(Topic.FIREWALL, "forwarding is not set up yet", Effect.UNHEALTHY)


class FirewallApplier(Applier[FirewallPlan]):
    topic = Topic.FIREWALL
    failure = "Firewall rules cannot be written (`containerbootctl doctor` shows what is missing)"
    patience_seconds = 60  # A restart is what people notice.
    longest_retry_seconds = 5
    first_audit_seconds = 2  # It reads the rules back. Done at once, that would hold up the claim and the next write.

    def __init__(
        self,
        settings: Settings,
        tables: Tables | None,
        sources: ForwardSources,
        commit: Fact[Commit | None],
        run: DaemonRun,
    ) -> None:
        self.inputs = (run.bus.tailnet, *sources)
        self.audit_seconds = tables.audit_seconds if tables else None
        self._settings = settings
        self._tables = tables
        self._sources = sources
        self._commit = commit
        self._tailnet = run.bus.tailnet
        self._troubles = run.troubles
        self._receipt = run.firewall
        self._known: FirewallInputs | None = None
        self._as_printed: Chains | None = None
        ports = sysctls.local_ports()
        self._own_ports = ports.start, ports.stop - 1

    async def plan(self) -> FirewallPlan | None:
        tailnet = self._tailnet.value
        if tailnet is None or (node := tailnet.running_node) is None:
            return None
        sources = self._sources
        ingress = sources.ingress.value.value
        egress = sources.egress.value.value
        known = FirewallInputs(
            node,
            tailnet.peers,
            tailnet.dns,
            ingress,
            egress,
            sources.backends.value,
            sources.udp_targets.value,
            self._own_ports,
        )
        if known == self._known:  # Thousands of services are not planned again for a health message.
            return None
        self._known = known
        families = self._tables.nat_families if self._tables else frozenset()
        arguments = self._settings, families, known, self._commit.value.rules if self._commit.value else None
        if ingress or egress:  # A file of services may be large.
            return await asyncio.to_thread(plan_firewall, *arguments)
        return plan_firewall(*arguments)

    async def apply(self, wanted: FirewallPlan, done: FirewallPlan | None) -> None:
        tables = self._tables if done is None or wanted.rules != done.rules else None
        if tables:
            await tables.replace(wanted.rules, afresh=done is None)
            self._as_printed = None
            _log_change(done.rules if done else None, wanted.rules)
            number = self._commit.value.number + 1 if self._commit.value else 1
            self._commit.set(Commit(number, wanted.rules, wanted.node.addresses))
        self._troubles.report(SERVICES, {} if wanted.lacks_target else wanted.problems)
        self._troubles.set(TARGET, " ".join(wanted.problems.values()) if wanted.lacks_target else "")
        # A proxy is not healthy before it has had its target. A target that goes later is only a trouble.
        if self._receipt.value or not wanted.lacks_target:
            self._receipt.set(wanted)  # The plan that went in: the config may have moved on meanwhile.

    async def is_intact(self, done: FirewallPlan) -> bool:
        assert self._tables
        found = await self._read_back(self._tables, done.rules)
        if self._as_printed is None:
            self._as_printed = found
        if found is None or found != self._as_printed:
            log.warning("Something else changed our firewall rules. Putting them back.")
            return False
        return True

    async def _read_back(self, tables: Tables, rules: Ruleset) -> Chains | None:
        """Return our chains as the kernel prints them, or None if they are plainly not these rules."""
        chains = await tables.read()
        backend = tables.backend_name
        fix = "so that traffic never reaches its backend. Remove that rule."
        ahead = {
            table: f"The nftables table `{table}` has a DNAT rule for our traffic ahead of ours, {fix}"
            for table in tables_ahead(chains, backend, rules)
        }
        self._troubles.report(AHEAD, ahead)
        return our_chains(chains, backend, rules.tunnel) if is_in_place(chains, backend, rules) else None


def _log_change(before: Ruleset | None, after: Ruleset) -> None:
    old = set(before.forwards if before else ())
    new = set(after.forwards)
    gone, added = ({f"{rule.match} to {rule.backend}" for rule in rules} for rules in (old - new, new - old))
    log.change("Forwarding", "No longer forwarding", gone, added)
