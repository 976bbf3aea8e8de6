"""The loops of CONTAINERBOOT_SERVE. They also run without the setting, to undo what an earlier start has set."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log, sockets
from containerboot.base.addresses import Address
from containerboot.base.converge import until_tick
from containerboot.base.errors import Shortage
from containerboot.base.facts import Changes, Fact
from containerboot.base.resolver import Lookup, look_up_again
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Kind, Lack, Source, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.advertising.feature import Advertising
from containerboot.features.context import Context, DaemonRun
from containerboot.features.serve_record import ServeRecord
from containerboot.features.serve_words.apply import ServeWordsApplier
from containerboot.serve.apply import ServeTarget
from containerboot.settings.model import Settings
from containerboot.settings.serve_words import SETTING, Word
from containerboot.tailscale.tailnet import Node

FOLLOW_SECONDS = 3  # Docker gives a container that is made again another address.
LOOK_SECONDS = 60
LOOKUP_SECONDS = 3
UNRESOLVED, OWN = Source(Topic.DNS, "target"), Source(Topic.SERVE, "target")


class ServeWords(Feature):
    def __init__(
        self,
        context: Context,
        targets: Fact[Mapping[str, frozenset[Address]] | None],
        record: ServeRecord,
        advertising: Advertising,
    ) -> None:
        self._context, self._targets, self._record = context, targets, record
        self._advertising = advertising
        self._has_leftovers = not context.settings.serves  # Until that is known. Other nodes await their own config.
        words = context.settings.serve_words
        self.certificate_labels = {word.service.removeprefix("svc:") for word in words if word.needs_certificate}
        if word := next((word for word in words if word.kind == "http" and not word.service), None):
            log.warning(
                f"{SETTING} has {word}, which tailscaled serves only to requests for this node's tailnet name. To"
                f" answer at its address or under another name too, forward the port: tcp:{word.port}=HOST:PORT."
            )

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        settings = self._context.settings
        if any(word.target_name for word in (*settings.serve_words, *settings.udp_words)):
            yield _follow_targets(settings, run.bus.node, self._targets, run.troubles)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._has_leftovers:
            yield Lack(Topic.SERVE, "what earlier settings served is not known to have ended yet")

    async def write(self, target: ServeTarget) -> None:
        """Keep the words in force. With no words, remove what an earlier start has recorded, and return."""
        applier = ServeWordsApplier(target, self._context.settings, self._record, self._advertising)
        if self._context.settings.serve_words:
            await self._context.keep(applier, target.troubles)
        if await applier.to_undo():
            await first_to_end(self._context.keep(applier, target.troubles), applier.has_applied.wait())
            target.troubles.set(Source(applier.topic), "")
        self._has_leftovers = False


async def _follow_targets(
    settings: Settings,
    node: Fact[Node | None],
    targets: Fact[Mapping[str, frozenset[Address]] | None],
    troubles: Troubles,
) -> NoReturn:
    """Look up the names that the words send traffic to, and report those that cannot work.

    tailscaled looks up its own backends, but a UDP rule needs an address: `targets` gets the last answer for each.
    """
    words = {word.target_name: word for word in (*settings.serve_words, *settings.udp_words) if word.target_name}
    for_udp = {word.target_name for word in settings.udp_words if word.target_name}
    lookups = dict.fromkeys(words, Lookup())
    while True:
        own, changes = set((await node.known()).addresses), Changes(node)
        answers = await asyncio.gather(*(look_up_again(name, lookups[name], LOOKUP_SECONDS) for name in words))
        lookups = dict(zip(words, answers, strict=True))
        found = {name: each.addresses for name, each in lookups.items() if each.addresses and not each.failure}
        known = {name: addresses for name in for_udp if (addresses := lookups[name].addresses) is not None}
        targets.set({**(targets.value or {}), **known})

        fix = "Start that container, on a network that this one is on."
        unresolved = {
            name: f"{SETTING} has {words[name]}, but {name} does not resolve: {lookups[name].failure}. {fix}"
            for name in for_udp - found.keys()
        }
        troubles.report(UNRESOLVED, unresolved, gist="unresolved")
        looped = {name for name, addresses in found.items() if addresses & own}
        troubles.report(OWN, {name: _own_name(words[name], "its tailnet name") for name in looped})
        with suppress(Shortage):
            local = {name for name in found.keys() - looped if any(map(sockets.is_local, found[name]))}
            troubles.notice(Kind.TARGET, {name: _own_name(words[name], "this container's host name") for name in local})
        await changes.wait(until_tick(FOLLOW_SECONDS if for_udp or looped else LOOK_SECONDS))


def _own_name(word: Word, why: str) -> str:
    return (
        f"{SETTING} has {word}, but {word.host} resolves to this node itself, being {why}. Give the app's container"
        f" another name; or, if it shares this network, write {word._replace(host='')}"
    )
