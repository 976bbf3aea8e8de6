"""What the bus never tells: whether tailscaled still answers, and hears the control server."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log, sockets
from containerboot.base.addresses import of_family
from containerboot.base.converge import TICK_SECONDS, Stopwatch, until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.settings.model import Settings
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import CALL_SECONDS, LocalApi, Status
from containerboot.tailscale.process import DaemonEnded
from containerboot.tailscale.tailnet import Node

POLL_SECONDS = TICK_SECONDS
RECHECK_SECONDS = 2
ANSWER_SECONDS = 5
MISSES = 3  # A reconnection, or a container that was paused, takes a moment and is no trouble.
# While the API server hangs, each write to the state Secret blocks tailscaled for 30 s, and a login makes three.
LONGEST_WRITE_SECONDS = 95
DEADLOCK_SECONDS = 300
LISTEN_SECONDS = 30  # From its launch. It listens before it opens its state, so no API server can hold that up.
DAEMON = Source(Topic.DAEMON)
CONTROL = Source(Topic.CONTROL)


class StatusCall:
    """One status request at a time, shared by all who ask, so that probes cannot pile up on a stuck daemon."""

    def __init__(self, api: LocalApi) -> None:
        self._api = api
        self._call: asyncio.Task[Status | str] | None = None
        self._waited = Stopwatch(0)

    @property
    def waited_seconds(self) -> float:
        return self._waited.read()

    async def result(self, timeout_seconds: float) -> Status | str | None:
        """Return tailscaled's status, or why the request failed, or None while there is no answer yet."""
        if self._call is None or self._call.done():
            self._call = asyncio.create_task(self._ask())
            self._waited = Stopwatch(2 * ANSWER_SECONDS + 1)
        call = self._call
        await asyncio.wait([call], timeout=timeout_seconds)
        return call.result() if call.done() else None

    async def why_dead(self, *, has_secret: bool) -> str:
        """Return why /livez fails, within the kubelet's 5 s. A short wait for the API server is no failure."""
        status = await self.result(3)
        if status is not None:
            return status if isinstance(status, str) else ""
        if has_secret and self.waited_seconds < LONGEST_WRITE_SECONDS and await self._api.is_responsive(1):
            return ""
        return f"it has not answered for {self.waited_seconds:.0f} s"

    async def _ask(self) -> Status | str:
        try:
            return await self._api.status(timeout_seconds=2 * DEADLOCK_SECONDS)
        except Problem as error:
            return str(error)


async def watch_daemon(
    api: LocalApi,
    status_call: StatusCall,
    bus: Bus,
    troubles: Troubles,
    store_is_reachable: Callable[[], Awaitable[bool]],
) -> NoReturn:
    failures = offline = 0
    while True:
        await asyncio.sleep(RECHECK_SECONDS if 0 < max(failures, offline) < MISSES else until_tick(POLL_SECONDS))
        status = await _await_answer(api, status_call, troubles, store_is_reachable)
        failures = failures + 1 if isinstance(status, str) else 0
        troubles.set(
            DAEMON, f"{status}. If this lasts, restart the container." if failures >= MISSES else "", gist="fails"
        )
        if isinstance(status, str):
            continue
        offline = offline + 1 if bus.node.value and not status.is_online else 0
        troubles.set(CONTROL, _why_offline(bus) if offline >= MISSES else "")


async def await_socket(path: str, is_overdue: Fact[bool], *, has_deadline: bool) -> None:
    """Wait until tailscaled accepts connections. The socket's file proves nothing: an earlier run may have left it."""
    delay_seconds = 0.002
    waited = Stopwatch(1)
    while True:
        with suppress(OSError):  # With no descriptor left, we cannot ask.
            if sockets.accepts_connections(path):
                return is_overdue.set(False)
            is_overdue.set(waited.read() > LISTEN_SECONDS / 2)
            if waited.read() > LISTEN_SECONDS and not has_deadline and await asyncio.to_thread(log.flush, 1):
                raise DaemonEnded(f"has not opened its socket in {LISTEN_SECONDS:g} s")
        await asyncio.sleep(delay_seconds)
        delay_seconds = min(delay_seconds * 1.2, 0.1)


async def _await_answer(
    api: LocalApi, status_call: StatusCall, troubles: Troubles, store_is_reachable: Callable[[], Awaitable[bool]]
) -> Status | str:
    silences = 0
    while (status := await status_call.result(ANSWER_SECONDS)) is None:
        silences = 0 if await api.is_responsive(ANSWER_SECONDS) else silences + 1
        if silences or status_call.waited_seconds > CALL_SECONDS:
            troubles.set(DAEMON, "tailscaled does not answer. If this lasts, it is started again.")
        # One that only waits for the API server still forwards packets, and could not be started again.
        is_stuck = silences >= MISSES or (status_call.waited_seconds > DEADLOCK_SECONDS and await store_is_reachable())
        # A log that nobody reads blocks it too, and would block the next one at its start.
        if is_stuck and await asyncio.to_thread(log.flush, 1):
            raise DaemonEnded("stopped answering")
    return status


def _why_offline(bus: Bus) -> str:
    if (generation := bus.generation.value) and generation.reports_deletion:
        return "The control server is not talking to this node: it cannot be reached. Check the way to it."
    return (
        "The control server is not talking to this node. Check the way to it. If it answers that the device was"
        " deleted, the node logs in again by itself."
    )


def tunnel_is_bare(settings: Settings, node: Node) -> bool:
    """Return whether the tunnel lacks its address. After a race at its start, v1.94 says Running and never sets it."""
    return not settings.userspace and bool(of_family(node.addresses, 4)) and sockets.lacks_ipv4(settings.tunnel)
