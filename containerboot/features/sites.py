"""The serve config in force, whether we wrote it or a person did with `tailscale serve`."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.serve.model import ServeConfig, parse_stored

LOOK_SECONDS = 600


class Sites(Feature):
    def __init__(self, context: Context) -> None:
        self.by_hand: Fact[ServeConfig | None] = Fact(None)  # As last seen, if no setting says what to serve.
        self._context = context
        self._is_ours = context.settings.serves

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        if not self._is_ours:
            yield self._keep_looking(run)

    def in_force(self, run: DaemonRun) -> ServeConfig | None:
        if not self._is_ours:
            return self.by_hand.value
        return run.served.value.config if run.served.value else None

    async def look_now(self) -> None:
        if self._is_ours:
            return
        with suppress(Problem):
            raw = await self._context.api.serve_config()
            if len(raw) > len("null\n") or self.by_hand.value:
                self.by_hand.set(await asyncio.to_thread(parse_stored, raw))

    async def _keep_looking(self, run: DaemonRun) -> NoReturn:
        await asyncio.sleep(UNHURRIED_SECONDS)
        while True:
            changes = Changes(run.served, self._context.readiness_asked_at)
            await self.look_now()
            await changes.wait(until_tick(LOOK_SECONDS))
