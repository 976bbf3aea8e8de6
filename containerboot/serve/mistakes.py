"""Why a part of a serve config cannot answer. tailscaled accepts nearly all of these in silence."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from containerboot.base import limits
from containerboot.base.documents import type_name
from containerboot.base.errors import shown
from containerboot.serve.model import PLACEHOLDER, TAILNET, ServeConfig
from containerboot.settings.values import closest

# The fields of each kind of object, and the type that tailscaled demands of each.
_Kind = Mapping[str, type]
_TOP: _Kind = {"TCP": dict, "Web": dict, "Services": dict, "AllowFunnel": dict, "Foreground": dict, "ETag": object}
_SERVICE: _Kind = {"TCP": dict, "Web": dict, "Tun": bool}
_PORT: _Kind = {"HTTPS": bool, "HTTP": bool, "TCPForward": str, "TerminateTLS": str, "ProxyProtocol": int}
_SITE: _Kind = {"Handlers": dict}
_HANDLER: _Kind = {"Proxy": str, "Path": str, "Text": str, "Redirect": str, "AcceptAppCaps": list}
_TARGETS = ("proxy", "path", "text", "redirect")
_HOMES = (
    (_TOP, "at the top level"),
    (_SERVICE, "in a Service"),
    (_PORT, "in a port of TCP"),
    (_SITE, "in a host of Web"),
    (_HANDLER, "in a path of Handlers"),
)
_WRITE = {bool: "true or false, with no quotes", str: "text in quotes", int: "1 or 2", list: "a list"}
_FUNNEL_EXAMPLE = f'{{"{PLACEHOLDER}:443": true}}'
_SCHEMES = ("http", "https", "https+insecure", "unix")


def likely_mistakes(config: ServeConfig) -> Iterator[str]:
    """Name the mistakes that show without a tailnet. `config` still has its placeholders."""
    return _first_few(mistake for name, scope in config.scopes() for mistake in _scope(name, scope))


def foreign_hosts(config: ServeConfig, own_name: str) -> Iterator[str]:
    """Name each Web host that is not this node's. `config` has its placeholders filled in."""
    funnel = config.document.get("AllowFunnel")
    suffix = own_name.partition(".")[2]

    def is_foreign(host: str) -> bool:
        name = host.rpartition(":")[0]
        if _host_fault(host) or name == own_name or name.endswith(f".{own_name}"):
            return False
        if name.endswith(f".{suffix}"):
            # Plain HTTP appends the suffix to any Host header, so a longer name serves an address or an alias.
            return name.partition(".")[2] == suffix
        # Funnel can serve a domain of the user's own.
        return name.endswith(".ts.net") or not (isinstance(funnel, dict) and funnel.get(host))

    return _first_few(
        f"the host {shown(host)} cannot match any request to this node, whose name is {own_name}."
        f" Write {PLACEHOLDER} in place of the name."
        for host in config.document.get("Web", {})
        if is_foreign(host)
    )


def _first_few(mistakes: Iterator[str]) -> Iterator[str]:
    yield from islice(mistakes, limits.NAMED_MISTAKES)
    if next(mistakes, None):
        yield f"there are more mistakes than these {limits.NAMED_MISTAKES}. Correct these to see the rest."


