"""Working out the notices from what the features and tailscaled's bus have found."""

import asyncio
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Problem, Shortage, naming_shortages
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.certificates.stored import expiring_certificates
from containerboot.features.context import Context, DaemonRun
from containerboot.run.wiring import Features
from containerboot.serve import notices as serve_notices
from containerboot.tailscale import notices as node_notices
from containerboot.tailscale.localapi import Status
from containerboot.tailscale.resolv_conf import RESTORED

PASS_SECONDS = TICK_SECONDS
APPROVAL_SECONDS = 5  # An automatic approval, or a new name, takes a moment.
WARNING_SECONDS = 60  # Most of tailscaled's warnings pass by themselves.
ANSWER_SECONDS = 2.5
ROUTERS_SECONDS = 120
RESTORED_SECONDS = 600  # How long the notice on a resolv.conf that we restored lasts.


class Noticer(Feature):
    def __init__(
        self, context: Context, features: Features, current: Fact[DaemonRun], dns_notices: Mapping[str, str]
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._features = features
        self._current = current
        self._dns_notices = dns_notices
        self._routes_of_peers: set[str] = set()
        self._routes_are_fresh_until = 0.0

    def container_loops(self) -> Iterator[Job]:
        self._context.troubles.notice(Kind.DNS, self._dns_notices)
        if RESTORED in self._dns_notices:
            yield self._end_restored_notice()
        if self._settings.serve_config:
            yield self._forget_old_sites()

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_current()

    async def look_now(self) -> Status | None:
        """Update the notices for `status` or /metrics, and return tailscaled's status if it answers in time."""

        async def probe() -> None:
            with suppress(TimeoutError, Shortage), naming_shortages():
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._features.sites.look_now()
                    await self._features.backends.probe_now()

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
            await Changes(self._features.serve_file).wait()
            if not self._current.value.bus.node.value:
                for kind in (Kind.BACKEND, Kind.FUNNEL):
                    self._context.troubles.notice(kind, {})

    async def _keep_current(self) -> NoReturn:
        await asyncio.sleep(UNHURRIED_SECONDS)
        run = self._current.value
        features = self._features
        of_daemon = run.bus.node, run.bus.prefs, run.bus.grants, run.served
        of_sites = features.sites.by_hand, features.backends.probes
        while True:
            changes = Changes(*of_daemon, *of_sites, features.certificates.stored, features.certificates.held)
            await self._look_for_other_routers(run)
            self._update()
            await changes.wait(until_tick(PASS_SECONDS))

    async def _look_for_other_routers(self, run: DaemonRun) -> None:
        """Find out whether this node is a standby. The list of peers may be long, so it is seldom read."""
        prefs = run.bus.prefs.value
        routes = set(node_notices.unconfirmed_routes(prefs, run.bus.grants.value)) if prefs else set()
        if not routes:
            self._routes_are_fresh_until = 0
        elif time.monotonic() >= self._routes_are_fresh_until:
            with suppress(Problem, TimeoutError):
                peers = await asyncio.wait_for(self._context.api.peers(), ANSWER_SECONDS)
                self._routes_of_peers = routes & {route for peer in peers for route in peer.routes or ()}
            self._routes_are_fresh_until = time.monotonic() + ROUTERS_SECONDS

    def _update(self) -> None:
        """Report each kind of notice anew. While the node is down, the notices stay as they were."""
        settings = self._settings
        report = self._context.troubles.notice
        now = time.time()
        tailnet = self._current.value.bus.tailnet.value
        if not (tailnet and (node := tailnet.running_node)) or self._context.stopping.value:
            return
        prefs = tailnet.prefs
        grants = tailnet.grants
        report(Kind.KEY_EXPIRY, node_notices.expiring_key(prefs, grants, now))
        report(
            Kind.ROUTE_APPROVAL, node_notices.route_approvals(prefs, grants, self._routes_of_peers), APPROVAL_SECONDS
        )
        report(Kind.EXIT_NODE_APPROVAL, node_notices.exit_node_approval(prefs, grants), APPROVAL_SECONDS)
        report(Kind.SERVICE_APPROVAL, node_notices.unapproved_services(prefs, grants), APPROVAL_SECONDS)
        report(Kind.TAGS, node_notices.ignored_tags(prefs, grants), APPROVAL_SECONDS)
        report(Kind.NAME, node_notices.other_name(prefs, node, socket.gethostname()), APPROVAL_SECONDS)
        report(Kind.DAEMON_HEALTH, node_notices.daemon_warnings(tailnet.health, settings.daemon_log), WARNING_SECONDS)
        report(Kind.CERTIFICATE_EXPIRY, expiring_certificates(self._features.certificates.known(), now, settings))
        if config := self._features.sites.in_force(self._current.value):
            report(Kind.BACKEND, serve_notices.dead_backends(config, self._features.backends.probes.value, settings))
            report(Kind.FUNNEL, serve_notices.closed_funnels(config, grants), APPROVAL_SECONDS)
