"""Withdraw Services, leave time for failover, wait for whole state, and stop tailscaled, all within one deadline."""

import asyncio
import time
from collections.abc import Awaitable

from containerboot.base import log
from containerboot.base.errors import Problem
from containerboot.run.stores import Lasting, Parts
from containerboot.tailscale.state import state_is_whole
from containerboot.tailscale.tailnet import State, Tailnet
from containerboot.tailscale.watchdog import SupervisedDaemon

# Seconds from the signal to SIGTERM and to SIGKILL. Kubernetes kills the container at 30 s, and Docker at 10 s.
KUBERNETES_LIMITS, DOCKER_LIMITS = (25, 28), (7, 9)
LOGIN_IN_FLIGHT_SECONDS = 5
AFTER_DRAIN_SECONDS = 2
LOGOUT_SECONDS = 5


class Shutdown:
    """Rules stay in place and HTTP keeps answering. A step that fails is logged and skipped."""

    def __init__(self, parts: Parts, lasting: Lasting) -> None:
        self._parts, self._lasting = parts, lasting
        self._term_seconds, self._kill_seconds = KUBERNETES_LIMITS if parts.settings.api_server else DOCKER_LIMITS
        # Whoever asks for a longer drain has also given the container longer to stop.
        self._started = time.monotonic() + max(
            0, parts.settings.drain_seconds + AFTER_DRAIN_SECONDS - self._term_seconds
        )

    async def wind_down(self) -> None:
        daemon, tailnet = self._lasting.live_daemon, self._lasting.life.bus.tailnet.value
        if daemon is None:
            return
        if tailnet:
            await self._step("withdraw Services", self._drain(daemon, tailnet), self._term_seconds)
        if self._parts.writable_secret:
            # Before a login, tailscaled stores only its machine key, and no wait would make that whole.
            is_logged_in = tailnet and tailnet.state not in (State.NoState, State.NeedsLogin)
            seconds = self._term_seconds if is_logged_in else LOGIN_IN_FLIGHT_SECONDS
            await self._step("check the state Secret", self._await_whole_state(daemon), seconds)

    async def log_out(self) -> None:
        async def step() -> None:
            await self._parts.api.log_out()
            log.info("Logged out")

        if self._lasting.live_daemon and self._lasting.life.bus.tailnet.value:
            seconds = min(time.monotonic() - self._started + LOGOUT_SECONDS, self._kill_seconds - 1)
            await self._step("log out", step(), seconds)

    async def stop_daemon(self) -> None:
        daemon = self._lasting.live_daemon
        if daemon and not await daemon.stop(self._started + self._kill_seconds - time.monotonic()):
            log.warning("tailscaled did not stop in time, so it was killed.")

    async def _step(self, what: str, step: Awaitable[None], seconds_from_start: float) -> None:
        try:
            async with asyncio.timeout(self._started + seconds_from_start - time.monotonic()):
                await step
        except (Problem, TimeoutError) as error:
            log.warning(f"Could not {what} before stopping: {str(error) or 'time ran out'}")

    async def _drain(self, daemon: SupervisedDaemon, tailnet: Tailnet) -> None:
        if services := (await self._parts.api.prefs()).advertised:
            from containerboot.run.drain import drain  # Most nodes have no Service.

            end = self._started + self._term_seconds - AFTER_DRAIN_SECONDS
            await drain(self._parts, self._lasting, daemon, services, end, has_clients=bool(tailnet.running_node))

    async def _await_whole_state(self, daemon: SupervisedDaemon) -> None:
        assert self._parts.secret
        delay_seconds = 0.1
        while not state_is_whole(await self._parts.secret.keys()):
            if await daemon.exit(delay_seconds) is not None:
                return
            delay_seconds = min(delay_seconds * 2, 2)
