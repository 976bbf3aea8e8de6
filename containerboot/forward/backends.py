"""The addresses of an ExternalName backend into `Snapshot.backends`."""

import asyncio
from typing import NoReturn

from containerboot.base import host, log
from containerboot.base.addresses import family
from containerboot.base.converge import Backoff
from containerboot.base.errors import Refused, Transient
from containerboot.base.resolver import resolve
from containerboot.run.stores import Runtime

REFRESH_SECONDS = 600
LOOKUP_SECONDS = 30


async def follow_backends(runtime: Runtime) -> NoReturn:
    name = runtime.settings.dest_dns_name
    setting = f"TS_EXPERIMENTAL_DEST_DNS_NAME={name}"
    backoff = Backoff(first_seconds=1)
    while True:
        try:
            backends = await resolve(name, LOOKUP_SECONDS)
        except Transient as error:
            kept = " The last answer stays in force." if runtime.store.snapshot.backends else ""
            runtime.troubles.set("dns", f"{setting} does not resolve: {error}. Check the name and the Pod's DNS.{kept}")
            await asyncio.sleep(backoff.delay(str(error)))
            continue
        backoff.reset()
        runtime.troubles.set("dns", "")
        if backends != runtime.store.snapshot.backends:
            log.info(f"{name} resolves to {', '.join(sorted(backends))}")
            for needed in {family(backend) for backend in backends}:
                try:
                    host.enable_forwarding(needed)
                except Refused as error:
                    log.warning(f"{setting} has an IPv{needed} address, but {error}")
            runtime.store.update(backends=backends)
        await asyncio.sleep(REFRESH_SECONDS)
