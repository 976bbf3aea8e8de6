"""Ports that peers must not reach.

In userspace mode tailscaled passes a peer on to 127.0.0.1, at any port that it does not serve. So such a port is
served, with nothing behind it. A site of a reserved name marks it as ours, and so it needs no record.
"""

from collections.abc import Collection

from containerboot.serve.model import ServeConfig

_SITE = "closed.containerboot.invalid:"
_HANDLERS = {"Handlers": {"/": {"Text": "containerboot keeps peers from this port."}}}


def without_closed_ports(config: ServeConfig) -> ServeConfig:
    sites = config.document.get("Web", {})
    if not (closed := {host.removeprefix(_SITE) for host in sites if host.startswith(_SITE)}):
        return config
    sites = {host: site for host, site in sites.items() if not host.startswith(_SITE)}
    closed -= {host.rpartition(":")[2] for host in sites}  # A person has put a site there.
    ports = config.document.get("TCP", {})
    ports = {port: entry for port, entry in ports.items() if not (port in closed and entry == {"HTTP": True})}
    others = {name: part for name, part in config.document.items() if name not in ("TCP", "Web")}
    kept = {name: part for name, part in (("TCP", ports), ("Web", sites)) if part}
    return ServeConfig(others | kept, config.unadvertised)


def with_closed_ports(config: ServeConfig, ports: Collection[int]) -> ServeConfig:
    """Return the config with these ports closed and no others. One that it serves itself is meant for peers."""
    config = without_closed_ports(config)
    document = config.document
    if not (closed := [str(port) for port in ports if str(port) not in document.get("TCP", {})]):
        return config
    listeners = document.get("TCP", {}) | {port: {"HTTP": True} for port in closed}
    sites = document.get("Web", {}) | {_SITE + port: _HANDLERS for port in closed}
    return ServeConfig(document | {"TCP": listeners, "Web": sites}, config.unadvertised)
