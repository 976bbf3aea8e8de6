"""Following the names that CONTAINERBOOT_SERVE sends traffic to, and reporting those that cannot work."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from containerboot.base import sockets
from containerboot.base.addresses import Address
from containerboot.base.converge import until_tick
from containerboot.base.errors import Shortage
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.resolver import Lookup, follow_name
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Source, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.context import DaemonRun
from containerboot.settings.model import Settings
from containerboot.settings.serve_rules import SETTING, ServeRule

FOLLOW_SECONDS = 3  # Docker gives a container that is made again another address.
LOOK_SECONDS = 60
LOOKUP_SECONDS = 3
UNRESOLVED = Source(Topic.DNS, "target")
OWN = Source(Topic.SERVE, "target")


class ServeTargets(Feature):
    """tailscaled looks up its own backends, but a UDP rule needs an address."""

    def __init__(self, settings: Settings) -> None:
        self.udp_addresses: Fact[Mapping[str, frozenset[Address]] | None] = Fact(None)  # The last answer for each name.
        every_rule = (*settings.serve_rules, *settings.udp_rules)
        self._rules = {rule.target_name: rule for rule in every_rule if rule.target_name}
        self._udp_names = {rule.target_name for rule in settings.udp_rules if rule.target_name}

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        answers = {name: Fact(Lookup()) for name in self._rules}
        for name, answer in answers.items():
            longest_retry_seconds = FOLLOW_SECONDS if self._udp_names else LOOK_SECONDS
            yield follow_name(name, answer, partial(self._period_seconds, run), LOOKUP_SECONDS, longest_retry_seconds)
        if answers:
            yield self._take_answers(answers, run)

    def _period_seconds(self, run: DaemonRun, answer: Lookup) -> float:
        node = run.bus.node.value
        leads_here = node and answer.addresses and not answer.addresses.isdisjoint(node.addresses)
        return FOLLOW_SECONDS if self._udp_names or leads_here else LOOK_SECONDS

    async def _take_answers(self, answers: Mapping[str, Fact[Lookup]], run: DaemonRun) -> NoReturn:
        await until(lambda: all(answer.changes for answer in answers.values()), *answers.values())
        while True:
            node = await run.bus.node.known()
            changes = Changes(run.bus.node, *answers.values())
            lookups = {name: answer.value for name, answer in answers.items()}
            self._take_udp_addresses(lookups, run.troubles)
            self._report_loops(lookups, set(node.addresses), run.troubles)
            await changes.wait(until_tick(LOOK_SECONDS))

    def _take_udp_addresses(self, lookups: Mapping[str, Lookup], troubles: Troubles) -> None:
        known = dict(self.udp_addresses.value or {})
        unresolved = {}
        for name in self._udp_names:
            lookup = lookups[name]
            if lookup.addresses is not None:
                known[name] = lookup.addresses
            if lookup.failure:
                unresolved[name] = (
                    f"{SETTING} has {self._rules[name]}, but {name} does not resolve: {lookup.failure}."
                    " Start that container, on a network that this one is on."
                )
        self.udp_addresses.set(known)
        troubles.report(UNRESOLVED, unresolved, gist="unresolved")

    def _report_loops(self, lookups: Mapping[str, Lookup], own: set[Address], troubles: Troubles) -> None:
        found = {name: lookup.addresses for name, lookup in lookups.items() if lookup.addresses and not lookup.failure}
        looped = {name for name, addresses in found.items() if addresses & own}
        troubles.report(OWN, {name: _own_name(self._rules[name], "its tailnet name") for name in looped})
        with suppress(Shortage):
            local = [name for name in found.keys() - looped if any(map(sockets.is_local, found[name]))]
            reasons = {name: _own_name(self._rules[name], "this container's host name") for name in local}
            troubles.notice(Kind.TARGET, reasons)


def _own_name(rule: ServeRule, why: str) -> str:
    return (
        f"{SETTING} has {rule}, but {rule.host} resolves to this node itself, being {why}. Give the app's container"
        f" another name; or, if it shares this network, write {rule._replace(host='')}"
    )
