"""The format of `tailscale serve get-config`: version, services and endpoints."""

import re
from collections.abc import Iterator
from typing import Any

from containerboot.base import limits
from containerboot.base.documents import Fields, as_object
from containerboot.base.errors import Refused, shown
from containerboot.serve.model import add_listener

VERSION = "0.0.1"
LONGEST_TARGET = 300
_FILE = Fields(("version", "services"))
_SERVICE = Fields(("endpoints", "advertised"))
# A target's scheme also says what the listener speaks.
_LISTENERS = {"http": "http", "https": "https", "https+insecure": "https", "tcp": "tcp", "tls-terminated-tcp": "tls"}
_PORTS = r"([0-9]{1,5})(?:-([0-9]{1,5}))?"
_EXAMPLE = '"tcp:80": "http://localhost:8080"'


def from_get_config(value: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """Return the config in tailscaled's format, and the Services that are not to be advertised."""
    if "endpoints" in map(str.lower, value):
        raise Refused('it has endpoints but names no Service. Put them under "services": {"svc:NAME": ...}')
    fields = _only(_FILE, value, "the top level")
    if fields.get("version", VERSION) != VERSION:
        raise Refused(f'its version is {shown(fields["version"])}, and only "{VERSION}" is known')
    document: dict[str, Any] = {}
    unadvertised = set()
    count = 0
    for name, entry in as_object(fields.get("services"), "services").items():
        if not re.fullmatch(r"svc:[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
            raise Refused(f"{shown(name)} is not the name of a Service, such as svc:wiki")
        service = _only(_SERVICE, entry, shown(name))
        if not (endpoints := as_object(service.get("endpoints"), f"endpoints of {name}")):
            raise Refused(f"{name} has no endpoints, such as {_EXAMPLE}")
        if not isinstance(is_advertised := service.get("advertised"), bool | None):
            raise Refused(f"advertised of {name} must be true or false, with no quotes")
        if is_advertised is False:
            unadvertised.add(name)
        if endpoints == {"*": "TUN"}:
            document.setdefault("Services", {})[name] = {"Tun": True}
            continue
        taken: set[int] = set()
        for key, target in endpoints.items():
            for kind, port, to in _listeners(f"the endpoint {shown(key)} of {name}", key, target):
                if port in taken:
                    raise Refused(f"{name} has two endpoints for port {port}")
                if (count := count + 1) > limits.DECLARED_PORTS:
                    raise Refused(f"its endpoints have more than the limit of {limits.DECLARED_PORTS:,} ports")
                taken.add(port)
                add_listener(document, name, kind, port, to)
    return document, frozenset(unadvertised)


def _only(known: Fields, value: Any, what: str) -> dict[str, Any]:
    fields = known.respell(value, what)
    if unknown := fields.keys() - known.names:
        raise Refused(f"{what} has {shown(min(unknown))}, but this format has only {' and '.join(sorted(known.names))}")
    return fields


def _listeners(what: str, key: str, target: object) -> Iterator[tuple[str, int, object]]:
    if target == "TUN":
        raise Refused(f'{what} is TUN, which must be the only one, as "*": "TUN"')
    protocol, _, listed = key.partition(":")
    if protocol.lower() != "tcp" or not (ports := _ports(listed)):
        raise Refused(f"{what} is not a TCP port or range, as in {_EXAMPLE}")
    if len(str(target)) > LONGEST_TARGET:  # It is repeated for each port of a range.
        raise Refused(f"{what} has a target of more than {LONGEST_TARGET} characters")
    scheme, _, rest = str(target).partition("://")
    if scheme == "file" and rest.startswith("/"):
        yield from (("https", port, {"Path": rest}) for port in ports)
        return
    host, _, listed = rest.rpartition(":")
    is_socket = rest.startswith("unix:")
    if scheme not in _LISTENERS or not (is_socket or (host and _ports(listed))):
        raise Refused(
            f"{what} needs a target with a port and one of the schemes {', '.join(_LISTENERS)}, as in {_EXAMPLE}"
        )
    to_ports = ports if is_socket else _ports(listed)
    if len(to_ports) != len(ports):
        raise Refused(f"{what} and its target have ranges of different lengths")
    for port, to_port in zip(ports, to_ports, strict=True):
        kind = _LISTENERS[scheme]
        address = rest if is_socket else f"{host}:{to_port}"
        # get-config writes HTTPS to a plain backend so. set-config makes it plain HTTP on 443, which nobody means.
        kind = "https" if (kind, port) == ("http", 443) else kind
        yield kind, port, {"Proxy": rest if is_socket else f"{scheme}://{address}"} if "http" in kind else address


def _ports(text: str) -> range:
    """Parse a port or a range of ports. Anything else gives an empty range."""
    found = re.fullmatch(_PORTS, text)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    return range(first, last + 1) if first >= 1 and last <= 65535 else range(0)
