"""Small receive buffers, and the notices on limits: memory, ports, descriptors, and the table of connections."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base import cgroups, limits, log, sysctls
from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Shortage, naming_shortages
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.capacity import gauges
from containerboot.features.capacity.prepare import choose_receive_buffer
from containerboot.features.context import Context, DaemonRun

LOOK_SECONDS = TICK_SECONDS
LASTING_SECONDS = 60  # A notice outlasts its cause, so that it becomes an Event and bursts do not make it flap.
KILL_SECONDS = 3600  # A kill leaves no other sign.
FAILED_INSERTS = 20  # Between two looks.


class Capacity(Feature):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._notices: dict[str, tuple[str, float]] = {}  # By subject, each with its end.
        self._kills = 0
        self._failed_inserts: int | None = None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_looking(run)
        yield self._keep_buffers_small(run)

    def note_kill(self) -> None:
        """Call it when tailscaled has been killed, and it tells whether that was for memory."""
        kills = cgroups.count_memory_kills()
        if kills > self._kills:
            self._kills = kills
            limit = cgroups.read_limits().memory_bytes
            cause = (
                f"at the container's limit of {limit // limits.MIB} MiB. Raise that"
                if limit
                else "on the host. Free some"
            )
            self._note(
                "memory",
                f"The kernel killed tailscaled, and so cut every connection, as memory ran out {cause}.",
                KILL_SECONDS,
            )

    async def _keep_buffers_small(self, run: DaemonRun) -> None:
        await asyncio.sleep(UNHURRIED_SECONDS)
        with suppress(Shortage), naming_shortages():  # tailscaled works with its own buffers too.
            size = choose_receive_buffer(self._context.settings)
            if size and run.daemon:
                await self._shrink_each_new_socket(run, run.daemon.process.pid, size)

    async def _shrink_each_new_socket(self, run: DaemonRun, pid: int, size: int) -> None:
        """tailscaled opens new ones when the network changes. It returns if the first are small, or out of reach."""
        from containerboot.features.capacity.receive_buffers import are_still_open, shrink  # With ctypes and psutil.

        shrunk = await asyncio.to_thread(shrink, pid, size)
        if not shrunk:
            return
        log.info(f"To save CPU within the memory limit, tailscaled's UDP sockets now buffer {size // 1024} KiB")
        while True:
            run.receive_buffer_bytes.set(size if shrunk else None)
            await asyncio.sleep(until_tick(LOOK_SECONDS))
            if not (shrunk and are_still_open(shrunk)):
                shrunk = await asyncio.to_thread(shrink, pid, size)

    async def _keep_looking(self, run: DaemonRun) -> NoReturn:
        while True:
            await asyncio.sleep(until_tick(LOOK_SECONDS))
            with suppress(Shortage), naming_shortages():
                await self._look(run)

    async def _look(self, run: DaemonRun) -> None:
        settings = self._context.settings
        if daemon := run.live_daemon:
            self._note("descriptors", gauges.why_no_descriptors(daemon.process.pid))
        if sysctls.may_lack_ports():
            self._note("ports", await asyncio.to_thread(gauges.why_no_ports))
        if not settings.userspace:
            self._note("connections", gauges.why_flows_fail(has_failed_inserts=self._has_failed_inserts()))

    def _has_failed_inserts(self) -> bool:
        before = self._failed_inserts
        self._failed_inserts = None
        if int(sysctls.read("net.netfilter.nf_conntrack_count") or 0) >= gauges.FEWEST_FLOWS_FOR_NAT:
            from containerboot.forward.flow_table import failed_inserts  # Userspace mode never needs it.

            self._failed_inserts = failed_inserts()
        return before is not None and (self._failed_inserts or 0) - before >= FAILED_INSERTS

    def _note(self, subject: str, reason: str, seconds: float = 0) -> None:
        now = time.monotonic()
        if reason:
            self._notices[subject] = reason, now + (seconds or LASTING_SECONDS)
        self._notices = {each: notice for each, notice in self._notices.items() if notice[1] > now}
        self._context.troubles.notice(Kind.LIMIT, {each: notice[0] for each, notice in self._notices.items()})
