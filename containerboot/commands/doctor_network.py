"""Routes and links, for `doctor`. Every call blocks."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from containerboot.base import sysctls
from containerboot.base.addresses import Address, family
from containerboot.base.errors import Problem, Transient
from containerboot.base.imports import skip_init
from containerboot.base.resolver import resolve
from containerboot.base.sockets import socket_family
from containerboot.base.troubles import Topic
from containerboot.commands.inputs import Inputs
from containerboot.commands.output import FAIL, OK, WARN, Finding
from containerboot.run.report import Report
from containerboot.serve.model import ServeConfig
from containerboot.serve.notices import dead_backends
from containerboot.serve.probe import probe
from containerboot.settings.model import Settings, sink_link
from containerboot.tailscale.localapi import LocalApi

skip_init("pyroute2")  # Its IPRoute would add 5 MiB to these parts, and that counts against the container's limit.

from pyroute2.netlink import NETLINK_ROUTE, NLM_F_DUMP, NLM_F_REQUEST  # noqa: E402
from pyroute2.netlink.exceptions import NetlinkError  # noqa: E402
from pyroute2.netlink.nlsocket import NetlinkSocket  # noqa: E402
from pyroute2.netlink.rtnl import RTM_GETLINK, RTM_GETROUTE, RTM_NEWLINK, RTM_NEWROUTE  # noqa: E402
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg  # noqa: E402
from pyroute2.netlink.rtnl.rtmsg import rtmsg  # noqa: E402

_MAIN_TABLE = 254  # Tailscale's own table may have a default route too.
LOOKUP_SECONDS = 10


class Link(NamedTuple):
    name: str
    mtu: int


def default_link() -> Link | None:
    with _route_socket() as netlink:
        for kind in (socket.AF_INET, socket.AF_INET6):
            routes = _ask(netlink, RTM_GETROUTE, NLM_F_DUMP, family=kind)
            defaults = [
                each for each in routes if (each["table"], each["dst_len"]) == (_MAIN_TABLE, 0) and each.get("oif")
            ]
            if defaults:
                best = min(defaults, key=lambda route: route.get("priority") or 0)
                (link,) = _ask(netlink, RTM_GETLINK, index=best.get("oif"))
                return Link(link.get("ifname"), link.get("mtu"))
    return None


def interfaces_towards(addresses: set[Address]) -> dict[Address, str | None]:
    """Return for each address the interface that the kernel would send by, or None if it has no route."""
    found: dict[Address, str | None] = {}
    with _route_socket() as netlink:
        for address in addresses:
            whole = {"family": socket_family(address), "dst_len": 128 if family(address) == 6 else 32}
            try:
                (route,) = _ask(netlink, RTM_GETROUTE, attrs=[("RTA_DST", address)], **whole)
                found[address] = socket.if_indextoname(route.get("oif"))
            except (NetlinkError, OSError):
                found[address] = None
    return found


def _route_socket() -> NetlinkSocket:
    netlink = NetlinkSocket(NETLINK_ROUTE)
    netlink.marshal.msg_map = {RTM_NEWROUTE: rtmsg, RTM_NEWLINK: ifinfmsg}
    return netlink


def _ask(netlink: NetlinkSocket, kind: int, flags: int = 0, **fields: object) -> Any:
    question = ifinfmsg() if kind == RTM_GETLINK else rtmsg()
    question.update(fields)
    return netlink.nlm_request(question, kind, NLM_F_REQUEST | flags)


def examine_backends(settings: Settings, files: Inputs, report: Report | None) -> Iterator[Finding]:
    if files.serve:
        name = report.node.fqdn.rstrip(".") if report and report.node else ""
        yield from _served(files.serve.for_domain(name) if name else files.serve, settings, report)
    addresses = {settings.dest_ip} if settings.dest_ip else set()
    if files.ingress:
        for service in files.ingress.good.values():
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


def _served(config: ServeConfig, settings: Settings, report: Report | None) -> Iterator[Finding]:
    backends = {route.backend for route in config.routes()}
    if sysctls.has_link(sink_link(settings.tunnel)):
        from containerboot.features.kill_switch.group import join_group  # Memory counts against the container.

        join_group()  # The kill switch takes tailscaled's mark from every other group.
    probes = asyncio.run(probe(backends, as_daemon=not settings.userspace))
    if untried := backends - probes.keys():
        why = "a probe that their programs do not see needs Linux 4.12, and on the newest kernels also NET_ADMIN"
        yield Finding("backends", WARN, f"{len(untried)} serve backends are not tried, since {why}.")
    yield from (Finding("backends", FAIL, reason) for reason in dead_backends(config, probes, settings).values())
    if probes and not any(probes.values()):
        yield Finding("backends", OK, f"{len(probes)} serve backends take connections")
    if settings.probes_backends and "" in probes.values():
        from containerboot.commands.doctor_requests import STAND_IN_VISITOR, try_web_backends

        visitor = report.node.addresses[0] if report and report.node else STAND_IN_VISITOR
        yield from try_web_backends(
            [each for each in config.routes() if probes.get(each.backend) == ""], settings, visitor
        )


def _routed(addresses: set[Address]) -> Iterator[Finding]:
    """Test the routes to backends whose every port is forwarded, where there is no one port to try."""
    unrouted = sorted(address for address, link in interfaces_towards(addresses).items() if link is None)
    for address in unrouted:
        yield Finding("backends", FAIL, f"There is no route to {address}. Correct the address, or add a route.")
    if addresses and not unrouted:
        yield Finding("backends", OK, f"{len(addresses)} backend addresses have a route. No port of theirs is tried")


def _targets(settings: Settings, report: Report | None) -> Iterator[Finding]:
    if report is None or report.node is None:
        yield Finding("backends", WARN, "Tailnet targets are not tested. Run doctor again once the node is running.")
        return
    failures = [trouble.reason for trouble in report.waiting if trouble.topic in (Topic.FIREWALL, Topic.SERVICES)]
    links = interfaces_towards({target.address for target in report.rules.targets} if report.rules else set())
    forwards = report.rules.forwards if report.rules else ()
    if names := {rule.to: rule.name for rule in forwards if links.get(rule.to, settings.tunnel) != settings.tunnel}:
        failures += asyncio.run(_why_unrouted(names, LocalApi(settings.socket)))
    yield from (Finding("backends", FAIL, failure) for failure in failures)
    if not failures:
        yield Finding("backends", OK, f"{len(links)} tailnet target addresses are routed through {settings.tunnel}")


async def _why_unrouted(names: dict[Address, str], api: LocalApi) -> list[str]:
    from containerboot.tailscale.targets import why_unrouted

    reasons: dict[str, str] = {}
    with suppress(Problem):
        known, unknown = why_unrouted(names, await api.peers(), accepts_routes=(await api.prefs()).accepts_routes)
        reasons = known | unknown
    return [
        reasons.get(name) or f"The target {address} is not routed through the tunnel. Look at `ip rule`."
        for address, name in sorted(names.items())
    ]
