"""Obtaining and renewing certificates before a visitor needs them, each domain on its own schedule."""

import asyncio
import os
import time
from collections.abc import Callable, Set
from contextlib import ExitStack
from typing import NoReturn

from containerboot.base import files, log
from containerboot.base.converge import Tally
from containerboot.base.errors import Problem, Transient, shown
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import first_to_end, forever, task_group
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.features.certificates.expiry import expiry_of, validity
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.schedule import POLL_SECONDS, Certificate, Schedule
from containerboot.serve.plan import Served, certificate_domains
from containerboot.tailscale.localapi import CertificateRefused, LocalApi
from containerboot.tailscale.notices import moment
from containerboot.tailscale.tailnet import Dns, Node, Tailnet

UNLISTED = Source(Topic.CERTIFICATES)
MOST_LOOKS_A_SECOND = 5  # Each is a request of tailscaled's to the API server.
MOST_LOOKS_AT_ONCE = 4  # The API server turns a crowd away, and a look that waits would pass for an order.
ROOM_BYTES = 32 * 1024  # For a key, a chain and the account, each in blocks of its own.
LOOKUP_SECONDS = 2  # An answer that takes longer means that tailscaled is ordering one.


Report = Callable[[str, str, str], None]  # It gets a domain, why it has no new certificate, and the gist of that.
DomainsOf = Callable[[Served | None, Node, Dns], Set[str] | None]  # None while they are unknown.


def shared_domains(served: Served | None, node: Node, dns: Dns) -> Set[str] | None:
    """Return the domains whose certificates replica 0 obtains for its group."""
    return certificate_domains(served.config).keys() if served else None


