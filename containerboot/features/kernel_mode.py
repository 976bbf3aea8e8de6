"""TS_USERSPACE=false: sysctls, UDP flows, an ExternalName's addresses, and the audit of tailscaled's own rules."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from containerboot.base import host, log
from containerboot.base.addresses import Address
from containerboot.base.converge import TICK_SECONDS, Applier, Backoff, until_tick
from containerboot.base.errors import Refused
from containerboot.base.facts import Fact
from containerboot.base.resolver import Lookup, look_up_again
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.restarts import why_restart_must_wait
from containerboot.features.state import StateStore
from containerboot.forward.daemon_audit import DaemonAudit
from containerboot.forward.flows import FlowsApplier
from containerboot.forward.ruleset import Commit
from containerboot.forward.sysctls import needs_in_force
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Prefs

REFRESH_SECONDS = 2 * TICK_SECONDS  # With the 30 s for which a cluster's DNS keeps an answer, under a minute.
LOOKUP_SECONDS = 30
EXTERNAL_NAME = Source(Topic.DNS)


class KernelMode(Feature):
    def __init__(
        self,
        context: Context,
        commit: Fact[Commit | None],
        backends: Fact[frozenset[Address] | None],
        tables: Tables | None,
        state: StateStore,
        *,
        limits_tcp: bool,
    ) -> None:
        """A plain node may run with no working firewall, and so with no `tables`."""
        self._context, self._commit, self._backends, self._tables = context, commit, backends, tables
        self._state, self._limits_tcp = state, limits_tcp
        self._flows_moved_to: Fact[Commit | None] = Fact(None)
        self._audit = DaemonAudit(context.settings, tables, has_wrapper=context.has_wrapper) if tables else None

    def container_loops(self) -> Iterator[Job]:
        if name := self._context.settings.dest_dns_name:
            yield _follow_backends(name, self._backends, self._context.troubles)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        context, settings = self._context, self._context.settings

        async def remove_leftovers(tables: Tables) -> None:
            await run.firewall.known()  # Traffic may need an earlier run's rules until ours are in.
            await tables.remove_leftovers(
                settings.tunnel, run.troubles, has_rules=settings.has_rules, limits_tcp=self._limits_tcp
            )

        async def audit(daemon_audit: DaemonAudit) -> None:
            await run.firewall.known()
            why_wait = partial(why_restart_must_wait, self._state, run)
            await daemon_audit.run(run.bus.tailnet, self._commit, why_wait, run.troubles)

        yield context.keep(SysctlApplier(settings, run.bus.prefs, self._commit), run.troubles)
        if settings.has_rules:
            yield context.keep(FlowsApplier(self._commit, self._flows_moved_to), run.troubles)
        if self._tables and self._audit:
            yield context.until_stopping(partial(remove_leftovers, self._tables))
            yield context.until_stopping(partial(audit, self._audit))


class SysctlApplier(Applier[dict[int, str]]):
    """Keeps the kernel's forwarding on. Its plan has each family that needs forwarding, with the reason."""

    topic = Topic.FORWARDING
    audit_seconds = refusal_retry_seconds = AUDIT_SECONDS

    def __init__(self, settings: Settings, prefs: Fact[Prefs | None], commit: Fact[Commit | None]) -> None:
        self.inputs = prefs, commit
        self._settings, self._prefs, self._commit = settings, prefs, commit

    async def plan(self) -> dict[int, str]:
        prefs, commit = self._prefs.value, self._commit.value
        routes = (prefs and prefs.advertise_routes) or ()
        has_ipv6_uplink = bool(routes and host.ipv6_default_routes())
        return needs_in_force(self._settings, routes, commit.rules if commit else None, ipv6_uplink=has_ipv6_uplink)

    async def apply(self, wanted: dict[int, str], done: dict[int, str] | None) -> None:
        refusals = []
        for needed, reason in sorted(wanted.items()):
            try:
                if not host.check_forwarding(needed):
                    _turn_on(needed)
                    log.info(f"Turned IPv{needed} forwarding on, for {reason}")
            except Refused as error:
                refusals.append(f"No traffic passes for {reason}, since IPv{needed} forwarding is off: {error}")
        if refusals:
            raise Refused(" ".join(refusals))

    async def is_intact(self, done: dict[int, str]) -> bool:
        return all(host.sysctl(host.FORWARDING[needed]) == "1" for needed in done)


def _turn_on(needed: int) -> None:
    if needed == 6 and any(host.ipv6_default_routes()):
        raise Refused(
            "turning it on would lose the default route, which comes from router advertisements."
            f" Set accept_ra to 2 on that interface, and then {host.FORWARDING[6]} to 1."
        )
    host.enable_forwarding(needed)


async def _follow_backends(name: str, backends: Fact[frozenset[Address] | None], troubles: Troubles) -> NoReturn:
    """Keep `backends` at the addresses of an ExternalName Service's name."""
    backoff, lookup = Backoff(first_seconds=1, longest_seconds=REFRESH_SECONDS), Lookup()
    while True:
        lookup = await look_up_again(name, lookup, LOOKUP_SECONDS)
        if lookup.addresses is not None and lookup.addresses != backends.value:
            before = backends.value or frozenset()
            log.change(f"{name} resolves to", f"{name} no longer resolves to", before, lookup.addresses)
            backends.set(lookup.addresses)
        if lookup.failure:
            fix = "Check the name and the Pod's DNS." + (" The last answer stays in force." if backends.value else "")
            why = f"TS_EXPERIMENTAL_DEST_DNS_NAME={name} does not resolve: {lookup.failure}. {fix}"
            troubles.set(EXTERNAL_NAME, why, gist=name)
            await asyncio.sleep(backoff.delay(lookup.failure))
        else:
            troubles.set(EXTERNAL_NAME, "")
            backoff.reset()
            await asyncio.sleep(until_tick(REFRESH_SECONDS))
