"""`containerbootctl doctor`: test what this mode needs. It changes nothing."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import msgspec

from containerboot.base import log, own_process, programs, sysctls, tun
from containerboot.base.addresses import family
from containerboot.base.errors import Fatal, Problem, Refused, Transient
from containerboot.base.troubles import Kind
from containerboot.commands import links
from containerboot.commands.doctor_network import default_link, examine_backends
from containerboot.commands.inputs import Inputs, network_problems
from containerboot.commands.links import LINK_OF
from containerboot.commands.output import COLOURS, FAIL, OK, WARN, Finding, print_json, print_row
from containerboot.commands.running import ask, fetch_report
from containerboot.features.small_mtu.detect import TUNNEL_BYTES, find_small_mtu
from containerboot.forward.families import forwarding_needs, needs_in_force
from containerboot.forward.listing import is_in_place
from containerboot.forward.netfilter import choose_firewall
from containerboot.kube.api import ApiServer
from containerboot.kube.secret import REVIEW_SECONDS, Permissions, StateSecret
from containerboot.run import preflight
from containerboot.run.report import Depth, Report
from containerboot.settings import load as inputs
from containerboot.settings.model import Settings, describe_state, sink_link
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.notices import moment
from containerboot.tailscale.relayed import BUSY_BYTES, why_relayed
from containerboot.tailscale.saved_login import SERVER, TAILSCALES_SERVER, without_login

NODE = "node"
ANSWER_SECONDS = 5


def run(*, as_json: bool) -> int:
    findings = [Finding(each.test, each.result, log.clean(each.detail)) for each in _examine()]
    ok = all(finding.result != FAIL for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": findings})
    else:
        for finding in findings:
            print_row(finding.test, f"{finding.result:<6}{finding.detail}", COLOURS[finding.result])
    return 0 if ok else 1


def _examine() -> Iterator[Finding]:
    try:
        settings = inputs.load_settings(os.environ)
    except Fatal as error:
        yield from (Finding("settings", FAIL, reason) for reason in error.args)
        return
    try:
        report = fetch_report(Depth.READY)
    except Transient:
        report = None
    mounted = Inputs(settings)
    problems = [*mounted.problems, *preflight.missing_programs(), *preflight.cert_dir_problems(settings)]
    problems += network_problems(settings)
    warnings = [each for each in (*settings.warnings, *mounted.warnings) if each != inputs.why_state_is_lost(settings)]
    yield from [Finding("settings", FAIL, problem) for problem in problems] or [Finding("settings", OK, "valid")]
    yield from (Finding("settings", WARN, warning) for warning in warnings)
    if not settings.userspace:
        yield _attempt("tun", lambda: f"{tun.TUN} {'opens' if tun.check_tun() else 'will be made at start'}")
        yield _attempt("capabilities", lambda: _capabilities(settings))
        yield from _sysctls(settings, mounted, report)
        yield _attempt("firewall", lambda: _firewall(settings, report))
    yield from _route(settings, report)
    yield _login_server(settings, mounted, report)
    if report and report.node:
        yield from asyncio.run(_relay(LocalApi(settings.socket)))
    if settings.state_secret:
        yield from _rbac(settings, report)
    yield _attempt("state", lambda: _state(settings))
    backends = list(examine_backends(settings, mounted, report))
    yield from _chain(report, backends, has_tested_sites=bool(mounted.serve)) if report else backends


def _chain(report: Report, backends: list[Finding], *, has_tested_sites: bool) -> Iterator[Finding]:
    """Yield the links that `why` has, with all that `status` waits for and every notice."""
    said = [Finding(LINK_OF.get(each.topic, NODE), FAIL, each.reason) for each in report.waiting]
    said += [
        Finding(LINK_OF.get(each.kind, "notice"), FAIL if each.kind is Kind.VISITS else WARN, each.reason)
        for each in report.notices
        if not (each.kind is Kind.BACKEND and has_tested_sites)
    ]
    tested = {each.detail for each in backends}
    if_well = _well_links(report)
    for link in (NODE, links.CONFIG, links.CERTIFICATE, links.ADVERTISED, links.APPROVED, links.TARGET, links.VISITS):
        if link == links.VISITS:
            yield from backends
        if found := [each for each in said if each.test == link]:
            yield from (each for each in found if each.detail not in tested)
        elif words := if_well.get(link):
            yield Finding(link, OK, words)
    yield from (each for each in said if each.test == "notice")


def _well_links(report: Report) -> dict[str, str]:
    """Return what to say of each link that this node has, if nothing is wrong with it."""
    if not report.node:
        return {}
    count = len(report.served) + (len(report.rules.forwards) if report.rules else 0)
    ends = [each.expires for each in report.certificates if each.expires]
    advertised = log.some_of({*report.advertised, *report.routes})
    return {
        NODE: f"it runs as {report.node.fqdn.rstrip('.')}",
        links.CONFIG: f"{count} routes and forwards are in force" if count else "",
        links.CERTIFICATE: f"the first of {len(ends)} ends on {moment(min(ends))}" if ends else "",
        links.ADVERTISED: advertised,
        links.APPROVED: advertised and "no approval is known to be missing",
        links.VISITS: "none were seen to fail",
    }


def _login_server(settings: Settings, mounted: Inputs, report: Report | None) -> Finding:
    """tailscaled's own word comes first: it has the real way, which a kill switch closes to us."""
    url = mounted.config.server if mounted.config else settings.login.flags.get(SERVER, "")
    if report:
        api = LocalApi(settings.socket)
        with suppress(Problem, TimeoutError):
            url = asyncio.run(asyncio.wait_for(api.prefs(), ANSWER_SECONDS)).control_url or url
            if asyncio.run(api.status(ANSWER_SECONDS)).is_online:
                return Finding("login", OK, f"connected to {without_login(url) or TAILSCALES_SERVER}")
    if sysctls.has_link(sink_link(settings.tunnel)):
        return Finding(
            "login", WARN, "The way to the login server is not tested, since the kill switch closes it to us."
        )
    from containerboot.commands.doctor_requests import try_login_server  # Memory counts against the container.

    return try_login_server(url)


