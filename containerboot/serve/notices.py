"""Notices on what is served. Each function gives reasons by subject."""

import re
from collections.abc import Mapping, Set
from contextlib import suppress

from containerboot.base.errors import shown
from containerboot.serve.advice import fix_for
from containerboot.serve.model import ServeConfig
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Grants

_IN_OUR_NETWORK = r"[0-9]+$|([a-z+]+://)?(localhost\b(?![.-])|127\.|\[::1])"
_LEFT_BEHIND = (
    " If it runs with network_mode: service, a restart of this container alone has left it in a dead network: restart"
    " it too."
)


def dead_backends(config: ServeConfig, probes: Mapping[str, str], settings: Settings) -> dict[str, str]:
    if not any(probes.values()):
        return {}
    dead: dict[str, dict[str, str]] = {}
    for route in config.routes():
        if why := probes.get(route.backend):
            dead.setdefault(route.service, {})[route.backend] = why
    held = set() if settings.userspace else config.document.get("TCP", {}).keys()
    return {service: _why_dead(service, backends, settings, held) for service, backends in dead.items()}


def _why_dead(service: str, backends: Mapping[str, str], settings: Settings, held: Set[str]) -> str:
    """`held` has the ports on which tailscaled itself listens in this network."""
    first, *others = backends
    # A Pod's network outlasts its containers, but under Docker the network is the sidecar's own.
    may_be_left_behind = not settings.api_server and any(re.match(_IN_OUR_NETWORK, each) for each in backends)
    also = f" Nor do its others, {shown(others, 300)}." if others else ""
    fix = f"Start it, or correct its address.{_LEFT_BEHIND if may_be_left_behind else ''}"
    if re.match(_IN_OUR_NETWORK, first) and (port := _port_of(first)) in held:
        fix = (
            f"tailscaled holds port {port}, since it serves that, so an app here cannot listen on it at every address."
            " Have the app listen on 127.0.0.1, or on another port."
        )
    elif backends[first].startswith("no answer"):
        fix = fix_for(backends[first], is_operators=settings.is_operators)
    return f"The backend of {service}, {shown(first)}, takes no connection: {backends[first]}.{also} {fix}"


def _port_of(backend: str) -> str:
    from containerboot.serve.backend_address import parse_backend  # With urllib.parse, which the probe has loaded.

    with suppress(ValueError):
        return str(parse_backend(backend).port)
    return ""


def closed_funnels(config: ServeConfig, grants: Grants) -> dict[str, str]:
    reasons = {}
    for host in sorted(config.funnel):
        if not grants.may_funnel:
            fix = 'Give this node the attribute "funnel" under nodeAttrs in the tailnet\'s policy file.'
        elif grants.funnel_ports and not _is_among(host.rpartition(":")[2], grants.funnel_ports):
            fix = f"Serve it on one of the ports {grants.funnel_ports}."
        else:
            continue
        reasons[host] = f"Funnel is set for {host} but not allowed, so only the tailnet reaches it. {fix}"
    return reasons


def _is_among(port: str, listed: str) -> bool:
    spans = (span.split("-") for span in re.findall(r"[0-9]{1,5}(?:-[0-9]{1,5})?", listed))
    number = int(port) if re.fullmatch(r"[0-9]{1,5}", port) else -1
    return any(int(ends[0]) <= number <= int(ends[-1]) for ends in spans)
