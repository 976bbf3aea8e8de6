"""Ordering the certificates that this node is to obtain, and checking that each advertised Service has its own."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple, NoReturn

from containerboot.base.errors import Problem, shown
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun, Shared
from containerboot.serve.cert_expiry import validity
from containerboot.serve.cert_schedule import POLL_SECONDS, Schedule
from containerboot.serve.certificates import CertificateKeeper, shared_domains
from containerboot.serve.plan import Served, certificate_domains
from containerboot.tailscale.localapi import CertificateMissing, LocalApi
from containerboot.tailscale.tailnet import Dns, Node

SOURCE = Source(Topic.CERTIFICATES, "shared")
RECHECK_SECONDS = 10
PAUSE_SECONDS_A_DOMAIN = 0.002  # Each domain's schedule wakes us, and each pass goes over them all.


class Certificates(Feature):
    def __init__(self, context: Context, shared: Shared, labels: Set[str]) -> None:
        """`labels` are the Services whose certificates a sidecar orders, with "" for the node's own name."""
        self._context, self._labels = context, labels
        self._schedules, self._expiries, self._exported = shared.schedules, shared.expiries, shared.exported

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        context, settings = self._context, self._context.settings
        is_for_group = settings.cert_share == "rw" and settings.serve_config
        if is_for_group or settings.cert_dir or self._labels:
            directory, tally = (
                "" if settings.kube_secret else settings.daemon_directory,
                context.tallies["certificates"],
            )
            keeper = CertificateKeeper(
                context.api, self._schedules, context.troubles, tally, directory=directory, report=self._report
            )
            domains_of = shared_domains if is_for_group else self._own_domains

            async def keep_all() -> None:
                if settings.cert_dir:
                    await self._exported.until(bool)  # So that a failure is judged with the files in mind.
                await keeper.keep_all(domains_of, run.served, run.bus.tailnet, context.readiness_asked_at)

            yield keep_all()
        if settings.serves:
            yield _check_certificates(context.api, run, settings.cert_share, self._schedules, self._expiries)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        is_served = self._context.settings.serves and run.served.value and run.served.value.was_applied
        if is_served and run.missing_certificates.value is None:
            yield Lack(Topic.CERTIFICATES, "certificates are not checked yet")
        if not all(schedule.certificate.next_attempt for schedule in self._schedules.value.values()):
            yield Lack(Topic.CERTIFICATE, "a certificate is not obtained yet", since=self._schedules.changed_at)

    def _report(self, domain: str, reason: str, gist: str) -> None:
        """Report a failed order. That is only a notice if the app has a valid pair, and nothing served needs one."""
        is_covered = "" not in self._labels and self._exported.value.get(domain, 0) > time.time()
        self._context.troubles.set(Source(Topic.CERTIFICATE, domain), "" if is_covered else reason, gist=gist)
        if domain in self._exported.value:
            stays = f"{reason} The pair in {self._context.settings.cert_dir} is still valid."
            self._context.troubles.notice(Kind.CERTIFICATE, {domain: stays} if reason and is_covered else {})

    def _own_domains(self, served: Served | None, node: Node, dns: Dns) -> Set[str] | None:
        settings, name = self._context.settings, node.fqdn.rstrip(".")
        if settings.serves and served is None:
            return None  # An order takes a while, so the serve config goes first.
        labels = {*(self._labels if dns.cert_domains else ()), *([""] if settings.cert_dir else ())}
        return {f"{label}.{name.partition('.')[2]}" if label else name for label in labels}


class _Fault(NamedTuple):
    is_missing: bool  # For the kubelet, one that is expired or unreadable is present.
    why: str = ""


async def _check_certificates(
    api: LocalApi,
    run: DaemonRun,
    cert_share: str,
    schedules: Fact[dict[str, Schedule]],
    expiries: Fact[Mapping[str, float]],
) -> NoReturn:
    """Keep track of the certificates without which a Service cannot answer at all. Nothing here orders one.

    A replica that only reads certificates also fills in `expiries`.
    """
    bus, served, missing = run.bus, run.served, run.missing_certificates
    generation = await bus.generation.known()
    ends: dict[str, float] = {}

    async def fault_of(domain: str) -> _Fault | None:
        try:
            if cert_share == "ro":
                if valid := validity(await api.certificate(domain, 1)):
                    ends[domain] = valid[1]
            elif generation.has_certificate_status:
                return _Fault(True) if await api.certificate_is_missing(domain) else None
            elif cert_share:
                schedule = schedules.value.get(domain)
                return None if schedule and schedule.certificate.expires else _Fault(True)
        except CertificateMissing:
            return _Fault(True, "is not in its Secret yet")
        except Problem as error:
            return _Fault(False, f"cannot be used: {error}")
        return None

    good_at: dict[str, float] = {}
    while True:
        changes, faults = Changes(served, bus.prefs, schedules), {}
        if served.value and bus.prefs.value:
            domains = certificate_domains(served.value.config, bus.prefs.value.advertised)
            good_at = {
                domain: at
                for domain, at in good_at.items()
                if time.monotonic() - at < POLL_SECONDS / 2 and ends.get(domain, math.inf) > time.time()
            }
            for domain in sorted(domains.keys() - good_at.keys()):
                if fault := await fault_of(domain):
                    faults[domain] = fault
                else:
                    good_at[domain] = time.monotonic()
            if cert_share == "ro":
                ends = {domain: at for domain, at in ends.items() if domain in good_at and domain in domains}
                expiries.set(dict(ends))
                run.held_certificates.set(dict.fromkeys(faults, 0.0) | ends)
            missing.set(frozenset(domain for domain, fault in faults.items() if fault.is_missing and domains[domain]))
            fix = "Replica 0 obtains it: read that Pod's log."
            run.troubles.report(
                SOURCE,
                {each: f"The certificate for {shown(each)} {why}. {fix}" for each, (_, why) in faults.items() if why},
            )
            await asyncio.sleep(len(domains) * PAUSE_SECONDS_A_DOMAIN)
        first_end = min(ends.values(), default=math.inf)
        await changes.wait(RECHECK_SECONDS if faults else min(POLL_SECONDS, max(first_end - time.time(), 1)))
