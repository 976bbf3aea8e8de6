"""Which certificates this node obtains, and how much a failed order matters."""

import time
from collections.abc import Iterator, Set

from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.keeper import CertificateKeeper, DomainsOf, shared_domains
from containerboot.features.context import Context, DaemonRun
from containerboot.serve.plan import Served
from containerboot.tailscale.tailnet import Dns, Node


class CertificateOrdering(Feature):
    def __init__(self, context: Context, facts: CertificateFacts, labels: Set[str]) -> None:
        """`labels` are the Services whose certificates a sidecar orders, with "" for the node's own name."""
        self._context = context
        self._labels = labels
        self._facts = facts
        self._schedules = facts.schedules
        self._exported = facts.exported

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        settings = self._context.settings
        if settings.cert_share == "rw" and settings.serve_config:
            yield self._keep_all(run, shared_domains)
        elif settings.cert_dir or self._labels:
            yield self._keep_all(run, self._own_domains)

    async def _keep_all(self, run: DaemonRun, domains_of: DomainsOf) -> None:
        context = self._context
        settings = self._context.settings
        keeper = CertificateKeeper(
            context.api,
            self._facts,
            context.troubles,
            context.tallies["certificates"],
            directory="" if settings.kube_secret else settings.daemon_directory,
            report=self._report,
        )
        if settings.cert_dir:
            await self._exported.until(bool)  # So that a failure is judged with the files in mind.
        await keeper.keep_all(domains_of, run.served, run.bus.tailnet, context.readiness_asked_at)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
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
        settings = self._context.settings
        name = node.fqdn.rstrip(".")
        if settings.serves and served is None:
            return None  # An order takes a while, so the serve config goes first.
        labels = {*(self._labels if dns.cert_domains else ()), *([""] if settings.cert_dir else ())}
        return {f"{label}.{name.partition('.')[2]}" if label else name for label in labels}
