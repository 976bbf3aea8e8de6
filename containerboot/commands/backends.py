"""`doctor`'s tests of the configured backends and targets."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from containerboot.base.addresses import Address, Endpoint
from containerboot.base.errors import Transient, shown
from containerboot.base.resolver import resolve
from containerboot.base.troubles import Topic
from containerboot.commands import network
from containerboot.commands.findings import FAIL, OK, WARN, Finding
from containerboot.commands.mounted import Mounted
from containerboot.run.report import Report
from containerboot.serve.model import ServeConfig
from containerboot.settings.model import Settings

CONNECTIONS_AT_ONCE = 32
LOOKUP_SECONDS = 10


def examine_backends(settings: Settings, files: Mounted, report: Report | None) -> Iterator[Finding]:
    if files.serve:
        yield from _served(files.serve)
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


def _served(config: ServeConfig) -> Iterator[Finding]:
    backends = sorted({backend for _, backend in config.proxies()})
    with ThreadPoolExecutor(CONNECTIONS_AT_ONCE) as pool:
        failures = {backend: why for backend, why in zip(backends, pool.map(_why_down, backends), strict=True) if why}
    for backend, why in failures.items():
        fix = "Start it, or correct its address in TS_SERVE_CONFIG."
        yield Finding("backends", FAIL, f"{shown(backend)} takes no connection: {why}. {fix}")
    if backends and not failures:
        yield Finding("backends", OK, f"{len(backends)} serve backends take connections")


def _why_down(backend: str) -> str:
    """tailscaled takes a port, a host and port, a URL, or a Unix socket."""
    if (path := backend.removeprefix("tcp://")).startswith("unix:"):
        return network.why_unreachable(path.removeprefix("unix:"))
    url = f"http://127.0.0.1:{backend}" if backend.isdigit() else backend if "://" in backend else f"http://{backend}"
    try:
        parts = urlsplit(url)
        server = Endpoint(
            parts.hostname or "127.0.0.1", parts.port or (443 if parts.scheme.startswith("https") else 80)
        )
    except ValueError as error:
        return str(error)
    return network.why_unreachable(server)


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
