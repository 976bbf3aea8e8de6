"""The rounds of probes, and what follows from each: a message to the siblings, and the Services that are withdrawn."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from containerboot.base.converge import Applier, until_tick
from containerboot.base.errors import Shortage, naming_shortages, shown
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Kind, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.failover.plan import (
    ServiceState,
    Sibling,
    SiblingMessage,
    after_probes,
    message_for_siblings,
)
from containerboot.features.failover.ports import Ports, backend_at
from containerboot.features.failover.siblings import RECORD, Siblings
from containerboot.features.state_secret import SecretStore
from containerboot.forward.ruleset import Ruleset
from containerboot.serve.plan import Served
from containerboot.serve.probe import probe

ROUND_SECONDS = 6  # Rounds are the largest part of an idle replica's CPU. Every second one shares the audits' wake-up.
SECOND_TRY_SECONDS = 1
MOST_PROBES_A_SECOND = 50


class Failover(Feature):
    def __init__(self, context: Context, state: SecretStore) -> None:
        self.left_to_siblings: Fact[frozenset[str]] = Fact(frozenset())
        self._context = context
        self._state = state
        self._siblings = Siblings(state.secret)
        self._ports = Ports()
        self._states: dict[str, ServiceState] = {}
        self._message = Fact(SiblingMessage(context.settings.pod_uid))

    def container_loops(self) -> Iterator[Job]:
        yield self._follow_siblings()
        yield self._context.keep(MessageApplier(self._state, self._message), self._context.troubles)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_probing(run)

    async def _follow_siblings(self) -> None:
        await self._state.await_reset()
        await self._siblings.follow()

    async def _keep_probing(self, run: DaemonRun) -> NoReturn:
        while True:
            changes = Changes(self._siblings.known, self._siblings.unwatched)
            count = 0
            served = run.served.value
            firewall = run.firewall.value
            prefs = run.bus.prefs.value
            if served and firewall and prefs:
                with suppress(Shortage), naming_shortages():
                    count = await self._round(served, firewall.rules, prefs.advertised)
            if count > MOST_PROBES_A_SECOND:
                await asyncio.sleep(count / MOST_PROBES_A_SECOND)
            is_in_doubt = any(each.has_failed and not each.ask for each in self._states.values())
            await changes.wait(SECOND_TRY_SECONDS if is_in_doubt else until_tick(ROUND_SECONDS))

    async def _round(self, served: Served, rules: Ruleset, advertised: frozenset[str]) -> int:
        """Probe what a sibling could take over and what siblings ask about, and return the number of probes."""
        siblings = list(self._siblings.known.value.values())
        # A Service that a sibling has withdrawn counts too, since it stays so only while we vouch for it.
        shared = frozenset[str]().union(*(sibling.advertised.union(sibling.message.asks) for sibling in siblings))
        if shared:
            await self._ports.learn(rules)
        own, asked = self._backends(served, rules, (advertised & shared) | self.left_to_siblings.value, siblings)
        wanted = asked.union(*own.values())
        results = await probe(wanted, as_daemon=not self._context.settings.userspace)
        if len(results) < len(wanted):
            raise Shortage("a probe could not be made")
        reached = frozenset(backend for backend, why in results.items() if not why)
        now = time.monotonic()
        self._ports.note_probes(reached)
        before = self._states
        self._states = {}
        for service, backends in own.items():
            if (down := tuple(sorted(backends - reached))) or service in before:
                nonce = os.urandom(8).hex()
                self._states[service] = after_probes(
                    before.get(service, ServiceState()), service, down, siblings, now, nonce
                )
        self.left_to_siblings.set(frozenset(service for service, each in self._states.items() if each.is_withdrawn))
        offered = frozenset[str]() if self._context.stopping.value else advertised
        self._message.set(
            message_for_siblings(self._context.settings.pod_uid, self._states, offered, reached, siblings)
        )
        self._report(results)
        return len(wanted)

    def _backends(
        self, served: Served, rules: Ruleset, services: frozenset[str], siblings: Sequence[Sibling]
    ) -> tuple[dict[str, set[str]], set[str]]:
        """Return the backends of each Service, and those that siblings ask about and that our own config has too."""
        own: defaultdict[str, set[str]] = defaultdict(set)
        any_port: defaultdict[str, set[str]] = defaultdict(set)
        for route in served.config.routes():
            if route.service in services:
                own[route.service].add(route.backend)
        for rule in rules.forwards:
            if rule.name in services:
                own[rule.name].update(self._ports.backends(rule.to))
                any_port[rule.name].add(backend_at(rule.to, 0).removesuffix("0"))

        def among_ours(service: str, backends: Sequence[str]) -> set[str]:
            return {each for each in backends if each in own[service] or each.rstrip("0123456789") in any_port[service]}

        for service, state in self._states.items():
            if state.is_withdrawn and state.ask and service in own:  # No client shows us its ports any more.
                own[service] |= among_ours(service, state.ask.backends)
        asks = (pair for sibling in siblings for pair in sibling.message.asks.items() if pair[0] in own)
        return dict(own), set[str]().union(*(among_ours(service, ask.backends) for service, ask in asks))

    def _report(self, results: Mapping[str, str]) -> None:
        reasons = {
            f"Secret {name}": f"CONTAINERBOOT_FAILOVER cannot watch the replica {name}: {why}."
            for name, why in self._siblings.unwatched.value.items()
        }
        for service, state in self._states.items():
            if state.is_withdrawn and state.ask:
                backend = state.ask.backends[0]
                reasons[service] = (
                    f"{service} is left to another replica, which reaches {shown(backend)}. Here:"
                    f" {results.get(backend) or 'it answers again'}. The Service returns once that has answered for"
                    f" {state.hold_seconds:g} s. Check this Pod's node and network policy."
                )
        self._context.troubles.notice(Kind.FAILOVER, reasons)


class MessageApplier(Applier[SiblingMessage]):
    topic = Topic.FAILOVER
    effect = Effect.LOGGED  # Without our message, every replica goes on advertising.
    failure = "The other replicas cannot be told which backends this one reaches"
    longest_retry_seconds = 5

    def __init__(self, state: SecretStore, message: Fact[SiblingMessage]) -> None:
        self.inputs = (message,)
        self._state = state
        self._message = message
        self._has_written = False

    async def plan(self) -> SiblingMessage:
        return self._message.value

    async def apply(self, wanted: SiblingMessage, done: SiblingMessage | None) -> None:
        content = msgspec.json.encode(wanted) if wanted.asks or wanted.vouches else None
        if content or self._has_written or await self._state.read_key(RECORD):
            self._has_written = True
            await self._state.write_key(RECORD, content)
