"""TS_EXPERIMENTAL_DEST_DNS_NAME: following the addresses of an ExternalName Service's name."""

from collections.abc import Iterator
from typing import NoReturn

from containerboot.base import log
from containerboot.base.addresses import Address
from containerboot.base.converge import TICK_SECONDS
from containerboot.base.facts import Changes, Fact
from containerboot.base.resolver import Lookup, follow_name
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.features import Feature

REFRESH_SECONDS = 2 * TICK_SECONDS  # With the 30 s for which a cluster's DNS keeps an answer, under a minute.
LOOKUP_SECONDS = 30
UNRESOLVED = Source(Topic.DNS)


class ExternalName(Feature):
    def __init__(self, name: str, troubles: Troubles) -> None:
        self.backends: Fact[frozenset[Address] | None] = Fact(None)
        self._name = name
        self._troubles = troubles
        self._answer = Fact(Lookup())

    def container_loops(self) -> Iterator[Job]:
        yield follow_name(self._name, self._answer, lambda _: REFRESH_SECONDS, LOOKUP_SECONDS, REFRESH_SECONDS)
        yield self._take_answers()

    async def _take_answers(self) -> NoReturn:
        while True:
            changes = Changes(self._answer)
            self._take(self._answer.value)
            await changes.wait()

    def _take(self, answer: Lookup) -> None:
        name = self._name
        if answer.addresses is not None and answer.addresses != self.backends.value:
            before = self.backends.value or frozenset()
            log.change(f"{name} resolves to", f"{name} no longer resolves to", before, answer.addresses)
            self.backends.set(answer.addresses)
        why = ""
        if answer.failure:
            why = f"TS_EXPERIMENTAL_DEST_DNS_NAME={name} does not resolve: {answer.failure}."
            why += " Check the name and the Pod's DNS."
            if self.backends.value:
                why += " The last answer stays in force."
        self._troubles.set(UNRESOLVED, why, gist=name)
