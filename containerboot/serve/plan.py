"""What tailscaled should serve and advertise, and which certificates that takes."""

from typing import Any

from containerboot.run.snapshot import ServePlan, Snapshot
from containerboot.serve.model import ServeConfig

NO_HTTPS = "no-https"


def plan_serve(snapshot: Snapshot) -> ServePlan | None:
    tailnet = snapshot.tailnet
    if tailnet is None or snapshot.node is None or tailnet.dns is None:
        return None
    if snapshot.serve_file is None:
        # With no file, what an earlier run stored must go. With a broken one, that is the last good config.
        return ServePlan(ServeConfig({}), None) if snapshot.serve_file_is_blank else None
    domain = next(iter(tailnet.dns.cert_domains or ()), NO_HTTPS)
    config = snapshot.serve_file.for_domain(domain)
    if domain == NO_HTTPS and any(port.get("HTTPS") for port in config.document.get("TCP", {}).values()):
        why = (
            "TS_SERVE_CONFIG is not applied: it serves HTTPS, but this tailnet issues no certificates."
            " Enable HTTPS on the DNS page of the admin console."
        )
        return ServePlan(None, NO_HTTPS, why)
    return ServePlan(config, domain)


def stepping_stone(stored: ServeConfig, wanted: ServeConfig) -> ServeConfig | None:
    """`wanted` without the ports that change kind, which tailscaled refuses in one step. None if no port does.

    An empty config would serve too, but would drop every other site for a moment.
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


def plan_advertised(snapshot: Snapshot) -> frozenset[str] | None:
    """The Services of the config in force. With none, the pref is not ours to touch."""
    config = snapshot.serve.config if snapshot.serve else None
    return frozenset(config.services) if config and config.services else None


def certificate_domains(snapshot: Snapshot) -> dict[str, bool]:
    """Each domain that a served Service needs a certificate for, and whether tailscaled may ask for it yet."""
    config = snapshot.serve.config if snapshot.serve else None
    dns = snapshot.tailnet.dns if snapshot.tailnet else None
    domains = set()
    for service in config.services.values() if config else ():
        domains |= {host.removesuffix(":443") for host in service.get("Web", {}) if host.endswith(":443")}
        domains |= {str(port["TerminateTLS"]) for port in service.get("TCP", {}).values() if port.get("TerminateTLS")}
    allowed = set((dns and dns.cert_domains) or ())
    return {domain: domain in allowed for domain in sorted(domains)}


def certificate_delay_seconds(failures: int, retry_after_seconds: float | None = None) -> float:
    """The wait before the next request. The CA limits failed requests, so it grows fast."""
    day = 24 * 3600.0
    if retry_after_seconds is not None:
        return min(max(retry_after_seconds, 1.0), 30 * day)
    return {1: 60.0, 2: 600.0, 3: 6000.0}.get(failures, day)
