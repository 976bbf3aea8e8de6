"""Reading when the certificates of the served sites end, and the notice for one that ends soon."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

from containerboot.base.converge import until_tick
from containerboot.base.facts import Changes
from containerboot.base.tasks import Job
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.certificates.expiry import expiries_in, expiries_under
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.schedule import Certificate
from containerboot.features.context import Context, DaemonRun
from containerboot.features.sites import Sites
from containerboot.settings.model import Settings
from containerboot.tailscale.notices import WARNING_SECONDS, moment

if TYPE_CHECKING:
    from containerboot.kube.secret import StateSecret

LOOK_SECONDS = 600  # The same as the Secret's audit, so that both share one reading.


class StoredCertificates(Feature):
    def __init__(self, context: Context, facts: CertificateFacts, sites: Sites, secret: StateSecret | None) -> None:
        self._context = context
        self._stored = facts.stored
        self._sites = sites
        self._secret = secret

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_looking(run)

    async def _keep_looking(self, run: DaemonRun) -> NoReturn:
        await asyncio.sleep(UNHURRIED_SECONDS)
        while True:
            changes = Changes(run.served, self._sites.by_hand, self._context.readiness_asked_at)
            if config := self._sites.in_force(run):
                await self._read(config.tls_domains())
            await changes.wait(until_tick(LOOK_SECONDS))

    async def _read(self, domains: set[str]) -> None:
        if not domains:
            self._stored.set({})
        elif not self._secret:
            self._stored.set(await expiries_under(self._context.settings.daemon_directory, domains))
        elif (keys := await self._secret.keys_for_audit()) is not None:
            self._stored.set(expiries_in(keys, domains))


def expiring_certificates(certificates: Iterable[Certificate], now: float, settings: Settings) -> dict[str, str]:
    fix = f"A visit to the site renews it. If this stays after one, read {settings.daemon_log}."
    if settings.cert_share:
        fix = "Replica 0 renews it: read that Pod's log."
    ends = {certificate.domain: certificate.expires for certificate in certificates if certificate.expires}
    return {
        domain: f"The certificate for {domain} {'expires' if end > now else 'expired'} on {moment(end)}. {fix}"
        for domain, end in ends.items()
        if end - now <= WARNING_SECONDS
    }
