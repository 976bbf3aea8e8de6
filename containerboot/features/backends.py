"""When the backends of the served sites are probed: all when someone asks, and otherwise some at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, NoReturn

from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Shortage, naming_shortages
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.features import Feature
from containerboot.features.context import DaemonRun
from containerboot.features.sites import Sites
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.serve.probe import Prober

    MakeProber = Callable[[Callable[[], Set[str]], Fact[Mapping[str, str]]], Prober]

APP_START_SECONDS = 10  # An app starts beside us, or after us.
PROBE_SECONDS = 2 * TICK_SECONDS
AT_A_TIME = 100  # An idle replica with thousands of sites must stay idle, so those take turns.


class Backends(Feature):
    def __init__(self, settings: Settings, sites: Sites, current: Fact[DaemonRun], make_prober: MakeProber) -> None:
        self.probes: Fact[Mapping[str, str]] = Fact({})  # Why each backend is down, or nothing for one that is up.
        self._settings = settings
        self._sites = sites
        self._current = current
        self._make_prober = make_prober

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        if self._settings.probes_backends:
            yield self._keep_probing(run)

    async def probe_now(self) -> None:
        if self._settings.probes_backends and self._served():
            await self._prober.ask()

    async def _keep_probing(self, run: DaemonRun) -> NoReturn:
        while True:
            await asyncio.sleep(APP_START_SECONDS)
            changes = Changes(run.served, self._sites.by_hand)
            backends = self._served()
            # The new ones go first, so that changes which come often cannot keep the last from its turn.
            turns = cycle(sorted(backends, key=self.probes.value.__contains__))
            while not changes:
                if backends:
                    with suppress(Shortage), naming_shortages():  # The prober may have yet to be imported.
                        await self._prober.look_at([*islice(turns, min(AT_A_TIME, len(backends)))])
                await changes.wait(until_tick(PROBE_SECONDS) if backends else None)

    def _served(self) -> set[str]:
        config = self._sites.in_force(self._current.value)
        return {route.backend for route in config.routes()} if config else set()

    @cached_property
    def _prober(self) -> Prober:
        return self._make_prober(self._served, self.probes)