def _attempt(test: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(test, OK, attempt())
    except Problem as error:
        return Finding(test, FAIL, str(error))


def _capabilities(settings: Settings) -> str:
    own_process.check_net_admin()
    if settings.firewall_mode == "iptables" and not own_process.has_capability(own_process.NET_RAW):
        raise Refused("iptables needs the NET_RAW capability. Add it, or set TS_DEBUG_FIREWALL_MODE=nftables.")
    return "NET_ADMIN is granted"


def _sysctls(settings: Settings, mounted: Inputs, report: Report | None) -> Iterator[Finding]:
    uplink = bool(sysctls.ipv6_default_routes())
    set_at_start = forwarding_needs(settings, mounted.config_routes, ipv6_uplink=uplink)
    in_force = needs_in_force(settings, report.routes, report.rules, ipv6_uplink=uplink) if report else {}
    for_groups = {family(address) for address in settings.pod_ips} if settings.has_rules else set()

    def examine(needed: int) -> str:
        name = sysctls.FORWARDING[needed]
        if sysctls.check_forwarding(needed):
            return f"{name} is 1"
        if report is None and needed in set_at_start:
            return f"{name} will be set at start"
        raise Refused(
            f"{name} is not 1, so nothing is forwarded. Run `sysctl -w {name}=1`, and set it for the container."
        )

    for needed in sorted({*set_at_start, *for_groups, *in_force}):
        yield _attempt("sysctls", partial(examine, needed))


def _firewall(settings: Settings, report: Report | None) -> str:
    firewall = choose_firewall(settings)
    if report and report.firewall == firewall.other.name:
        firewall = choose_firewall(settings._replace(firewall_mode=report.firewall))
    name = firewall.backend.name
    if (
        report
        and report.rules
        and report.rules.forwards
        and not is_in_place(firewall.backend.read(), name, report.rules)
    ):
        raise Refused(
            f"Some of our {name} rules are missing or changed. They are put back within 15 s: find what removes them."
        )
    if name == "iptables" and "legacy" not in programs.run(["iptables", "--version"]):
        return "iptables works. tailscaled's own rules are in nftables, and are repaired only if `nft` is on PATH"
    return f"{name} works"


def _route(settings: Settings, report: Report | None) -> Iterator[Finding]:
    link = default_link()
    if link is None:
        fix = "Attach the container to a network that has a gateway."
        yield Finding("route", FAIL, f"There is no default route, so the control server cannot be reached. {fix}")
        return
    yield Finding("route", OK, f"the default route is by {link.name}")
    if (small := find_small_mtu(os.environ)) is None:
        yield Finding("mtu", OK, f"{link.name} has MTU {link.mtu}")
    elif report and (report.small_mtu or TUNNEL_BYTES) > small.packet_bytes:
        yield Finding("mtu", FAIL, f"{small}, and has shrunk since the start. Transfers crawl: restart the container.")
    elif not settings.userspace and (report is None or report.firewall):
        yield Finding("mtu", OK, f"{small}, so {small.with_firewall}")
    else:
        yield Finding("mtu", WARN, f"{small}, so {small.without_firewall}.")


async def _relay(api: LocalApi) -> list[Finding]:
    try:
        relayed = [peer for peer in await api.peers() if peer.is_relayed]
        stun = await api.stun_counts() if relayed else (0, 0)
    except Problem as error:
        return [Finding("relay", WARN, f"The paths to peers are unknown: {error}.")]
    # Every path begins at a relay, so one that has carried little says nothing.
    slow = [peer for peer in relayed if peer.rx_bytes + peer.tx_bytes >= BUSY_BYTES]
    found = [Finding("relay", WARN, why_relayed(peer, (0, 0), stun)) for peer in slow]
    return found or [Finding("relay", OK, "no busy peer is reached through a relay")]


def _rbac(settings: Settings, report: Report | None) -> Iterator[Finding]:
    try:
        if report and report.secret_name == settings.state_secret:  # That spares the container a second client.
            found = msgspec.json.decode(ask(Depth.PERMISSIONS, REVIEW_SECONDS + 5), type=Permissions)
        else:
            found = asyncio.run(_review_permissions(settings))
    except Transient as error:
        found = Permissions(unknown=str(error).rstrip("."))
    except Fatal as error:
        found = Permissions(denied=str(error))
    if found.unknown:
        fix = "Check the Pod's network policy and its token."
        yield Finding("rbac", FAIL, f"Permissions are unknown: {found.unknown}. {fix}")
    elif found.denied:
        yield Finding("rbac", FAIL, found.denied)
    else:
        yield Finding("rbac", OK, f"Secret {settings.state_secret} can be read, updated and patched")
    if not found.may_create_events:
        yield Finding("rbac", WARN, "Lasting trouble cannot become an Event. Add create on events to the Role.")


async def _review_permissions(settings: Settings) -> Permissions:
    server = ApiServer(settings)
    await server.choose_address()
    return await StateSecret(server, settings.state_secret).review_permissions()


def _state(settings: Settings) -> str:
    tests = preflight.socket_problems, preflight.state_problems, preflight.state_owner_problems
    if problems := [problem for test in tests for problem in test(settings)]:
        raise Refused(" ".join(problems))
    if why := inputs.why_state_is_lost(settings):
        raise Refused(why)
    return f"kept in {describe_state(settings)}"
