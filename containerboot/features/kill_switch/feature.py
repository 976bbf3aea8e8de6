"""Keeping the kill switch in force, whatever tailscaled is doing."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log
from containerboot.base.addresses import EXIT_ROUTES
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact, until
from containerboot.base.tasks import Job, Worker
from containerboot.base.troubles import Topic
from containerboot.features import Feature, Lack
from containerboot.features.context import Context, DaemonRun
from containerboot.features.kill_switch.apply import KillSwitchWriter
from containerboot.features.kill_switch.plan import KillSwitchRules
from containerboot.tailscale.localapi import ExitNode
from containerboot.tailscale.watchdog import Unseen

HOLD_SOCKET = "\0containerboot-kill-switch"  # native/hold.c starts the app once this abstract socket is bound.
_WHY_UNSEEN = {
    Unseen.NOT_CHECKED: "the exit node is not checked yet",
    Unseen.NOT_SET: "no exit node is set, so the kill switch stops the app's traffic. Restart, or set one",
    Unseen.NOT_VISIBLE: "the exit node is not visible. Check that it is in the tailnet, and that the ACLs allow it",
    Unseen.NO_ANSWER: "the exit node cannot be checked, since tailscaled does not answer",
}


class KillSwitch(Feature):
    def __init__(self, context: Context, writer: KillSwitchWriter) -> None:
        self._context, self._writer = context, writer
        self._rules_in_place = Fact(True)  # Preflight has written them.

    def container_loops(self) -> Iterator[Job]:
        yield self._context.keep(KillSwitchApplier(self._writer, self._rules_in_place), self._context.troubles)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield _release_apps(self._rules_in_place, run.exit_node)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if not self._rules_in_place.value:
            yield Lack(Topic.KILL_SWITCH, "the kill switch's rules are being put back", is_unhealthy=True)
        if fault := _why_unusable(run.exit_node.value):
            yield Lack(Topic.ROUTE, fault, is_unhealthy=True)


class KillSwitchApplier(Applier[KillSwitchRules]):
    topic = Topic.KILL_SWITCH
    failure = "The kill switch's rules cannot be written, so the app's traffic may leak"
    audit_seconds = 2  # Each moment without its rules is a leak.
    longest_retry_seconds = 1

    def __init__(self, writer: KillSwitchWriter, rules_in_place: Fact[bool]) -> None:
        self.inputs = ()
        self._writer, self._rules_in_place, self._worker = writer, rules_in_place, Worker("kill switch")

    async def plan(self) -> KillSwitchRules:
        """Plan from the interfaces as they are now, since the container may join another network at any time."""
        return await self._worker.run(self._writer.plan)

    async def apply(self, wanted: KillSwitchRules, done: KillSwitchRules | None) -> None:
        if wanted != self._writer.in_force or not self._rules_in_place.value:
            try:
                await self._worker.run(self._writer.write, wanted)
            except Transient:
                self._rules_in_place.set(False)
                raise
        self._rules_in_place.set(True)

    async def is_intact(self, done: KillSwitchRules) -> bool:
        self._rules_in_place.set(await self._worker.run(self._writer.is_intact))
        if not self._rules_in_place.value:
            log.warning("Something else changed the kill switch's rules. Putting them back.")
        return self._rules_in_place.value


def _why_unusable(peer: ExitNode | Unseen) -> str:
    if isinstance(peer, Unseen):
        return _WHY_UNSEEN[peer]
    if EXIT_ROUTES[0] not in (peer.routes or ()):
        return f"{peer.name.rstrip('.')} is no exit node now. Have it advertise itself as one, and approve that"
    return "" if peer.online else f"the exit node {peer.name.rstrip('.')} is offline. Start it"


async def _release_apps(rules_in_place: Fact[bool], exit_node: Fact[ExitNode | Unseen]) -> NoReturn:
    """Keep HOLD_SOCKET bound while the kill switch's rules are in and the exit node works."""

    def is_safe() -> bool:
        return rules_in_place.value and not _why_unusable(exit_node.value)

    while True:
        await until(is_safe, rules_in_place, exit_node)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
            with suppress(OSError):  # Another node on this network has bound it already.
                sign.bind(HOLD_SOCKET)
            await until(lambda: not is_safe(), rules_in_place, exit_node)
