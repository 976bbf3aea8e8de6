"""Withdraw Services, leave time for failover, wait for whole state, and stop tailscaled, all within one deadline."""

import asyncio
import signal
from collections.abc import Awaitable

from containerboot.base import log
from containerboot.base.errors import Problem
from containerboot.kube.plan import state_is_whole
from containerboot.run.stores import Runtime
from containerboot.tailscale.tailnet import State

# Seconds from the signal to SIGTERM and to SIGKILL. Kubernetes kills the container at 30 s, and Docker at 10 s.
KUBERNETES_LIMITS, DOCKER_LIMITS = (25, 28), (7, 9)
LOGIN_IN_FLIGHT_SECONDS = 5


async def shut_down(runtime: Runtime) -> None:
    """Rules stay in place and HTTP keeps answering. A step that fails is logged and skipped."""
    runtime.store.update(stopping=True)
    daemon, settings = runtime.live_daemon, runtime.settings
    if daemon is None:
        return
    term_seconds, kill_seconds = KUBERNETES_LIMITS if settings.api_server else DOCKER_LIMITS
    # Whoever asks for a longer drain has also given the container longer to stop.
    started = asyncio.get_running_loop().time() + max(0, settings.drain_seconds + 2 - term_seconds)
    tailnet = runtime.store.snapshot.tailnet
    if tailnet:
        await _step("withdraw Services", _drain(runtime), started + term_seconds)
    if runtime.writable_secret:
        # Before a login, tailscaled stores only its machine key, and no wait would make that whole.
        is_logged_in = tailnet and tailnet.state not in (State.NoState, State.NeedsLogin)
        deadline = started + (term_seconds if is_logged_in else LOGIN_IN_FLIGHT_SECONDS)
        await _step("check the state Secret", _await_whole_state(runtime), deadline)
    daemon.send(signal.SIGTERM)
    if await runtime.daemon_exit(started + kill_seconds - asyncio.get_running_loop().time()) is None:
        log.warning("tailscaled did not stop in time, so it is killed.")
        await runtime.kill_daemon()


async def _step(what: str, step: Awaitable[None], deadline: float) -> None:
    try:
        async with asyncio.timeout_at(deadline):
            await step
    except (Problem, TimeoutError) as error:
        log.warning(f"Could not {what} before stopping: {str(error) or 'time ran out'}")


async def _drain(runtime: Runtime) -> None:
    advertised = (await runtime.api.prefs()).advertised
    if advertised:
        await runtime.api.set_pref("AdvertiseServices", [])
        seconds = runtime.settings.drain_seconds
        log.info(f"Withdrew {', '.join(sorted(advertised))}. Serving for {seconds:g} s more, while clients fail over.")
        await runtime.daemon_exit(seconds)


async def _await_whole_state(runtime: Runtime) -> None:
    assert runtime.secret
    delay_seconds = 0.1
    while not state_is_whole(await runtime.secret.read() or {}):
        if await runtime.daemon_exit(delay_seconds) is not None:
            return
        delay_seconds = min(delay_seconds * 2, 2)
