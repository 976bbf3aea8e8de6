"""The rounds of probes, and what follows from each: a message to the siblings, and the Services that are withdrawn."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import NoReturn

import msgspec

from containerboot.base.converge import Applier, until_tick
from containerboot.base.errors import Problem, Shortage, naming_shortages, shown
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Kind, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.failover import reach
from containerboot.features.failover.plan import Message, Replica, Sibling, View
from containerboot.features.failover.ports import Ports, backend_at
from containerboot.features.failover.siblings import Siblings
from containerboot.features.state_secret import SecretStore
from containerboot.forward.ruleset import Ruleset
from containerboot.kube.plan import FAILOVER_KEY
from containerboot.serve.plan import Served
from containerboot.serve.probe import NO_ANSWER, probe

SHORTEST_REST_SECONDS = 0.5  # Whatever the siblings write.
BUSY_REST_SECONDS = 2  # While a lease may end, or a write waits for its budget.
ANSWER_SECONDS = 1.5


class Failover(Feature):
    def __init__(self, context: Context, state: SecretStore) -> None:
        self.left_to_siblings: Fact[frozenset[str]] = Fact(frozenset())
        self._context = context
        self._state = state
        self._siblings = Siblings(state.secret)
        self._ports = Ports()
        self._replica = Replica(lambda: os.urandom(8).hex())
        self._message = Fact(Message())
        self._failures: dict[str, str] = {}  # The last of each backend.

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
            changes = Changes(self._siblings.known, self._context.stopping)
            if run.served.value and run.firewall.value:
                with suppress(Shortage), naming_shortages():
                    await self._round(run, run.served.value, run.firewall.value.rules)
            if self._replica.is_idle and not self._replica.is_hurried:
                began = time.monotonic()
                await changes.wait(until_tick(reach.ROUND_SECONDS))
                await asyncio.sleep(began + SHORTEST_REST_SECONDS - time.monotonic())
            else:
                await asyncio.sleep(SHORTEST_REST_SECONDS)
                await changes.wait(0 if self._replica.is_hurried else BUSY_REST_SECONDS - SHORTEST_REST_SECONDS)

    async def _round(self, run: DaemonRun, served: Served, rules: Ruleset) -> None:
        replica = self._replica
        view = await self._look(run, served, rules)
        chosen = replica.choose(view, time.monotonic())
        found = await probe(chosen, as_daemon=not self._context.settings.userspace, at_once=reach.MOST_AT_ONCE)
        self._ports.note_probes({backend for backend, why in found.items() if not why})
        results = {backend: _result(why) for backend, why in found.items()}
        replica.advance(view, results, time.monotonic())
        self._message.set(replica.message)
        # tailscaled stores the change while it holds its lock, so a write that hangs would freeze every Service.
        is_change = replica.withdrawn != self.left_to_siblings.value
        if is_change and not await self._state.secret.write_would_hang(ANSWER_SECONDS):
            self.left_to_siblings.set(replica.withdrawn)
        failures = self._failures | {backend: why for backend, why in found.items() if why}
        self._failures = {backend: failures[backend] for backend in failures.keys() & replica.reach.keys()}
        self._report(view)

    async def _look(self, run: DaemonRun, served: Served, rules: Ruleset) -> View:
        siblings = self._siblings.known.value
        advertised = run.bus.prefs.value.advertised if run.bus.prefs.value else frozenset()
        wanted = frozenset[str]().union(*(sibling.message.wanted for sibling in siblings.values()))
        theirs = wanted.union(*(sibling.advertised for sibling in siblings.values()))
        # One that has just returned is not in the prefs yet, and what is known of its backends must not be lost.
        services = (advertised & theirs) | self.left_to_siblings.value | self._replica.message.wanted.keys()
        if services:
            await self._ports.learn(rules)
        named: defaultdict[str, set[str]] = defaultdict(set)
        for route in served.config.routes():
            if route.service in services:
                named[route.service].add(route.backend)
        unnamed = self._forwarded_backends(rules, services, siblings)
        offered = advertised & await self._approved_while_online(run) if wanted else frozenset()
        backends = {service: named[service] | unnamed[service] for service in {*named, *unnamed}}
        return View(backends, set[str]().union(*unnamed.values()), offered, siblings)

    def _forwarded_backends(
        self, rules: Ruleset, services: Set[str], siblings: Mapping[str, Sibling]
    ) -> defaultdict[str, set[str]]:
        """Return the ports that clients have used, here or at a replica that asks. The addresses are our own rules'."""
        messages = [self._replica.message, *(sibling.message for sibling in siblings.values())]
        backends: defaultdict[str, set[str]] = defaultdict(set)
        for rule in rules.forwards:
            if rule.name in services:
                any_port = backend_at(rule.to, 0).removesuffix("0")
                told = (each for message in messages for each in message.wanted.get(rule.name, ()))
                backends[rule.name].update(each for each in told if each.rstrip("0123456789") == any_port)
                backends[rule.name].update(self._ports.backends(rule.to))
        return backends

    async def _approved_while_online(self, run: DaemonRun) -> frozenset[str]:
        """Return the Services whose clients the control server could send here."""
        tailnet = run.bus.tailnet.value
        if tailnet and tailnet.running_node and not self._context.stopping.value:
            with suppress(Problem):
                if (await self._context.api.status(ANSWER_SECONDS)).is_online:
                    return tailnet.grants.services
        return frozenset()

    def _report(self, view: View) -> None:
        reasons = {
            f"Secret {name}": f"CONTAINERBOOT_FAILOVER cannot see the replica {name}: {why}."
            for name, why in self._siblings.unseen.value.items()
        }
        for service in self.left_to_siblings.value & self._replica.withdrawn:
            failed = view.backends[service] & self._failures.keys() or view.backends[service]
            backend = min(failed, key=lambda each: self._replica.reach[each].streak, default="")
            is_down = backend and self._replica.reach[backend].streak < 0
            reasons[service] = (
                f"{service} is left to another replica, which reaches {shown(backend)}. Here:"
                f" {self._failures[backend] if is_down else 'it answers again'}. The Service returns once that has"
                f" answered for {self._replica.hold_seconds(service):g} s. Check this Pod's node and network policy."
            )
        self._context.troubles.notice(Kind.FAILOVER, reasons)


def _result(why_down: str) -> int:
    if not why_down:
        return reach.PASSED
    return reach.SILENT if why_down == NO_ANSWER else reach.REFUSED


class MessageApplier(Applier[Message]):
    topic = Topic.FAILOVER
    effect = Effect.LOGGED  # Without our message, every replica goes on advertising.
    failure = "The other replicas cannot be told which backends this one reaches"
    longest_retry_seconds = 5

    def __init__(self, state: SecretStore, message: Fact[Message]) -> None:
        self.inputs = (message,)
        self._state = state
        self._message = message

    async def plan(self) -> Message | None:
        return self._message.value if self._message.changes else None  # The reset has removed an earlier run's.

    async def apply(self, wanted: Message, done: Message | None) -> None:
        await self._state.write_key(FAILOVER_KEY, None if wanted == Message() else msgspec.json.encode(wanted))