def _scope(service: str, scope: dict[str, Any]) -> Iterator[str]:
    inside = f" of {shown(service)}" if service else ""
    ports = {int(port): entry for port, entry in scope.get("TCP", {}).items()}
    sites = scope.get("Web", {})
    yield from _fields(scope, _SERVICE if service else _TOP, shown(service) if service else "the top level")
    if service and not service.startswith("svc:"):
        yield f"{shown(service)} is not the name of a Service. Write {shown('svc:' + service)}."
    if scope.get("Tun") is True and service and (ports or sites):
        yield f"{shown(service)} has Tun beside TCP or Web, so tailscaled refuses the whole config. Keep one."

    served = set()
    for host, site in sites.items():
        served.add(port := _port_of(host))
        if fault := _host_fault(host, service):
            yield f"the host {shown(host)}{inside} cannot match any request{fault}."
        elif not _is_web(ports.get(port, {})):
            entry = f'"{port}": {{"{"HTTP" if port in (80, 8080) else "HTTPS"}": true}}'
            yield (
                f"the host {shown(host)}{inside} cannot answer: TCP does not open port {port} for HTTP or HTTPS."
                f" Put {entry} in TCP, or give the host a port that is there."
            )
        yield from _site(host, site)
    for port, entry in ports.items():
        what = f"TCP port {port}{inside}"
        yield from _port(what, entry, service)
        # A host with a fault of its own may be the one that was meant for this port.
        if _is_web(entry) and served.isdisjoint((port, 0)):
            yield f"{what} cannot answer: Web has no host that ends in :{port}. Add one, or remove the port."
    if not service and isinstance(scope.get("AllowFunnel"), dict):
        yield from _funnel(scope["AllowFunnel"], ports, sites)


def _fields(given: dict[str, Any], kind: _Kind, what: str) -> Iterator[str]:
    for key, value in given.items():
        name = key if key in kind else next((name for name in kind if name.lower() == key.lower()), None)
        if name is None:
            if not re.match(r"[$_/#]|comment", key, re.IGNORECASE):  # JSON's stand-ins for a comment.
                fix = _unknown_field_fix(key, kind)
                yield f"{shown(key)} in {what} is not a field that we know, so tailscaled may ignore it. {fix}."
        elif value is not None and kind[name] not in (object, type(value)):
            fix = _WRITE.get(kind[name], _FUNNEL_EXAMPLE if name == "AllowFunnel" else "an object")
            yield f"{name} in {what} is {type_name(value)}, so tailscaled refuses the whole config. Write {fix}."


def _unknown_field_fix(key: str, kind: _Kind) -> str:
    for home, place in _HOMES:
        if key.lower() in map(str.lower, home):
            return f"It belongs {place}"
    if kind is _SITE and key.startswith("/"):
        return "It belongs in Handlers"
    spellings = {name.lower(): name for name in kind}
    guess = closest(key[:40].lower(), list(spellings), 0.6)
    return f"Write {spellings[guess]}" if guess else f"The fields there are {', '.join(kind)}"


def _port_of(host: str) -> int:
    """Return a Web host's port, or 0 if it has none that tailscaled would look up."""
    _, colon, port = host.rpartition(":")
    return int(port) if colon and re.fullmatch(r"[1-9][0-9]{0,4}", port) and int(port) <= 65535 else 0


def _is_web(port: dict[str, Any]) -> bool:
    return bool(port.get("HTTP") or port.get("HTTPS"))


def _host_fault(host: str, service: str = "") -> str:
    """Return the words that complete "... cannot match any request", if the host has a fault."""
    if "://" in host:
        return ": it is a URL. Write the name and the port alone"
    if not _port_of(host):
        return " without a port. End it with one, such as :443"
    fault = _name_fault(host.rpartition(":")[0], service)
    return fault and f": {fault}"


def _name_fault(name: str, service: str) -> str:
    """Return why a name matches nothing. tailscaled compares it exactly with the node's or the Service's full name."""
    label = service.removeprefix("svc:")
    right = f"the Service's full name, such as {shown(label + '.example.ts.net')}" if service else PLACEHOLDER
    rest = name.replace(PLACEHOLDER, "a.b").replace(TAILNET, "a.b")
    if service and name.startswith(PLACEHOLDER):
        return f"{PLACEHOLDER} is the node's name, not the Service's. Write {right}"
    if not name:
        return f"its name is empty. Write {right}" + ("" if service else f", which in a Compose file is ${right}")
    if "$" in rest or "{" in rest:
        return f"only {PLACEHOLDER} is filled in. Write {right}"
    if rest != rest.strip().lower().removesuffix("."):
        return "names are compared exactly. Write it in lower case, with no space and no last dot"
    if service and name.partition(".")[0] != label:
        return f"it is not the Service's name. Write {right}"
    if not re.fullmatch(r"[^*:]+\.[^*:]*[^*:0-9]", rest[-300:]):
        return f"it is not a full DNS name. Write {right}"
    return ""


