"""Putting a serve config together, for the sources that are not in tailscaled's own format."""

from typing import Any

PLACEHOLDER = "${TS_CERT_DOMAIN}"
TAILNET = "${CONTAINERBOOT_TAILNET}"  # What follows the first dot of the node's name.


def add_listener(
    document: dict[str, Any], service: str, kind: str, port: int, target: Any, *, path: str = "/", funnel: bool = False
) -> None:
    """`kind` is https or http, with a handler as the target, or tcp or tls, with an address."""
    scope = document.setdefault("Services", {}).setdefault(service, {}) if service else document
    name = f"{service.removeprefix('svc:')}.{TAILNET}" if service else PLACEHOLDER
    if kind in ("https", "http"):
        entry: dict[str, object] = {kind.upper(): True}
        scope.setdefault("Web", {}).setdefault(f"{name}:{port}", {"Handlers": {}})["Handlers"][path] = target
    else:
        entry = {"TCPForward": target, "TerminateTLS": name} if kind == "tls" else {"TCPForward": target}
    scope.setdefault("TCP", {})[str(port)] = entry
    if funnel:
        document.setdefault("AllowFunnel", {})[f"{name}:{port}"] = True
