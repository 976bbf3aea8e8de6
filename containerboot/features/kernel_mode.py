"""TS_USERSPACE=false: sysctls, UDP flows, an earlier run's rules, and the audit of tailscaled's own rules."""

from collections.abc import Iterator, Sequence
from functools import partial

from containerboot.base import log, sysctls
from containerboot.base.converge import Applier, retry
from containerboot.base.errors import Refused
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.restarts import why_restart_must_wait
from containerboot.features.state import StateStore
from containerboot.forward.daemon_audit import DaemonAudit
from containerboot.forward.families import needs_in_force
from containerboot.forward.flows import FlowsApplier
from containerboot.forward.rule_group import RuleGroup
from containerboot.forward.ruleset import Commit
from containerboot.forward.syntax import IPTABLES, NFTABLES
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Prefs

LEFTOVERS = Source(Topic.FIREWALL, "leftovers")


class KernelMode(Feature):
    def __init__(
        self,
        context: Context,
        commit: Fact[Commit | None],
        tables: Tables | None,
        state: StateStore,
        unused_groups: Sequence[RuleGroup],
    ) -> None:
        """A plain node may run with no working firewall, and so with no `tables`.

        `unused_groups` are those of the features that are off, which an earlier run may have left.
        """
        self._context = context
        self._commit = commit
        self._tables = tables
        self._state = state
        self._unused_groups = unused_groups
        self._flows_moved_to: Fact[Commit | None] = Fact(None)
        self._audit = DaemonAudit(context.settings, tables, has_wrapper=context.has_wrapper) if tables else None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        context = self._context
        settings = self._context.settings
        yield context.keep(SysctlApplier(settings, run.bus.prefs, self._commit), run.troubles)
        if settings.has_rules:
            yield context.keep(FlowsApplier(self._commit, self._flows_moved_to), run.troubles)
        if self._tables and self._audit:
            yield context.until_stopping(partial(self._remove_leftovers, self._tables, run))
            yield context.until_stopping(partial(self._audit_daemon, self._audit, run))

    async def _remove_leftovers(self, tables: Tables, run: DaemonRun) -> None:
        """Remove the rules that an earlier run of ours left in this network, in another mode or backend."""
        settings = self._context.settings

        async def remove_groups() -> None:
            for group in self._unused_groups:
                await tables.remove_from_both(group)

        await run.firewall.known()  # Traffic may need an earlier run's rules until ours are in.
        await retry(run.troubles, "remove the rules of an earlier run", remove_groups, 30, LEFTOVERS)
        for backend in (IPTABLES, NFTABLES):
            if settings.has_rules and backend == tables.backend_name:
                continue
            what = f"the {backend} rules of an earlier run"
            attempt = partial(tables.remove_forwarding, settings.tunnel, backend)
            if await retry(run.troubles, f"remove {what}", attempt, 30, LEFTOVERS):
                log.info(f"Removed {what}")

    async def _audit_daemon(self, audit: DaemonAudit, run: DaemonRun) -> None:
        await run.firewall.known()
        why_wait = partial(why_restart_must_wait, self._state, run)
        await audit.run(run.bus.tailnet, self._commit, why_wait, run.troubles)


class SysctlApplier(Applier[dict[int, str]]):
    """Keeps the kernel's forwarding on. Its plan has each family that needs forwarding, with the reason."""

    topic = Topic.FORWARDING
    audit_seconds = refusal_retry_seconds = AUDIT_SECONDS

    def __init__(self, settings: Settings, prefs: Fact[Prefs | None], commit: Fact[Commit | None]) -> None:
        self.inputs = prefs, commit
        self._settings = settings
        self._prefs = prefs
        self._commit = commit

    async def plan(self) -> dict[int, str]:
        prefs = self._prefs.value
        commit = self._commit.value
        routes = (prefs and prefs.advertise_routes) or ()
        has_ipv6_uplink = bool(routes and sysctls.ipv6_default_routes())
        return needs_in_force(self._settings, routes, commit.rules if commit else None, ipv6_uplink=has_ipv6_uplink)

    async def apply(self, wanted: dict[int, str], done: dict[int, str] | None) -> None:
        refusals = []
        for needed, reason in sorted(wanted.items()):
            try:
                if not sysctls.check_forwarding(needed):
                    _turn_on(needed)
                    log.info(f"Turned IPv{needed} forwarding on, for {reason}")
            except Refused as error:
                refusals.append(f"No traffic passes for {reason}, since IPv{needed} forwarding is off: {error}")
        if refusals:
            raise Refused(" ".join(refusals))

    async def is_intact(self, done: dict[int, str]) -> bool:
        return all(sysctls.read(sysctls.FORWARDING[needed]) == "1" for needed in done)


def _turn_on(needed: int) -> None:
    if needed == 6 and any(sysctls.ipv6_default_routes()):
        raise Refused(
            "turning it on would lose the default route, which comes from router advertisements."
            f" Set accept_ra to 2 on that interface, and then {sysctls.FORWARDING[6]} to 1."
        )
    sysctls.enable_forwarding(needed)
