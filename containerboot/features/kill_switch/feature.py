"""Keeping the kill switch in force, whatever tailscaled is doing."""

import socket
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact, until
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Topic
from containerboot.features.kill_switch.apply import KillSwitchWriter
from containerboot.features.kill_switch.plan import KillSwitchRules

NAME = "\0containerboot-kill-switch"


class KillSwitchApplier(Applier[KillSwitchRules]):
    topic = Topic.KILL_SWITCH
    failure = "The kill switch's rules cannot be written, so the app's traffic may leak"
    audit_seconds = 2  # Each moment without its rules is a leak.
    longest_retry_seconds = 1

    def __init__(self, keeper: KillSwitchWriter, rules_in_place: Fact[bool]) -> None:
        self.inputs = ()
        self._keeper, self._rules_in_place, self._worker = keeper, rules_in_place, Worker("kill switch")

    async def plan(self) -> KillSwitchRules:
        """The container may join another network at any time."""
        return await self._worker.run(self._keeper.plan)

    async def apply(self, wanted: KillSwitchRules, done: KillSwitchRules | None) -> None:
        if wanted != self._keeper.in_force or not self._rules_in_place.value:
            try:
                await self._worker.run(self._keeper.write, wanted)
            except Transient:
                self._rules_in_place.set(False)
                raise
        self._rules_in_place.set(True)

    async def is_intact(self, done: KillSwitchRules) -> bool:
        self._rules_in_place.set(await self._worker.run(self._keeper.is_intact))
        if not self._rules_in_place.value:
            log.warning("Something else changed the kill switch's rules. Putting them back.")
        return self._rules_in_place.value


async def release_apps(rules_in_place: Fact[bool], exit_node_fault: Fact[str]) -> NoReturn:
    """Keep the socket bound while the kill switch's rules are in and the exit node works."""

    def is_safe() -> bool:
        return rules_in_place.value and not exit_node_fault.value

    while True:
        await until(is_safe, rules_in_place, exit_node_fault)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
            with suppress(OSError):  # Another node on this network has bound it already.
                sign.bind(NAME)
            await until(lambda: not is_safe(), rules_in_place, exit_node_fault)
