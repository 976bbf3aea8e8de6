"""Tailnet targets to which tailscaled has no route. Their rules are in force, and drop all that they take."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base import sockets
from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.ruleset import Ruleset
from containerboot.tailscale.targets import why_unrouted

LOOK_SECONDS = TICK_SECONDS
FIRST_SECONDS = 2  # tailscaled writes its routes after it has told us of the map.
PEERS_SECONDS = 60  # Their list may be long.
UNREACHABLE = Source(Topic.EGRESS, "target")


class EgressTargets(Feature):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._explained: object = None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_looking(run)

    async def _keep_looking(self, run: DaemonRun) -> NoReturn:
        self._explained = None
        while True:
            plan = await run.firewall.known()
            changes = Changes(run.firewall, run.bus.tailnet)
            await asyncio.sleep(FIRST_SECONDS)
            is_settled = False
            with suppress(Problem):
                is_settled = await self._look(run, (run.firewall.value or plan).rules)
            await asyncio.sleep(until_tick(LOOK_SECONDS) - FIRST_SECONDS)
            # Only where peers are followed does the bus tell of all that could take a route away.
            await changes.wait(None if is_settled and self._context.settings.follows_peers else 0)

    async def _look(self, run: DaemonRun, rules: Ruleset) -> bool:
        """Report each target that has no route, and return whether all have one."""
        unrouted = {each.address for each in rules.targets if sockets.source_towards(each.address) != each.source}
        names = {rule.to: rule.name for rule in rules.forwards if rule.to in unrouted}
        prefs = run.bus.prefs.value
        question = names, prefs, names and time.monotonic() // PEERS_SECONDS
        if prefs and run.bus.node.value and question != self._explained:
            peers = await self._context.api.peers() if names else []
            known, unknown = why_unrouted(names, peers, accepts_routes=prefs.accepts_routes)
            run.troubles.report(UNREACHABLE, known)
            self._context.troubles.notice(Kind.EGRESS_TARGET, unknown)
            self._explained = question
        return not unrouted
