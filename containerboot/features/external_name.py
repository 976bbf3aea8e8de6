"""The addresses of an ExternalName backend."""

import asyncio
from typing import NoReturn

from containerboot.base import log
from containerboot.base.addresses import Address
from containerboot.base.converge import Backoff
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.resolver import resolve
from containerboot.base.troubles import Source, Topic, Troubles

REFRESH_SECONDS = 600
LOOKUP_SECONDS = 30
SOURCE = Source(Topic.DNS)


async def follow_backends(name: str, backends: Fact[frozenset[Address] | None], troubles: Troubles) -> NoReturn:
    backoff = Backoff(first_seconds=1)
    while True:
        try:
            found = await resolve(name, LOOKUP_SECONDS)
        except Transient as error:
            fix = "Check the name and the Pod's DNS." + (" The last answer stays in force." if backends.value else "")
            troubles.set(SOURCE, f"TS_EXPERIMENTAL_DEST_DNS_NAME={name} does not resolve: {error}. {fix}", gist=name)
            await asyncio.sleep(backoff.delay(str(error)))
            continue
        backoff.reset()
        troubles.set(SOURCE, "")
        if found != backends.value:
            log.change(f"{name} resolves to", f"{name} no longer resolves to", backends.value or frozenset(), found)
            backends.set(found)
        await asyncio.sleep(REFRESH_SECONDS)
