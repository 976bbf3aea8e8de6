"""Replica 0 obtains and renews the shared certificates, each domain on its own schedule."""

import asyncio
import time
from typing import NoReturn

from msgspec.structs import replace

from containerboot.base import log
from containerboot.base.errors import Transient, shown
from containerboot.base.tasks import first_to_end
from containerboot.run.report import Certificate
from containerboot.run.stores import Runtime
from containerboot.serve.plan import certificate_delay_seconds, certificate_domains
from containerboot.serve.x509 import expiry
from containerboot.tailscale.localapi import CertificateRefused

UNCOUNTED_RETRY_SECONDS = 60


async def keep_certificates(runtime: Runtime) -> NoReturn:
    await runtime.store.until(lambda snapshot: snapshot.serve)
    running: dict[str, asyncio.Task[None]] = {}
    try:
        while True:
            seen = runtime.store.snapshot
            domains = certificate_domains(seen)
            for domain in [domain for domain in running if not domains.get(domain)]:
                running.pop(domain).cancel()
            for domain in runtime.certificates.keys() - domains.keys():
                del runtime.certificates[domain]
                runtime.troubles.forget(_source(domain))
            for domain in [domain for domain, allowed in domains.items() if allowed and domain not in running]:
                runtime.certificates.setdefault(domain, Certificate(domain))
                running[domain] = asyncio.create_task(_keep(runtime, domain), name=_source(domain))
            unlisted = [domain for domain, allowed in domains.items() if not allowed]
            runtime.troubles.report("certificates", {domain: _not_listed(domain) for domain in unlisted})
            await first_to_end(runtime.store.changed_since(seen), *map(_raise_if_ended, running.values()))
    finally:
        for task in running.values():
            task.cancel()


async def _raise_if_ended(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)


def _source(domain: str) -> str:
    return f"certificate {domain}"


def _not_listed(domain: str) -> str:
    return (
        f"The certificate for {shown(domain)} waits: the control server does not list that name for this node yet."
        " If this lasts, enable HTTPS for the tailnet and check that the Service exists."
    )


async def _keep(runtime: Runtime, domain: str) -> None:
    tally = runtime.tallies["certificates"]
    while True:
        known = runtime.certificates[domain]
        await asyncio.sleep(known.next_attempt - time.time())
        started, failure = time.monotonic(), ""
        try:
            chain = await runtime.api.certificate(domain)
        except Transient as error:  # The CA was never asked, so this does not count against its limits.
            failure, delay = str(error), float(UNCOUNTED_RETRY_SECONDS)
        except CertificateRefused as error:
            known = replace(known, failures=known.failures + 1)
            failure, delay = str(error), certificate_delay_seconds(known.failures, error.retry_after_seconds)
        else:
            known, delay = replace(known, failures=0, expires=expiry(chain)), certificate_delay_seconds(0)
            log.info(f"The certificate for {domain} is current")
        tally.runs, tally.failures = tally.runs + 1, tally.failures + bool(failure)
        tally.seconds += time.monotonic() - started
        runtime.certificates[domain] = replace(known, next_attempt=time.time() + delay)
        reason = f"The certificate for {domain} cannot be obtained: {failure}. Trying again in {delay:g} s."
        runtime.troubles.set(_source(domain), reason if failure else "")
