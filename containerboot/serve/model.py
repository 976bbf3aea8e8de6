"""A serve config. It is tailscaled's format, so fields that we do not know pass through."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from containerboot.base.documents import Fields, as_object, parse_document
from containerboot.base.errors import Refused, shown

TOP = Fields(("TCP", "Web", "Services", "AllowFunnel", "Foreground"))
_SERVICE = Fields(("TCP", "Web", "Tun"))
_PORT = Fields(("HTTPS", "HTTP", "TCPForward", "TerminateTLS"))
_SITE = Fields(("Handlers",))
_HANDLER = Fields(("Proxy",))
PLACEHOLDER = "${TS_CERT_DOMAIN}"
TAILNET = "${CONTAINERBOOT_TAILNET}"  # What follows the first dot of the node's name.


class Route(Struct, frozen=True, gc=False):
    service: str  # The Tailscale Service, or else the site or port.
    served: str
    backend: str
    public: bool


class ServeConfig(Struct, frozen=True):
    document: dict[str, Any]  # Known field names are in their usual case, and known maps are objects.
    unadvertised: frozenset[str] = frozenset()  # Services that are served, but are not to be advertised.

    @property
    def services(self) -> dict[str, dict[str, Any]]:
        return as_object(self.document.get("Services"), "Services")

    def scopes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the node's own part of the config, named "", and then each Service's."""
        yield "", self.document
        yield from self.services.items()

    def routes(self) -> Iterator[Route]:
        funnel = self.funnel
        public_ports = {host.rpartition(":")[2] for host in funnel}
        for name, scope in self.scopes():
            for port, handler in scope.get("TCP", {}).items():
                if backend := handler.get("TCPForward"):
                    what = f"{name}:{port}" if name else f"port {port}"
                    yield Route(name or what, what, f"tcp://{backend}", not name and port in public_ports)
            for host, site in scope.get("Web", {}).items():
                for path, handler in site.get("Handlers", {}).items():
                    if backend := handler.get("Proxy"):
                        yield Route(
                            name or host, f"{host}{path}", _without_login(str(backend)), not name and host in funnel
                        )

    def subjects_at(self, service: str, port: int) -> set[str]:
        """Return what `Route.service` is for the routes on this port of a Service, or of the node if that is empty."""
        scope = self.services.get(service, {}) if service else self.document
        if not (handler := scope.get("TCP", {}).get(str(port))):
            return set()
        if service or handler.get("TCPForward"):
            return {service or f"port {port}"}
        return {host for host in scope.get("Web", {}) if host.endswith(f":{port}")}

    @property
    def funnel(self) -> set[str]:
        """Each host:port that is open to the internet."""
        allowed = self.document.get("AllowFunnel")
        return {host for host, is_on in allowed.items() if is_on} if isinstance(allowed, dict) else set()

    def public(self) -> list[str]:
        """List the routes that Funnel opens, and the open sites that have no route since they serve files or text."""
        sites = self.document.get("Web", {}).keys() & self.funnel
        routes = [route for route in self.routes() if route.public] if self.funnel else []
        return [route.served for route in routes] + sorted(sites - {route.service for route in routes})

    def tls_domains(self) -> set[str]:
        domains = set()
        for _, scope in self.scopes():
            ports = scope.get("TCP", {})
            domains |= {str(port["TerminateTLS"]) for port in ports.values() if port.get("TerminateTLS")}
            hosts = (host.rpartition(":") for host in scope.get("Web", {}))
            domains |= {name for name, _, port in hosts if ports.get(port, {}).get("HTTPS")}
        return domains

    def with_site(self, host: str, site: dict[str, Any] | None) -> "ServeConfig":
        """Return the config with this site of the node's own, or without it if `site` is None."""
        sites = {name: each for name, each in (self.document.get("Web", {}) | {host: site}).items() if each is not None}
        others = {name: part for name, part in self.document.items() if name != "Web"}
        return ServeConfig(others | ({"Web": sites} if sites else {}), self.unadvertised)

    def encode(self) -> bytes:
        return msgspec.json.encode(self.document)

    def for_domain(self, domain: str, fqdn: str = "") -> "ServeConfig":
        """Return the config with its placeholders filled in. The tailnet's name comes from `fqdn`, or else `domain`."""
        encoded = self.encode()
        for placeholder, text in ((PLACEHOLDER, domain), (TAILNET, (fqdn or domain).rstrip(".").partition(".")[2])):
            encoded = encoded.replace(placeholder.encode(), msgspec.json.encode(text)[1:-1])
        return ServeConfig(msgspec.json.decode(encoded), self.unadvertised)


def _without_login(backend: str) -> str:
    """Return a backend's URL without its user and password, since routes are shown to people."""
    return re.sub(r"^([\w+]+://)[^/]*@", r"\1", backend) if "@" in backend else backend


def parse_stored(raw: bytes) -> ServeConfig:
    """Parse the serve config that tailscaled gives back, which is `null` while it has none."""
    return from_document(parse_document(raw) or {})


def from_document(value: Any) -> ServeConfig:
    """Check the parts of a decoded serve config that we read, and give their field names the usual case."""
    document = _scope(TOP.respell(value, "the top level"))
    if "Services" in document:
        services = as_object(document["Services"], "Services")
        document["Services"] = {name: _scope(_SERVICE.respell(entry, shown(name))) for name, entry in services.items()}
    return ServeConfig(document)


def _scope(fields: dict[str, Any]) -> dict[str, Any]:
    scope = dict(fields)
    if "TCP" in scope:
        ports = as_object(scope["TCP"], "TCP")
        for port in ports:
            if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
                raise Refused(f"TCP has the key {shown(port)}, which is not a port number")
        scope["TCP"] = {port: _PORT.respell(entry, f"TCP port {port}") for port, entry in ports.items()}
    if "Web" in scope:
        scope["Web"] = {host: _site(site, shown(host)) for host, site in as_object(scope["Web"], "Web").items()}
    return scope


def _site(value: Any, what: str) -> dict[str, Any]:
    site = _SITE.respell(value, what)
    if "Handlers" not in site:
        return site
    handlers = as_object(site["Handlers"], f"Handlers of {what}")
    return site | {"Handlers": {path: _HANDLER.respell(entry, shown(path)) for path, entry in handlers.items()}}


def add_listener(
    document: dict[str, Any], service: str, kind: str, port: int, target: Any, *, path: str = "/", funnel: bool = False
) -> None:
    """Add a listener to a config. `target` is a handler for https and http, and an address for tcp and tls."""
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