def _site(host: str, site: dict[str, Any]) -> Iterator[str]:
    yield from _fields(site, _SITE, f"the host {shown(host)}")
    # The operator writes an empty Handlers for an Ingress whose backend is not there yet.
    if not site or any(key.startswith("/") for key in site):
        yield f'the host {shown(host)} cannot answer: it has no Handlers. Write {{"Handlers": {{"/": ...}}}}.'
    for path, handler in site.get("Handlers", {}).items():
        what = f"the handler {shown(host + path)}"
        faults = _fields(handler, _HANDLER, what)
        if first := next(faults, None):
            yield first
            yield from faults
        elif not any(value and key.lower() in _TARGETS for key, value in handler.items()):
            yield f"{what} has no target, so it answers 500. Give it Proxy, Path, Text or Redirect."
        if not path.startswith("/"):
            yield f"the path {shown(path)} of {shown(host)} cannot match any request. Begin it with /."
        elif path.endswith("/*"):
            yield f"the path {shown(path)} of {shown(host)} is not a pattern. Remove the *: a path covers all below it."
        if isinstance(backend := handler.get("Proxy"), str) and (fault := _proxy_fault(backend)):
            yield f"the proxy for {shown(host + path)} {fault}"


def _proxy_fault(backend: str) -> str:
    scheme, found, rest = backend.partition("://")
    if found and scheme not in _SCHEMES:
        fix = "https+insecure://" if "insecure" in scheme else "http://, https:// or https+insecure://"
        return f"has the unknown scheme {shown(scheme)}. Write {fix}"
    authority = (rest if found else backend).partition("/")[0]
    if "$" in authority.replace(PLACEHOLDER, ""):
        return f"has a variable, but only {PLACEHOLDER} is filled in. Write its value."
    return ""


def _port(what: str, entry: dict[str, Any], service: str) -> Iterator[str]:
    faults = _fields(entry, _PORT, what)
    forward = entry.get("TCPForward")
    name = entry.get("TerminateTLS")
    if first := next(faults, None):
        yield first
        yield from faults
    elif not (forward or _is_web(entry)):
        yield f"{what} cannot answer: it has none of HTTPS, HTTP and TCPForward. Give it one."
    elif forward and _is_web(entry):
        yield f"{what} serves Web, so its TCPForward is never used. Remove either that, or HTTP and HTTPS."
    elif entry.get("HTTP") and entry.get("HTTPS"):
        yield f"{what} has both HTTP and HTTPS, and cannot answer plain HTTP. Keep one."
    elif forward and not forward.startswith("unix:") and not re.fullmatch(r"[^/$]*:\w+", forward[-300:]):
        yield f"{what} cannot connect to {shown(forward)}. Write TCPForward as host:port, such as 127.0.0.1:5432."
    elif forward and name and (fault := _name_fault(name, service)):
        yield f"{what} can get no certificate for its TerminateTLS {shown(name)}: {fault}."


def _funnel(allowed: dict[str, Any], ports: dict[int, dict[str, Any]], sites: dict[str, Any]) -> Iterator[str]:
    for host, on in allowed.items():
        what = f"{shown(host)} in AllowFunnel"
        if not isinstance(on, bool | None):
            yield f"{what} is {type_name(on)}, so tailscaled refuses the whole config. Write {_WRITE[bool]}."
        elif on and host not in sites:
            if fault := _host_fault(host):
                yield f"{what} cannot match any request{fault}."
            elif not ports.get(_port_of(host), {}).get("TCPForward"):
                yield f"{what} is neither a host of Web nor a forwarded port, so nothing answers. Make them agree."
