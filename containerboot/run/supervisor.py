"""The outer scope: read this first.

It holds the listeners, the inputs and shutdown. Inside it, one life of tailscaled follows another (see life.py).
"""

import asyncio
import gc
import time
from contextlib import suppress

from containerboot import init
from containerboot.base import log
from containerboot.base.errors import Fatal
from containerboot.base.tasks import task_group
from containerboot.run.life import live
from containerboot.run.preflight import Prepared
from containerboot.run.routes import start_listeners
from containerboot.run.shutdown import Shutdown
from containerboot.run.sources import Sources, make_parts
from containerboot.run.stores import Lasting, Life, Parts
from containerboot.tailscale.process import CleanExit, Daemon, DaemonEnded
from containerboot.tailscale.watchdog import SupervisedDaemon

CRASH_LIMIT, CRASH_WINDOW_SECONDS = 5, 300
REPAIR_STOP_SECONDS = 5
SHORTEST_REPAIR_SECONDS = 2


def supervise(prepared: Prepared, daemon: Daemon | None) -> None:
    """Return on a stop that is no failure."""
    # Not asyncio.run: at its end it waits for threads, which may be stuck in a lookup.
    asyncio.new_event_loop().run_until_complete(_run(prepared, daemon))


async def _run(prepared: Prepared, daemon: Daemon | None) -> None:
    parts = make_parts(prepared)
    lasting = Lasting(prepared.config, Life(parts.api))
    lasting.daemon = SupervisedDaemon(daemon) if daemon else None
    for number in init.STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, lasting.stopping.set, True)
    init.unblock_signals()
    log.debug("Supervisor loaded")
    gc.freeze()
    gc.enable()

    work, signal = asyncio.create_task(_work(parts, lasting)), asyncio.create_task(lasting.stopping.until(bool))
    await asyncio.wait([work, signal], return_when=asyncio.FIRST_COMPLETED)
    is_asked_for = lasting.stopping.value
    lasting.stopping.set(True)
    if is_asked_for:
        log.info("Stop signal received")
    if not lasting.life.is_logged_in:
        work.cancel()
    shutdown = Shutdown(parts, lasting)
    await shutdown.wind_down()  # Rules are still kept in force meanwhile.
    work.cancel()
    await asyncio.wait([work])
    failure = None if work.cancelled() else work.exception()
    if is_asked_for and isinstance(failure, Fatal):
        failure = None
    if failure and lasting.daemon:
        await lasting.daemon.show_last_lines()
    # A failure must not cost a node the identity that it has stored.
    if parts.settings.logs_out and (is_asked_for or parts.settings.state_is_in_memory):
        await shutdown.log_out()
    await shutdown.stop_daemon()
    if failure:
        raise failure


async def _work(parts: Parts, lasting: Lasting) -> None:
    sources = Sources(parts, lasting)
    await start_listeners(parts, lasting, sources.egress_hook)
    with suppress(CleanExit):
        async with task_group() as tasks:
            for job in sources.jobs:
                tasks.create_task(job)
            await _live_lives(parts, lasting)


async def _live_lives(parts: Parts, lasting: Lasting) -> None:
    """Start tailscaled again in place: apps that share our network would lose it in a container restart."""
    crashes: list[float] = []
    while True:
        began = time.monotonic()
        try:
            await live(parts, lasting)
        except DaemonEnded as error:
            ended = error
        if lasting.stopping.value:
            raise CleanExit
        if not ended.is_repair:
            crashes = [*(at for at in crashes if at > time.monotonic() - CRASH_WINDOW_SECONDS), time.monotonic()]
            if daemon := lasting.live_daemon:
                await daemon.kill()
            if lasting.daemon:
                await lasting.daemon.show_last_lines()
        if len(crashes) >= CRASH_LIMIT:
            fix = "Raise the container's memory limit" if ended.was_killed else "Correct what its own lines above name"
            raise Fatal(
                f"tailscaled {ended}, its {CRASH_LIMIT}th failure in {CRASH_WINDOW_SECONDS // 60} minutes. {fix}."
            )
        log.warning(f"tailscaled {ended}. Starting it again.")
        if lasting.life.is_logged_in and (prefs := lasting.life.bus.prefs.value):
            lasting.is_off_by_hand = prefs.is_off_by_hand
        lasting.life, lasting.daemon_restarts = Life(parts.api), lasting.daemon_restarts + 1
        if ended.is_repair:
            if daemon := lasting.live_daemon:
                await daemon.stop(REPAIR_STOP_SECONDS)
            await asyncio.sleep(began + SHORTEST_REPAIR_SECONDS - time.monotonic())
        else:
            await asyncio.sleep(0.25 * (2 ** (len(crashes) - 1) - 1))
