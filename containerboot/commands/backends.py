"""`doctor`'s tests of the configured backends and targets."""

import asyncio
from collections.abc import Iterator

from containerboot.base.addresses import Address
from containerboot.base.errors import Transient
from containerboot.base.resolver import resolve
from containerboot.base.troubles import Topic
from containerboot.commands import network
from containerboot.commands.findings import FAIL, OK, WARN, Finding
from containerboot.commands.mounted import Mounted
from containerboot.run.report import Report
from containerboot.serve.model import ServeConfig
from containerboot.serve.notices import dead_backends
from containerboot.serve.probe import probe
from containerboot.settings.model import Settings

LOOKUP_SECONDS = 10


def examine_backends(settings: Settings, files: Mounted, report: Report | None) -> Iterator[Finding]:
    if files.serve:
        name = report.node.fqdn.rstrip(".") if report and report.node else ""
        yield from _served(files.serve.for_domain(name) if name else files.serve, settings)
    addresses = {settings.dest_ip} if settings.dest_ip else set()
    for service in files.ingress.good.values() if files.ingress else ():
        addresses |= {mapping.to for mapping in (service.v4, service.v6) if mapping}
    if name := settings.dest_dns_name:
        try:
            addresses |= asyncio.run(resolve(name, LOOKUP_SECONDS))
        except Transient as error:
            fix = "Check TS_EXPERIMENTAL_DEST_DNS_NAME and the container's DNS."
            yield Finding("backends", FAIL, f"{name} does not resolve: {error}. {fix}")
    yield from _routed(addresses)
    if settings.target_ip or settings.follows_peers:
        yield from _targets(settings, report)


def _served(config: ServeConfig, settings: Settings) -> Iterator[Finding]:
    probes = asyncio.run(probe({route.backend for route in config.routes()}))
    yield from (Finding("backends", FAIL, reason) for reason in dead_backends(config, probes, settings).values())
    if probes and not any(probes.values()):
        yield Finding("backends", OK, f"{len(probes)} serve backends take connections")


def _routed(addresses: set[Address]) -> Iterator[Finding]:
    """All of their ports are forwarded, so there is no one port to try."""
    unrouted = sorted(address for address, link in network.interfaces_towards(addresses).items() if link is None)
    for address in unrouted:
        yield Finding("backends", FAIL, f"There is no route to {address}. Correct the address, or add a route.")
    if addresses and not unrouted:
        yield Finding("backends", OK, f"{len(addresses)} backend addresses have a route")


def _targets(settings: Settings, report: Report | None) -> Iterator[Finding]:
    if report is None or report.node is None:
        yield Finding("backends", WARN, "Tailnet targets are not tested. Run doctor again once the node is running.")
        return
    failures = [trouble.reason for trouble in report.waiting if trouble.topic in (Topic.FIREWALL, Topic.SERVICES)]
    links = network.interfaces_towards({target.address for target in report.rules.targets} if report.rules else set())
    failures += [
        f"The tailnet has no route to {address}. Check its ACLs; for a host behind a subnet router, accept routes."
        for address, link in sorted(links.items())
        if link != settings.tunnel
    ]
    yield from (Finding("backends", FAIL, failure) for failure in failures)
    if not failures:
        yield Finding("backends", OK, f"{len(links)} tailnet target addresses are routed through {settings.tunnel}")
