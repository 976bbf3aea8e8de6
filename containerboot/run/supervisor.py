"""The event loop's outer scope: it runs one tailscaled after another until a stop, and then shuts down."""

import asyncio
import gc
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from containerboot import init
from containerboot.base import log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal
from containerboot.base.facts import Fact
from containerboot.base.tasks import Threads, start_loop, task_group
from containerboot.features import UNHURRIED_SECONDS
from containerboot.features.context import Context, DaemonRun
from containerboot.features.exit_node import WHY_IT_ENDS
from containerboot.run import late
from containerboot.run.boot import Boot
from containerboot.run.health import Health
from containerboot.run.launch import Prepared
from containerboot.run.notices import Noticer
from containerboot.run.routes import Routes
from containerboot.run.shutdown import Shutdown
from containerboot.run.wiring import make_features
from containerboot.tailscale.process import CleanExit, Daemon, DaemonEnded
from containerboot.tailscale.supervised import SupervisedDaemon

CRASH_LIMIT = 5
CRASH_WINDOW_SECONDS = 300
REPAIR_STOP_SECONDS = 5
SHORTEST_REPAIR_SECONDS = 2


class Supervisor:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._context = context = Context(prepared.settings, has_wrapper=prepared.has_wrapper)
        self._current = Fact(DaemonRun(context, None))
        features = make_features(context, prepared.preflight_result, self._current)
        noticer = Noticer(context, features, self._current, prepared.dns_notices)
        self._features = features._replace(all=(*features.all, noticer))
        self._health = Health(context, self._current, features)
        self._routes = Routes(context, self._health, noticer, features, self._current)

    def run(self, daemon: Daemon | None) -> None:
        """Return after a stop that is no failure. `daemon` is a tailscaled that was launched early."""
        # Not asyncio.run: at its end that waits for threads, which may be stuck in a lookup.
        asyncio.new_event_loop().run_until_complete(self._run(daemon))

    async def _run(self, daemon: Daemon | None) -> None:
        settings = self._context.settings
        stopping = self._context.stopping
        self._current.value.daemon = SupervisedDaemon(daemon) if daemon else None
        for number in init.STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set, True)
        init.unblock_signals()
        asyncio.get_running_loop().set_default_executor(Threads())
        log.debug("Supervisor loaded")
        gc.freeze()
        gc.enable()

        work = asyncio.create_task(self._work())
        signal = asyncio.create_task(stopping.until(bool))
        await asyncio.wait([work, signal], return_when=asyncio.FIRST_COMPLETED)
        is_asked_for = stopping.value
        stopping.set(True)
        if is_asked_for:
            log.info("Stop signal received")
        if not self._current.value.is_logged_in:
            work.cancel()
        shutdown = Shutdown(settings, self._context.api, self._features, self._current)
        await shutdown.wind_down()  # Rules are still kept in force meanwhile.
        work.cancel()
        await asyncio.wait([work])
        failure = None if work.cancelled() else work.exception()
        if is_asked_for and isinstance(failure, Fatal):
            failure = None
        if failure and (last := self._current.value.daemon):
            await last.show_last_lines()
        if is_asked_for and self._features.tables and (firewall := self._current.value.firewall.value):
            await shutdown.reset_connections(firewall.rules)
        # A failure must not cost a node the identity that it has stored.
        if settings.logs_out and (is_asked_for or settings.state_is_in_memory):
            await shutdown.log_out()
        last_steps = [shutdown.stop_daemon()]
        if is_asked_for and self._features.tables and (commit := self._features.commit.value):
            last_steps.append(shutdown.park_rules(self._features.tables, commit.rules))
        await asyncio.gather(*last_steps)
        if is_asked_for:
            await shutdown.undo_features()
        if failure:
            raise failure

    async def _work(self) -> None:
        await self._routes.start(self._prepared.local_listener, self._prepared.health_listener)
        with suppress(CleanExit):
            async with task_group() as tasks:
                for feature in self._features.all:
                    for loop in feature.container_loops():
                        start_loop(tasks, loop, type(feature).__name__)
                for loop in self._features.state.publishing_loops(self._current):
                    start_loop(tasks, loop)
                start_loop(tasks, self._health.log_lasting_lacks())
                start_loop(tasks, self._remove_leftovers())
                await self._restart_on_crash()

    async def _remove_leftovers(self) -> None:
        await asyncio.sleep(UNHURRIED_SECONDS)
        settings = self._context.settings
        troubles = self._context.troubles
        await retry(troubles, "look for leftovers", partial(late.remove_leftovers, settings, troubles))
        self._context.leftovers_are_gone.set(True)

    async def _restart_on_crash(self) -> NoReturn:
        """Run tailscaled, and start it again whenever it ends.

        A restart of the container would do the same, but apps that share our network would lose that network.
        """
        crashes: list[float] = []
        while True:
            run = self._current.value
            began = time.monotonic()
            try:
                await Boot(self._prepared, self._context, self._features, run).run_daemon()
            except DaemonEnded as error:
                ended = error
            if self._context.stopping.value:
                raise CleanExit
            if ended.was_killed:
                self._features.capacity.note_kill()
            if not ended.is_repair:
                crashes = [*(at for at in crashes if at > time.monotonic() - CRASH_WINDOW_SECONDS), time.monotonic()]
                if daemon := run.live_daemon:
                    await daemon.kill()
                if run.daemon:
                    await run.daemon.show_last_lines()
            if len(crashes) >= CRASH_LIMIT:
                fix = "Correct what its own lines above name"
                if ended.was_killed:
                    fix = "Raise the container's memory limit"
                raise Fatal(
                    f"tailscaled {ended}, its {CRASH_LIMIT}th failure in {CRASH_WINDOW_SECONDS // 60} minutes. {fix}."
                )
            if self._context.settings.ends_with_tunnel and run.has_booted:
                raise Fatal(f"tailscaled {ended}. {WHY_IT_ENDS}")
            if self._context.has_wrapper and run.has_booted:
                raise Fatal(
                    f"tailscaled {ended}. A script started containerboot, and what it did after that may be lost, so"
                    " the container ends for it to run again. Give the container a restart policy."
                )
            log.warning(f"tailscaled {ended}. Starting it again.")
            self._current.set(DaemonRun(self._context, run.daemon, before=run))
            if ended.is_repair:
                if daemon := run.live_daemon:
                    await daemon.stop(REPAIR_STOP_SECONDS)
                await asyncio.sleep(began + SHORTEST_REPAIR_SECONDS - time.monotonic())
            else:
                await asyncio.sleep(0.25 * (2 ** (len(crashes) - 1) - 1))
