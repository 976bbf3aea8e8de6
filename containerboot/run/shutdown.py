"""Withdraw Services, leave time for failover, wait for whole state, and stop tailscaled, all within one deadline."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from containerboot.base import log, sysctls
from containerboot.base.errors import Problem
from containerboot.base.facts import Fact
from containerboot.features.context import DaemonRun
from containerboot.forward.ruleset import Ruleset
from containerboot.run import late
from containerboot.run.wiring import Features
from containerboot.settings.model import Settings
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.state import state_is_whole
from containerboot.tailscale.supervised import SupervisedDaemon
from containerboot.tailscale.tailnet import State

if TYPE_CHECKING:
    from containerboot.forward.tables import Tables
    from containerboot.kube.secret import StateSecret

# Seconds from the signal to SIGTERM and to SIGKILL. Kubernetes kills the container at 30 s, and Docker at 10 s.
KUBERNETES_LIMITS = (25, 28)
DOCKER_LIMITS = (7, 9)
LOGIN_IN_FLIGHT_SECONDS = 5
AFTER_DRAIN_SECONDS = 2
LOGOUT_SECONDS = 5
PARK_SECONDS = 0.5  # Past the time for tailscaled's SIGKILL.
LOOK_SECONDS = 0.2
QUIET_SECONDS = 1
SETTLE_SECONDS = 1  # A sibling stores its prefs a moment before the control server and its clients know of them.
ASK_SECONDS = 4
SHORTEST_FAILOVER_SECONDS = 3


class Shutdown:
    """The steps of a stop. HTTP keeps answering. A step that fails is logged and skipped."""

    def __init__(self, settings: Settings, api: LocalApi, features: Features, current: Fact[DaemonRun]) -> None:
        self._settings = settings
        self._api = api
        self._secret = features.state.secret
        self._features = features.all
        self._advertising = features.advertising
        self._current = current
        self._term_seconds, self._kill_seconds = KUBERNETES_LIMITS if settings.api_server else DOCKER_LIMITS
        # Whoever asks for a longer drain has also given the container longer to stop.
        self._started = time.monotonic() + max(0, settings.drain_seconds + AFTER_DRAIN_SECONDS - self._term_seconds)

    async def wind_down(self) -> None:
        daemon = self._current.value.live_daemon
        tailnet = self._current.value.bus.tailnet.value
        if daemon is None:
            return
        if tailnet:
            await self._step(
                "withdraw Services", self._drain(daemon, has_clients=bool(tailnet.running_node)), self._term_seconds
            )
        if self._secret and self._secret.writable:
            # Before a login, tailscaled stores only its machine key, and no wait would make that whole.
            is_logged_in = tailnet and tailnet.state not in (State.NoState, State.NeedsLogin)
            seconds = self._term_seconds if is_logged_in else LOGIN_IN_FLIGHT_SECONDS
            await self._step("check the state Secret", self._await_whole_state(daemon), seconds)

    async def reset_connections(self, rules: Ruleset) -> None:
        """Tell both ends of what is still forwarded. A host's network lasts, so its connections outlive a restart."""
        run = self._current.value
        is_router = bool(run.bus.prefs.value and run.bus.prefs.value.advertise_routes)
        if (rules.forwards or is_router) and run.live_daemon and not sysctls.is_hosts_network():
            seconds = self._kill_seconds - 1
            reset = partial(late.reset_connections, rules, is_router=is_router, deadline=self._started + seconds - 0.2)
            await self._step("reset the forwarded connections", asyncio.to_thread(reset), seconds)

    async def log_out(self) -> None:
        async def step() -> None:
            await self._api.log_out()
            log.info("Logged out")

        if self._current.value.live_daemon and self._current.value.bus.tailnet.value:
            seconds = min(time.monotonic() - self._started + LOGOUT_SECONDS, self._kill_seconds - 1)
            await self._step("log out", step(), seconds)

    async def stop_daemon(self) -> None:
        daemon = self._current.value.live_daemon
        if daemon and not await daemon.stop(self._started + self._kill_seconds - time.monotonic()):
            log.warning("tailscaled did not stop in time, so it was killed.")

    async def park_rules(self, tables: "Tables", rules: Ruleset) -> None:
        """End our forwards. They come ahead of others' rules, so they would take the traffic of another image."""
        if rules.forwards:
            seconds = self._kill_seconds + PARK_SECONDS
            await self._step("end the forwards", tables.replace(rules.parked(), afresh=True), seconds)

    async def undo_features(self) -> None:
        for feature in self._features:
            await self._step("remove our rules", feature.after_stop(), self._kill_seconds + PARK_SECONDS)

    async def _step(self, what: str, step: Awaitable[None], seconds_from_start: float) -> None:
        try:
            async with asyncio.timeout(self._started + seconds_from_start - time.monotonic()):
                await step
        except (Problem, TimeoutError) as error:
            log.warning(f"Could not {what} before stopping: {str(error) or 'time ran out'}")

    async def _drain(self, daemon: SupervisedDaemon, *, has_clients: bool) -> None:
        """Hand this node's Services over if another replica can take them, withdraw them, and serve for a while."""
        api = self._api
        settings = self._settings
        if not (services := (await api.prefs()).advertised):
            return
        end = self._started + self._term_seconds - AFTER_DRAIN_SECONDS
        meter = _TrafficMeter(api)
        is_alone = False
        if has_clients and settings.is_replica and self._secret:
            await meter.quiet_seconds()
            failover_seconds = settings.drain_seconds if settings.drain_is_set else SHORTEST_FAILOVER_SECONDS
            is_alone = await self._hand_over(self._secret, daemon, services, end - failover_seconds)
        await self._advertising.withdraw_all_but(frozenset())
        if not has_clients:
            return
        self._current.value.has_withdrawn.set(settings.is_replica and not is_alone)
        seconds = min(settings.drain_seconds, end - time.monotonic())
        withdrew = f"Withdrew {log.some_of(services)}."
        if not is_alone or settings.drain_is_set:
            log.info(f"{withdrew} Serving for {round(seconds, 1):g} s more, while clients fail over.")
            await daemon.exit(seconds)
            return
        log.info(f"{withdrew} There is no other replica, so this stops once traffic has ceased.")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while daemon.is_running and await meter.quiet_seconds() < QUIET_SECONDS:
                    await daemon.exit(LOOK_SECONDS)

    async def _await_whole_state(self, daemon: SupervisedDaemon) -> None:
        assert self._secret
        delay_seconds = 0.1
        while not state_is_whole(await self._secret.keys()):
            if await daemon.exit(delay_seconds) is not None:
                return
            delay_seconds = min(delay_seconds * 2, 2)

    async def _hand_over(
        self, secret: "StateSecret", daemon: SupervisedDaemon, services: frozenset[str], latest: float
    ) -> bool:
        """Withdraw each Service once another replica runs and advertises it, and return when the last is due.

        Return True only if there is known to be no other replica.
        """
        covered_since: dict[str, float] = {}
        has_said = False
        while daemon.is_running:
            try:
                async with asyncio.timeout(min(ASK_SECONDS, max(latest - time.monotonic(), SETTLE_SECONDS))):
                    theirs = await secret.advertised_by_siblings()
            except (Problem, TimeoutError) as error:
                if not has_said:
                    log.info(f"The other replicas cannot be seen: {str(error) or 'the API server gave no answer'}")
                    break
                theirs = frozenset()  # A moment ago they were not ready.
            if theirs is None:
                return True
            now = time.monotonic()
            lacking = services - theirs
            covered_since = {service: covered_since.get(service, now) for service in services & theirs}
            due = {service for service, since in covered_since.items() if now - since >= SETTLE_SECONDS}
            if due == services:
                break
            if now + 2 * LOOK_SECONDS >= latest:
                if lacking:
                    log.warning(f"No other replica advertises {log.some_of(lacking)} yet, and this one must stop.")
                break
            if due:
                services -= due
                await self._advertising.withdraw_all_but(services)
                log.info(f"Withdrew {log.some_of(due)}, which another replica advertises")
            if lacking and not has_said:
                log.info(f"Advertising on until another replica runs and advertises {log.some_of(lacking)}")
                has_said = True
            await daemon.exit(2 * LOOK_SECONDS)
        return False


class _TrafficMeter:
    def __init__(self, api: LocalApi) -> None:
        self._api = api
        self._carried = -1.0
        self._since = 0.0

    async def quiet_seconds(self) -> float:
        """Return for how long tailscaled has carried nothing."""
        try:
            carried = await self._api.bytes_carried()
        except Problem:
            carried = -1
        if carried != self._carried or carried < 0:
            self._carried = carried
            self._since = time.monotonic()
        return time.monotonic() - self._since
