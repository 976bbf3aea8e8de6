"""Joining the evidence, and saying which visits fail."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from containerboot.base import sysctls
from containerboot.base.addresses import Endpoint
from containerboot.base.converge import TICK_SECONDS, Backoff, until_tick
from containerboot.base.errors import Problem, Refused, Shortage, Transient, naming_shortages
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.sites import Sites
from containerboot.features.visits.plan import SOME_SITE, THIS_NODE, Doubt, Failure
from containerboot.serve.advice import fix_for
from containerboot.tailscale.failed_visits import SIGNS, FailedVisit, Stage, parse_line

if TYPE_CHECKING:
    from containerboot.features.visits.forwarded import ForwardedVisits
    from containerboot.features.visits.served import ServedVisits

LOOK_SECONDS = TICK_SECONDS
MOST_PROBES = 100
REMEMBERED_VISITORS = 64
PACKETS_A_VISIT = 4


class Visits(Feature):
    def __init__(self, context: Context, sites: Sites, current: Fact[DaemonRun]) -> None:
        self._failed = Counter[str]()
        self._context = context
        self._sites = sites
        self._current = current
        self._doubts: dict[str, tuple[Doubt, object]] = {}  # Each with where its subject led when it began.
        self._notices: dict[str, tuple[str, str]] = {}  # Each with its fix.
        self._served: Fact[ServedVisits | None] = Fact(None)  # Most proxies never need it.
        self._forwarded: ForwardedVisits | None = None
        self._dropped_visitors: deque[str] = deque(maxlen=REMEMBERED_VISITORS)
        self._accepted_packets: int | None = None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._read_log()
        yield self._keep_judging()
        yield self._watch_served()
        if self._context.settings.has_rules:
            yield self._watch_forwarded(run)

    def failed_so_far(self) -> dict[str, int]:
        """Count each site's and forward's failed visits. One with none has a 0, so that its first is a rise."""
        run = self._current.value
        config = self._sites.in_force(run)
        subjects = {route.service for route in config.routes()} if config else set()
        subjects |= {rule.name for rule in run.firewall.value.rules.forwards} if run.firewall.value else set()
        subjects |= self._failed.keys() & {THIS_NODE, SOME_SITE}
        return {subject: self._failed[subject] for subject in sorted(subjects)}

    async def _watch_served(self) -> None:
        await (await self._served.known()).count_while_in_doubt()

    async def _watch_forwarded(self, run: DaemonRun) -> None:
        await run.firewall.until(lambda plan: plan and plan.rules.forwards)
        await asyncio.sleep(UNHURRIED_SECONDS)
        self._forwarded = None
        while True:
            with suppress(Shortage), naming_shortages():  # Even an import needs a descriptor.
                from containerboot.features.visits.forwarded import ForwardedVisits

                self._forwarded = self._forwarded or ForwardedVisits(run.firewall, self._add)
                if not sysctls.is_hosts_network():  # There every flow of the host would cost an event.
                    await self._forwarded.count_refusals()
                return
            await asyncio.sleep(LOOK_SECONDS)

    async def _read_log(self) -> None:
        await asyncio.sleep(UNHURRIED_SECONDS)
        backoff = Backoff(1, LOOK_SECONDS)
        while True:
            try:
                with naming_shortages():
                    async for line in self._context.api.log_lines(SIGNS):
                        if visit := parse_line(line):
                            self._take(visit)
            except Refused:  # A build without the log's tap.
                return
            except Transient:
                pass
            await asyncio.sleep(backoff.delay(""))

    def _take(self, visit: FailedVisit) -> None:
        if visit.stage is Stage.FILTER:
            self._take_drop(visit)
        elif visit.stage is not Stage.PEERS_FILTER:
            self._doubt_served().note(visit)
        elif self._forwarded:
            self._forwarded.note_rejection(Endpoint(visit.host, visit.port), visit.error)

    def _doubt_served(self) -> ServedVisits:
        from containerboot.features.visits.served import ServedVisits

        served = self._served.value or ServedVisits()
        served.follow(self._sites.in_force(self._current.value))
        served.is_in_doubt.set(True)
        self._served.set(served)
        return served

    def _take_drop(self, visit: FailedVisit) -> None:
        tailnet = self._current.value.bus.tailnet.value
        if not (tailnet and tailnet.node) or tailnet.prefs.shields_up or visit.visitor in self._dropped_visitors:
            return
        self._dropped_visitors.append(visit.visitor)
        config = self._sites.in_force(self._current.value)
        service = "" if visit.host in tailnet.node.addresses else tailnet.grants.service_at.get(visit.host)
        if self._forwarded and (name := self._forwarded.name_at(visit.host)):
            subjects = {name}
        elif config and config.document and service is not None:  # A port that is not served is nobody's loss.
            subjects = config.subjects_at(service, visit.port)
            self._doubt_served()
        else:
            subjects = {THIS_NODE}
        for subject in subjects:
            error = f"tailscaled dropped it, from {visit.visitor.rpartition(':')[0]}: {visit.error}"
            self._add(Failure(subject, str(Endpoint(visit.host, visit.port)), error))

    def _add(self, failure: Failure, count: int = 1) -> None:
        if failure.subject not in self._doubts:
            self._doubts[failure.subject] = Doubt(), self._way_of(failure.subject)
        self._doubts[failure.subject][0].add(failure, count)
        self._failed[failure.subject] += count

    def _way_of(self, subject: str) -> object:
        served = self._served.value
        return (served and served.backends_of(subject)) or (self._forwarded and self._forwarded.forwards_of(subject))

    def _still_leads(self, subject: str, way: object) -> bool:
        """What failed at an earlier backend says nothing of this one, and a withdrawn Service is visited elsewhere."""
        prefs = self._current.value.bus.prefs.value
        is_withdrawn = subject.startswith("svc:") and prefs and subject not in prefs.advertised
        return not is_withdrawn and way == self._way_of(subject)

    async def _keep_judging(self) -> NoReturn:
        while True:
            await asyncio.sleep(until_tick(LOOK_SECONDS))
            with suppress(Problem), naming_shortages():
                await self._look()

    async def _look(self) -> None:
        if self._forwarded:
            await self._forwarded.count_unanswered()
        passes = await self._look_at_served()
        self._doubts = {name: each for name, each in self._doubts.items() if self._still_leads(name, each[1])}
        doubts = {subject: doubt for subject, (doubt, _) in self._doubts.items()}
        suspects = {subject: suspect for subject, doubt in doubts.items() if (suspect := doubt.suspect)}
        if forwarded := self._forwarded:
            of_forwards = {name: each for name, each in suspects.items() if forwarded.forwards_of(name)}
            passes |= await forwarded.count_passes(of_forwards)
        passes |= await self._passes_of_the_node()
        probes = await self._probe(suspects)
        for subject, doubt in doubts.items():
            why_down = probes.get(suspects[subject].probe) if subject in suspects else None
            doubt.look(passes.get(subject), None if why_down is None else not why_down)
            if doubt.is_over:
                del self._doubts[subject]
        self._report(probes)

    async def _look_at_served(self) -> dict[str, int]:
        served = self._served.value
        if not (served and served.is_in_doubt.value):
            return {}
        served.follow(self._sites.in_force(self._current.value))
        failures, passes = await served.look()
        for failure, count in failures:
            self._add(failure, count)
        subjects = list(filter(served.shows_passes, self._doubts))
        served.is_in_doubt.set(bool(subjects or failures))
        return {} if passes is None else {subject: passes.get(subject, 0) for subject in subjects}

    async def _passes_of_the_node(self) -> dict[str, int]:
        before = self._accepted_packets
        now = self._accepted_packets = await self._context.api.accepted_packets() if THIS_NODE in self._doubts else None
        return {} if now is None else {THIS_NODE: max(now - (now if before is None else before), 0) // PACKETS_A_VISIT}

    async def _probe(self, suspects: Mapping[str, Failure]) -> dict[str, str]:
        """Ask whether the fault still stands, which visits cannot tell once they have stopped."""
        settings = self._context.settings
        backends = sorted({each.probe for each in suspects.values() if each.probe})[:MOST_PROBES]
        if not (backends and settings.probes_backends):
            return {}
        from containerboot.serve.probe import probe

        return await probe(backends, as_daemon=not (settings.userspace or settings.sends_to_peers))

    def _report(self, probes: Mapping[str, str]) -> None:
        """A notice keeps its first words while its cause stays, since each change is a write to the state Secret."""
        notices = {}
        for subject, (doubt, _) in self._doubts.items():
            before = self._notices.get(subject)
            if doubt.is_failing and (suspect := doubt.suspect):
                error = suspect.error
                if error == "no answer":  # The kernel's table does not show an answer by ICMP.
                    error = probes.get(suspect.probe) or error
                fix = fix_for(error, is_operators=self._context.settings.is_operators)
                fresh = _reason(suspect, error, doubt.counts, fix), fix
                notices[subject] = before if before and before[1] == fix else fresh
        if notices != self._notices:
            self._notices = notices
            self._context.troubles.notice(Kind.VISITS, {subject: each[0] for subject, each in notices.items()})


def _reason(suspect: Failure, error: str, counts: tuple[int, int], fix: str) -> str:
    what = THIS_NODE if suspect.subject.startswith("TS_") else suspect.subject
    place = f" at {suspect.place}" if suspect.place else ""
    failed, seen = counts
    return f"Visits to {what} fail, {failed:,} of {seen:,} seen{place}: {error.rstrip('.')}. {fix}".rstrip()
