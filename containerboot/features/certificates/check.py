"""Finding the certificates without which an advertised Service cannot answer at all. Nothing here orders one."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, NoReturn

from containerboot.base.errors import Problem, shown
from containerboot.base.facts import Changes
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.certificates.expiry import validity
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.schedule import POLL_SECONDS
from containerboot.features.context import Context, DaemonRun
from containerboot.serve.plan import certificate_domains
from containerboot.tailscale.localapi import CertificateMissing

SOURCE = Source(Topic.CERTIFICATES, "shared")
RECHECK_SECONDS = 10
PAUSE_SECONDS_A_DOMAIN = 0.002  # Each domain's schedule wakes us, and each pass goes over them all.


class _Fault(NamedTuple):
    is_missing: bool  # For the kubelet, one that is expired or unreadable is present.
    why: str = ""


class _Good(NamedTuple):
    checked_at: float
    ends: float = math.inf  # Only a replica that reads certificates learns that.

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.checked_at < POLL_SECONDS / 2 and self.ends > time.time()


class CertificateCheck(Feature):
    def __init__(self, context: Context, facts: CertificateFacts) -> None:
        self._api = context.api
        self._cert_share = context.settings.cert_share
        self._facts = facts

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._check_while_it_runs(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if run.served.value and run.served.value.was_applied and self._facts.missing.value is None:
            yield Lack(Topic.CERTIFICATES, "certificates are not checked yet")

    async def _check_while_it_runs(self, run: DaemonRun) -> NoReturn:
        try:
            await self._keep_checking(run)
        finally:  # The next tailscaled reads them anew.
            self._facts.missing.set(None)
            self._facts.held.set({})

    async def _keep_checking(self, run: DaemonRun) -> NoReturn:
        good: dict[str, _Good] = {}
        while True:
            inputs = run.served, run.bus.prefs, self._facts.schedules
            changes = Changes(*inputs)
            faults: dict[str, _Fault] = {}
            domains: dict[str, bool] = {}
            secrets: dict[str, Changes] = {}
            if run.served.value and run.bus.prefs.value:
                domains = certificate_domains(run.served.value.config, run.bus.prefs.value.advertised)
                good = {domain: result for domain, result in good.items() if result.is_fresh}
                secrets = {
                    domain: Changes(self._facts.secret_changes[domain]) for domain in domains.keys() - good.keys()
                }
                await self._check_each(run, domains, secrets.keys(), good, faults)
            first_end = min((result.ends for result in good.values()), default=math.inf)
            due = time.monotonic() + (RECHECK_SECONDS if faults else min(POLL_SECONDS, max(first_end - time.time(), 1)))
            while not changes and time.monotonic() < due:
                # Each check is a request to the API server, so a Secret that changes brings forward only its own.
                if changed := [domain for domain in faults if secrets[domain]]:
                    secrets |= {domain: Changes(self._facts.secret_changes[domain]) for domain in changed}
                    await self._check_each(run, domains, changed, good, faults)
                else:
                    await Changes(*inputs, self._facts.all_secret_changes).wait(due - time.monotonic())

    async def _check_each(
        self,
        run: DaemonRun,
        is_needed: Mapping[str, bool],
        domains: Iterable[str],
        good: dict[str, _Good],
        faults: dict[str, _Fault],
    ) -> None:
        """Put each of these domains into `good` or `faults`, and publish all."""
        for domain in sorted(domains):
            result = await self._check(domain, run)
            if isinstance(result, _Fault):
                faults[domain] = result
            else:
                good[domain] = result
                faults.pop(domain, None)
        self._publish(run, is_needed, good, faults)
        await asyncio.sleep(len(is_needed) * PAUSE_SECONDS_A_DOMAIN)

    async def _check(self, domain: str, run: DaemonRun) -> _Good | _Fault:
        generation = await run.bus.generation.known()
        is_missing = False
        ends = math.inf
        try:
            if self._cert_share == "ro":
                if valid := validity(await self._api.certificate(domain, 1)):
                    _, ends = valid
            elif generation.has_certificate_status:
                is_missing = await self._api.certificate_is_missing(domain)
            elif self._cert_share:
                schedule = self._facts.schedules.value.get(domain)
                is_missing = not (schedule and schedule.certificate.expires)
        except CertificateMissing:
            return _Fault(is_missing=True, why="is not in its Secret yet")
        except Problem as error:
            return _Fault(is_missing=False, why=f"cannot be used: {error}")
        return _Fault(is_missing=True) if is_missing else _Good(time.monotonic(), ends)

    def _publish(
        self, run: DaemonRun, is_needed: Mapping[str, bool], good: Mapping[str, _Good], faults: Mapping[str, _Fault]
    ) -> None:
        """`is_needed` says for each domain whether its Service is of no use without a certificate."""
        if self._cert_share == "ro":
            ends = {domain: good[domain].ends for domain in is_needed.keys() & good.keys()}
            held = {domain: end for domain, end in ends.items() if end != math.inf}
            self._facts.held.set(dict.fromkeys(faults, 0.0) | held)
        missing = (domain for domain, fault in faults.items() if fault.is_missing and is_needed[domain])
        self._facts.missing.set(frozenset(missing))
        reasons = {
            domain: f"The certificate for {shown(domain)} {fault.why}. Replica 0 obtains it: read that Pod's log."
            for domain, fault in faults.items()
            if fault.why
        }
        run.troubles.report(SOURCE, reasons)
