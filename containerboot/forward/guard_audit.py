"""Keeping the kill switch in force, whatever tailscaled is doing."""

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Topic
from containerboot.forward.guard import GuardKeeper
from containerboot.forward.guard_rules import Guard


class GuardApplier(Applier[Guard]):
    topic = Topic.KILL_SWITCH
    failure = "The kill switch's rules cannot be written, so the app's traffic may leak"
    audit_seconds = 2  # Each moment without its rules is a leak.
    longest_retry_seconds = 1

    def __init__(self, keeper: GuardKeeper, is_guarded: Fact[bool]) -> None:
        self.inputs = ()
        self._keeper, self._is_guarded, self._worker = keeper, is_guarded, Worker("kill switch")

    async def plan(self) -> Guard:
        """The container may join another network at any time."""
        return await self._worker.run(self._keeper.plan)

    async def apply(self, wanted: Guard, done: Guard | None) -> None:
        if wanted != self._keeper.in_force or not self._is_guarded.value:
            try:
                await self._worker.run(self._keeper.write, wanted)
            except Transient:
                self._is_guarded.set(False)
                raise
        self._is_guarded.set(True)

    async def is_intact(self, done: Guard) -> bool:
        self._is_guarded.set(await self._worker.run(self._keeper.is_intact))
        if not self._is_guarded.value:
            log.warning("Something else changed the kill switch's rules. Putting them back.")
        return self._is_guarded.value
