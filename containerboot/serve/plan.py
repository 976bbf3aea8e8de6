"""What tailscaled should serve, and which certificates that takes."""

from collections.abc import Set
from typing import Any

from msgspec import Struct

from containerboot.serve.model import ServeConfig
from containerboot.tailscale.tailnet import Dns, Node

NO_HTTPS = "no-https"


class ServePlan(Struct, frozen=True):
    config: ServeConfig | None  # None: leave what tailscaled has stored.
    https_endpoint: str | None
    declined: str = ""


class Served(Struct, frozen=True):
    """The config in force, whether it is ours or one that tailscaled had stored."""

    config: ServeConfig
    https_endpoint: str | None = None
    dropped: frozenset[str] = frozenset()  # Services that it has replaced.
    was_applied: bool = False  # TS_SERVE_CONFIG has had its effect at least once.


def plan_serve(given: ServeConfig | None, node: Node, dns: Dns, *, is_blank: bool) -> ServePlan:
    """Plan from a serve file. A blank file removes what an earlier run stored, and a broken one keeps it."""
    domain = next(iter(dns.cert_domains or ()), NO_HTTPS)
    if given is None:
        return ServePlan(ServeConfig({}), None) if is_blank else ServePlan(None, domain)
    if domain != NO_HTTPS:
        return ServePlan(given.for_domain(domain, node.fqdn), domain)
    ports = given.document.get("TCP", {})
    cause = "but this tailnet issues no certificates. Enable HTTPS in its DNS settings."
    if any(port.get("HTTPS") for port in ports.values()):
        return ServePlan(None, NO_HTTPS, f"TS_SERVE_CONFIG is not applied: it serves HTTPS, {cause}")
    # Tailscale's entrypoint applies such a file, and its other ports work.
    with_tls = next((number for number, port in ports.items() if port.get("TerminateTLS")), None)
    why = f"TS_SERVE_CONFIG has TerminateTLS on port {with_tls}, {cause}" if with_tls else ""
    return ServePlan(given.for_domain(node.fqdn.rstrip(".")), NO_HTTPS, why)


def without_changed_ports(stored: ServeConfig, wanted: ServeConfig) -> ServeConfig | None:
    """Return `wanted` without the ports that change kind, which tailscaled refuses in one step, or None if none do.

    An empty config would do as a step between too, but would drop every other site for a moment.
    """
    before = dict(stored.scopes())
    scopes = {name: _without_clashes(before.get(name, {}), scope) for name, scope in wanted.scopes()}
    document = scopes.pop("", None) or {}
    if "Services" in document:
        document = document | {"Services": {name: scope for name, scope in scopes.items() if scope is not None}}
    return None if document == wanted.document else ServeConfig(document)


def _without_clashes(before: dict[str, Any], scope: dict[str, Any]) -> dict[str, Any] | None:
    if before and bool(before.get("Tun")) != bool(scope.get("Tun")):
        return None
    if "TCP" not in scope:
        return scope
    in_use = before.get("TCP", {})
    ports = {port: entry for port, entry in scope["TCP"].items() if _kind(in_use.get(port, entry)) == _kind(entry)}
    return scope | {"TCP": ports}


def _kind(port: dict[str, Any]) -> tuple[bool, ...]:
    return tuple(bool(port.get(field)) for field in ("HTTP", "HTTPS", "TCPForward", "TerminateTLS"))


def certificate_domains(config: ServeConfig, among: Set[str] | None = None) -> dict[str, bool]:
    """Return each domain that a Service needs a certificate for, and whether the Service is of no use without it."""
    domains: dict[str, bool] = {}
    for name, service in config.services.items():
        if among is None or name in among:
            ports = service.get("TCP", {})
            hosts = [host.removesuffix(":443") for host in service.get("Web", {}) if host.endswith(":443")]
            for domain in hosts + [str(port["TerminateTLS"]) for port in ports.values() if port.get("TerminateTLS")]:
                domains[domain] = domains.get(domain) or not ports.get("80", {}).get("HTTP")
    return domains