class CertificateKeeper:
    def __init__(
        self,
        api: LocalApi,
        facts: CertificateFacts,
        troubles: Troubles,
        tally: Tally,
        *,
        directory: str,
        report: Report,
    ) -> None:
        """The CA limits failures, so `facts` and `troubles` are those that outlive tailscaled.

        tailscaled stores certificates under `directory`, or in a Secret if that is empty.
        """
        self._api = api
        self._schedules = facts.schedules
        self._secret_changes = facts.secret_changes
        self._troubles = troubles
        self._tally = tally
        self._directory = directory
        self._report = report
        self._places = asyncio.Semaphore(MOST_LOOKS_AT_ONCE)

    async def keep_all(
        self,
        domains_of: DomainsOf,
        served: Fact[Served | None],
        tailnet: Fact[Tailnet | None],
        readiness_asked_at: Fact[float],
    ) -> NoReturn:
        running: dict[str, asyncio.Task[None]] = {}
        seen: object = None
        async with task_group() as tasks:
            while True:
                changes = Changes(served, tailnet)
                now = tailnet.value or Tailnet()
                node = now.node
                dns = now.dns
                is_new = seen != (seen := (served.value, node, dns))
                if is_new and node and dns and (domains := domains_of(served.value, node, dns)) is not None:
                    listed = domains & set(dns.cert_domains or ())
                    for domain in running.keys() - listed:
                        running.pop(domain).cancel()
                    known = self._schedules.value
                    for domain in known.keys() - listed:
                        self._report(domain, "", "")
                    kept = listed | (known.keys() & domains)
                    self._schedules.set({each: known.get(each) or Schedule(Certificate(each)) for each in kept})
                    running |= {
                        domain: tasks.create_task(self._keep(domain, readiness_asked_at))
                        for domain in listed - running.keys()
                    }
                    self._troubles.report(UNLISTED, {each: _not_listed(each) for each in sorted(domains - listed)})
                await changes.wait()
        raise AssertionError

    async def _keep(self, domain: str, readiness_asked_at: Fact[float]) -> None:
        secret_changed = Changes(self._secret_changes[domain])
        replacements = 0  # Certificates in a row that came of a change to the Secret.
        while True:
            before = self._schedules.value[domain]
            await first_to_end(
                self._await_turn(before, readiness_asked_at), _await_change(secret_changed, before, replacements)
            )
            is_for_a_change = bool(secret_changed)
            secret_changed = Changes(self._secret_changes[domain])
            started = time.monotonic()
            demanded = before.min_validity_seconds(time.time())
            failure = ""
            try:
                chain = await self._obtain(before, demanded)
            except CertificateRefused as error:
                after = before.after_refusal(time.time(), error.retry_after_seconds)
                failure = str(error)
            except Problem as error:
                after = before.after_outage(time.time())
                failure = str(error)
            else:
                after = before.after_success(time.time(), demanded, validity(chain))
                is_due = after.min_validity_seconds(time.time()) > 1
                if after.certificate.expires != before.certificate.expires and not is_due:
                    log.info(f"The certificate for {domain} is current")
            is_replaced = after.certificate.expires != before.certificate.expires
            replacements = replacements + is_replaced if is_for_a_change else 0
            self._tally.runs += 1
            self._tally.failures += bool(failure)
            self._tally.seconds += time.monotonic() - started
            self._schedules.put(domain, after)
            reason = failure and _why_failed(after.certificate, failure, is_renewal=demanded > 1)
            self._report(domain, reason, "outage" if after.outages > before.outages else "refusal")

    async def _await_turn(self, schedule: Schedule, readiness_asked_at: Fact[float]) -> None:
        """Wait until the next attempt. A question about readiness brings a look forward, but no retry or renewal."""
        if not schedule.has_failed and schedule.min_validity_seconds(time.time()) <= 1:
            due = schedule.certificate.next_attempt
            await asyncio.sleep(min(len(self._schedules.value) / MOST_LOOKS_A_SECOND, due - time.time()))
            await Changes(readiness_asked_at).wait(due - time.time())
        else:
            await asyncio.sleep(schedule.certificate.next_attempt - time.time())

    async def _obtain(self, schedule: Schedule, demanded: int) -> bytes:
        domain = schedule.certificate.domain
        reason = f"The certificate for {domain} is not there yet: tailscaled is ordering it."
        if bool(self._directory) and await asyncio.to_thread(self._would_lose_order, domain, demanded):
            raise Transient(f"{self._directory} is full, so none is ordered. Make room there")
        with ExitStack() as place:

            def note_order() -> None:
                place.close()  # An order takes minutes, and must hold up no other domain.
                if demanded <= 1 and not schedule.has_failed:
                    self._report(domain, reason, "")

            await self._places.acquire()
            place.callback(self._places.release)
            place.callback(asyncio.get_running_loop().call_later(LOOKUP_SECONDS, note_order).cancel)
            return await self._api.certificate(domain, demanded)

    def _would_lose_order(self, domain: str, demanded: int) -> bool:
        """Return whether tailscaled might order a certificate that it has no room for. A CA allows five a week."""
        has_one = expiry_of(os.path.join(self._directory, "certs", f"{domain}.crt"), domain) > time.time()
        return (demanded != 1 or not has_one) and files.is_full(self._directory, ROOM_BYTES)


async def _await_change(secret_changed: Changes, schedule: Schedule, replacements: int) -> None:
    """Return once the Secret has changed. A CA limits orders, so one that is emptied again and again waits longer."""
    if schedule.certificate.failures:
        await forever()
    await secret_changed.wait()
    await asyncio.sleep(min(4**replacements - 1, POLL_SECONDS))


def _why_failed(certificate: Certificate, failure: str, *, is_renewal: bool) -> str:
    what = "cannot be obtained"
    if is_renewal:
        what = f"ends on {moment(certificate.expires or 0)} and cannot be renewed"
    wait = certificate.next_attempt - time.time()
    return f"The certificate for {certificate.domain} {what}: {failure}. Trying again in {wait:.0f} s."


def _not_listed(domain: str) -> str:
    return (
        f"The certificate for {shown(domain)} waits: the control server does not list that name for this node yet."
        " If this lasts, enable HTTPS for the tailnet; for a Service, check that it exists and is approved."
    )
