"""Working out the notices, and looking at what only they need: backends, certificates and a person's serve config."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Problem, Shortage, naming_shortages
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun, Shared
from containerboot.run import late
from containerboot.serve import notices as serve_notices
from containerboot.serve.cert_expiry import expiries_in, expiries_under
from containerboot.serve.model import ServeConfig, parse_stored
from containerboot.tailscale import notices as node_notices
from containerboot.tailscale.localapi import Status
from containerboot.tailscale.resolv_conf import RESTORED

if TYPE_CHECKING:
    from containerboot.kube.secret import StateSecret
    from containerboot.serve.probe import Prober

UNHURRIED_SECONDS = 0.25  # What traffic does not need waits this long, so that traffic flows first.
PASS_SECONDS = TICK_SECONDS
APPROVAL_SECONDS = 5  # An automatic approval, or a new name, takes a moment.
WARNING_SECONDS = 60  # Most of tailscaled's warnings pass by themselves.
LOOK_SECONDS = 600  # The same as the Secret's audit, so that both share one reading.
ANSWER_SECONDS = 2.5
APP_START_SECONDS = 10  # An app starts beside us, or after us.
PROBE_SECONDS = 60
RESTORED_SECONDS = 600  # How long the notice on a resolv.conf that we restored lasts.


class Noticer(Feature):
    def __init__(
        self,
        context: Context,
        shared: Shared,
        current: Fact[DaemonRun],
        secret: StateSecret | None,
        dns_notices: Mapping[str, str],
    ) -> None:
        self._context, self._settings, self._shared = context, context.settings, shared
        self._current, self._secret, self._dns_notices = current, secret, dns_notices
        self._served_by_hand: Fact[ServeConfig | None] = Fact(None)  # As last seen, if no setting says what to serve.
        self.probes: Fact[Mapping[str, str]] = Fact({})  # Why each backend is down, or nothing for one that is up.

    def container_loops(self) -> Iterator[Job]:
        self._context.troubles.notice(Kind.DNS, self._dns_notices)
        if RESTORED in self._dns_notices:
            yield self._end_restored_notice()
        if self._settings.serve_config:
            yield self._forget_old_sites()

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_current()
        yield self._keep_looking()
        # A sidecar's log is all that most people read, so a dead backend must show there with nobody asking. The
        # operator's Pods have metrics and Events for that, and may serve thousands.
        if self._settings.probes_backends and not self._settings.operator_app:
            yield self._keep_probing()

    def serve_config(self) -> ServeConfig | None:
        """Return the serve config in force, whether we wrote it or a person did."""
        if not self._settings.serves:
            return self._served_by_hand.value
        served = self._current.value.served.value
        return served.config if served else None

    async def look_now(self) -> Status | None:
        """Probe the backends for `status` or /metrics, and return tailscaled's status if it answers in time."""

        async def probe() -> None:
            with suppress(TimeoutError, Shortage), naming_shortages():
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._read_served_by_hand()
                    if self._settings.probes_backends and self._backends():
                        await self._prober.ask()

        if self._current.value.bus.tailnet.value is None:
            return None
        status, _ = await asyncio.gather(self._current.value.status_call.result(ANSWER_SECONDS), probe())
        self._update()
        return status if isinstance(status, Status) else None

    async def _end_restored_notice(self) -> None:
        await asyncio.sleep(RESTORED_SECONDS)
        self._context.troubles.notice(Kind.DNS, {key: why for key, why in self._dns_notices.items() if key != RESTORED})

    async def _forget_old_sites(self) -> NoReturn:
        """End the notices on what was served, if the serve file changes while the node is down."""
        while True:
            await Changes(self._shared.serve).wait()
            if not self._current.value.bus.node.value:
                for kind in (Kind.BACKEND, Kind.FUNNEL):
                    self._context.troubles.notice(kind, {})

    async def _keep_current(self) -> NoReturn:
        await asyncio.sleep(UNHURRIED_SECONDS)
        run = self._current.value
        facts = run.bus.node, run.bus.prefs, run.bus.grants, run.served, self._served_by_hand
        while True:
            changes = Changes(*facts, self.probes, self._shared.expiries)
            self._update()
            await changes.wait(until_tick(PASS_SECONDS))

    def _update(self) -> None:
        """Report each kind of notice anew. While the node is down, the notices stay as they were."""
        settings, report, now = self._settings, self._context.troubles.notice, time.time()
        tailnet = self._current.value.bus.tailnet.value
        if not (tailnet and (node := tailnet.running_node)) or self._context.stopping.value:
            return
        prefs, grants = tailnet.prefs, tailnet.grants
        report(Kind.KEY_EXPIRY, node_notices.expiring_key(grants, now))
        report(Kind.ROUTE_APPROVAL, node_notices.unapproved_routes(prefs, grants), APPROVAL_SECONDS)
        report(Kind.EXIT_NODE_APPROVAL, node_notices.unapproved_exit_node(prefs, grants), APPROVAL_SECONDS)
        report(Kind.SERVICE_APPROVAL, node_notices.unapproved_services(prefs, grants), APPROVAL_SECONDS)
        report(Kind.NAME, node_notices.other_name(prefs, node, socket.gethostname()), APPROVAL_SECONDS)
        report(Kind.DAEMON_HEALTH, node_notices.daemon_warnings(tailnet.health, settings.daemon_log), WARNING_SECONDS)
        ends = {each.domain: each.expires for each in self._shared.certificates() if each.expires}
        report(Kind.CERTIFICATE_EXPIRY, serve_notices.expiring_certificates(ends, now, settings))
        if config := self.serve_config():
            report(Kind.BACKEND, serve_notices.dead_backends(config, self.probes.value, settings))
            report(Kind.FUNNEL, serve_notices.closed_funnels(config, grants), APPROVAL_SECONDS)

    async def _keep_looking(self) -> NoReturn:
        await asyncio.sleep(UNHURRIED_SECONDS)
        while True:
            changes = Changes(self._current.value.served, self._served_by_hand, self._context.readiness_asked_at)
            await self._read_served_by_hand()
            if not self._settings.cert_share and (config := self.serve_config()):
                await self._read_expiries(config.tls_domains())
            await changes.wait(until_tick(LOOK_SECONDS))

    async def _keep_probing(self) -> NoReturn:
        while True:
            await asyncio.sleep(APP_START_SECONDS)
            changes, backends = Changes(self._current.value.served, self._served_by_hand), self._backends()
            while not changes:
                if backends:
                    with suppress(Shortage), naming_shortages():  # The prober may have yet to be imported.
                        await self._prober.look_at(backends)
                await changes.wait(until_tick(PROBE_SECONDS) if backends else None)

    def _backends(self) -> set[str]:
        config = self.serve_config()
        return {route.backend for route in config.routes()} if config else set()

    @cached_property
    def _prober(self) -> Prober:
        return late.make_prober(self._backends, self.probes, as_daemon=not self._settings.userspace)

    async def _read_served_by_hand(self) -> None:
        if not self._settings.serves:
            with suppress(Problem):
                raw = await self._context.api.serve_config()
                if len(raw) > len("null\n") or self._served_by_hand.value:
                    self._served_by_hand.set(await asyncio.to_thread(parse_stored, raw))

    async def _read_expiries(self, domains: set[str]) -> None:
        if not domains:
            self._shared.expiries.set({})
        elif not self._secret:
            self._shared.expiries.set(await expiries_under(self._settings.daemon_directory, domains))
        elif (stored := await self._secret.keys_for_audit()) is not None:
            self._shared.expiries.set(expiries_in(stored, domains))
