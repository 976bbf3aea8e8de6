"""CONTAINERBOOT_SERVE: its rules, each a word of the form [LISTEN=]TARGET. features/serve_rules/ applies them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from containerboot.base.addresses import join_host_port, maybe_address
from containerboot.base.errors import shown
from containerboot.settings.environment import KERNEL_MODE_FIX, Environment

SETTING = "CONTAINERBOOT_SERVE"
WEB = ("https", "http")
UDP = "udp"
FUNNEL_PORTS = (443, 8443, 10000)
_SCHEMES = {"http": 80, "https": 443, "https+insecure": 443}
_KINDS = (*WEB, "tcp", "tls", UDP)
_PATH = r"/[A-Za-z0-9._~%@:+/-]*"


class ServeRule(NamedTuple):
    kind: str
    port: int
    to_port: int
    host: str = ""  # Empty for this network's own.
    path: str = "/"
    scheme: str = "http"
    to_path: str = ""
    service: str = ""
    funnel: bool = False

    @property
    def backend(self) -> str:
        address = join_host_port(self.host or "127.0.0.1", self.to_port)
        return f"{self.scheme}://{address}{self.to_path}" if self.kind in WEB else address

    @property
    def needs_certificate(self) -> bool:
        return self.kind in ("https", "tls")

    @property
    def target_name(self) -> str:
        """The target's host if that is a name to look up, and otherwise nothing."""
        return "" if self.host == "localhost" or maybe_address(self.host) else self.host

    def __str__(self) -> str:
        """Return the rule in its shortest spelling."""
        listener = "" if (self.kind, self.port) == ("https", 443) else f"{self.kind}:{self.port}"
        listen = ":".join(filter(None, ("funnel" if self.funnel else "", self.service, listener)))
        listen += self.path if self.kind in WEB and self.path != "/" else ""
        target = join_host_port(self.host, self.to_port) if self.host else str(self.to_port)
        if self.kind in WEB and (self.scheme != "http" or self.to_path or self.host in (*_KINDS, "funnel", "svc")):
            target = self.backend
        return f"{listen}={target}" if listen else target


class _Mistake(Exception):
    def __init__(self, cause: str, right: object) -> None:
        super().__init__(f"{cause}. Write it like {right}")


def read_serve_rules(env: Environment, *, userspace: bool) -> tuple[tuple[ServeRule, ...], tuple[ServeRule, ...]]:
    """Return the rules that tailscaled serves, and those for UDP, which go into the firewall."""
    rules, problems = parse_serve_rules(env.words(SETTING))
    env.problems += problems
    if env.text(SETTING) and env.text("TS_SERVE_CONFIG"):
        env.problems.append(f"{SETTING} and TS_SERVE_CONFIG both say what to serve. Remove one.")
    udp = tuple(rule for rule in rules if rule.kind == UDP)
    if udp and userspace:
        env.problems.append(f"{SETTING} has {udp[0]}, and UDP needs kernel networking. {KERNEL_MODE_FIX}.")
    return tuple(rule for rule in rules if rule.kind != UDP), udp


def in_place_of(variable: str) -> str | None:
    """Return what to write for a variable that other images, and their guides, use for serving."""
    pattern = r"(?:TS|CONTAINERBOOT)_(?:ENABLE_|USE_)?(SERVE|FUNNEL)(?:_(?:PORTS?|MODE|TARGET|PATH|ENABLED?))?"
    if found := re.fullmatch(pattern, variable):
        return f"{SETTING}=PORT" if found[1] == "SERVE" else f"{SETTING}=funnel=PORT"
    return None


def parse_serve_rules(texts: Iterable[str]) -> tuple[tuple[ServeRule, ...], list[str]]:
    """Return the rules that can be used, and what is wrong with the others."""
    rules: dict[object, ServeRule] = {}
    first_on_port: dict[object, ServeRule] = {}
    problems = []
    for text in texts:
        try:
            rule = _parse(text)
            port = rule.service, rule.kind == UDP, rule.port
            place = port, rule.path.rstrip("/")
            _check_sharing(rule, first_on_port.setdefault(port, rule), rules.get(place, rule))
            rules[place] = rule
        except _Mistake as mistake:
            head, has_scheme, rest = text.partition("://")
            safe = f"{head}://...@{rest.rpartition('@')[2]}" if has_scheme and "@" in rest else text  # A password.
            problems.append(f"{SETTING} has {shown(safe)}, {mistake}")
    return tuple(rules.values()), problems


def _check_sharing(rule: ServeRule, on_port: ServeRule, on_path: ServeRule) -> None:
    elsewhere = rule._replace(port=8443 if rule.port != 8443 else 10000)
    if rule.funnel != on_port.funnel:
        raise _Mistake(f"whose port is also that of {on_port}, and Funnel opens a whole port", elsewhere)
    if rule.kind != on_port.kind or rule != on_path:
        raise _Mistake(f"which listens where {on_path if rule != on_path else on_port} does", elsewhere)


def _parse(text: str) -> ServeRule:
    if "," in text:
        raise _Mistake("but words are separated by spaces", "8080 /api=api:9000")
    listen, equals, target = text.partition("=")
    if not equals or "://" in listen:
        _check_lone_target(text)
        listen = ""
        target = text
    rule = _with_target(_parse_listen(listen), target)
    if rule.funnel and (rule.service or rule.kind in ("http", UDP)):
        raise _Mistake("but Funnel takes neither a Service, plain HTTP nor UDP", f"funnel={rule.to_port}")
    if rule.funnel and rule.port not in FUNNEL_PORTS:
        raise _Mistake("but Funnel has only the ports 443, 8443 and 10000", rule._replace(port=8443))
    if rule.kind == UDP and rule.service:
        raise _Mistake("but a Service takes no UDP", rule._replace(service=""))
    if rule.kind == UDP and (rule.host == "::1" or rule.host.startswith("127.") or rule.host == "localhost"):
        raise _Mistake(
            "but a rule cannot send UDP to loopback. Have the app listen on every address", rule._replace(host="")
        )
    if rule.kind not in WEB and rule.path != "/":
        raise _Mistake(f"but {rule.kind} has no paths", rule._replace(path="/"))
    return rule


def _check_lone_target(text: str) -> None:
    """Refuse the slips in a word without `=` that would otherwise pass for a host and its port."""
    if found := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})(?:/(tcp|udp))?", text):
        outer = _port(found[1] or found[2])
        inner = _port(found[2])
        if found[1] or found[3]:
            raise _Mistake("which is how Docker publishes a port", ServeRule(found[3] or "http", outer, inner))
    elif found := re.fullmatch(rf"({'|'.join(_KINDS)}|funnel|svc):(?!//)(.*)", text):
        port = _port(found[2]) if found[2].isdigit() else 8080
        right = {"funnel": f"funnel={port}", "svc": "svc:wiki=8080"}.get(found[1], f"{found[1]}:{port}={port}")
        raise _Mistake("which has no = and no target", right)


def _parse_listen(listen: str) -> ServeRule:
    head, slash, tail = listen.partition("/")
    if slash and not re.fullmatch(_PATH, path := slash + tail):
        raise _Mistake("whose path is no plain path. One covers all that is below it", "/api=api:9000")
    parts = head.lower().split(":") if head else []
    service = ""
    if funnel := parts[:1] == ["funnel"]:
        parts = parts[1:]
    if parts[:1] == ["svc"]:
        service = ":".join(parts[:2])
        parts = parts[2:]
        if not re.fullmatch(r"svc:[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", service):
            raise _Mistake("but a Service's name has only letters and digits, with '-' between them", "svc:wiki=3000")
    match parts:
        case [] | ["https"]:
            kind = "https"
            port = 443
        case ["http"]:
            kind = "http"
            port = 80
        case [kind, number] if kind in _KINDS:
            port = _port(number)
        case [number] if number.isdigit() and funnel:
            kind = "https"
            port = _port(number)
        case [number] if number.isdigit():
            right = f"{'https' if _port(number) in FUNNEL_PORTS else 'http'}:{number}=8080"
            raise _Mistake("which does not say whether that port is https, http, tcp, tls or udp", right)
        case [kind] if kind in _KINDS:
            raise _Mistake("which has no port to listen on", f"{kind}:5432=db:5432")
        case _:
            raise _Mistake(f"whose listener is none of {', '.join(_KINDS)}, funnel and svc:NAME", "http:80=8080")
    return ServeRule(kind, port, 0, path=path if slash else "/", service=service, funnel=funnel)


def _with_target(rule: ServeRule, target: str) -> ServeRule:
    pattern = (
        r"(?:(?P<scheme>[a-z+-]+)://)?"
        r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]*))"
        rf"(?::(?P<port>[0-9]+))?(?P<path>{_PATH})?"
    )
    if not (target and (found := re.fullmatch(pattern, target, re.IGNORECASE | re.ASCII))):
        raise _Mistake(
            "whose target is not a port, a host and port, or a plain URL", rule._replace(host="app", to_port=3000)
        )
    scheme = (found["scheme"] or "").lower()
    host = (found["ipv6"] or found["name"]).lower()
    number = found["port"]
    if host.isdigit() and not number:  # A bare number is a port of this container.
        number = host
        host = ""
    has_labels = all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
    is_name = has_labels and not (found["ipv6"] or host.replace(".", "").isdigit())
    if host and not (is_name or maybe_address(host)):
        raise _Mistake("whose target is neither a name nor an address", rule._replace(host="app", to_port=3000))
    rule = rule._replace(host=maybe_address(host) or host, to_port=_port(number) if number else _SCHEMES.get(scheme, 0))
    if not rule.to_port or not (host or number):
        raise _Mistake("whose target has no port", rule._replace(to_port=80 if rule.kind in WEB else rule.port))
    if rule.kind not in WEB:
        if found["path"] or scheme not in ("", "udp" if rule.kind == UDP else "tcp"):
            raise _Mistake(f"but {rule.kind} takes no URL", rule)
        return rule
    if scheme == "tcp":
        raise _Mistake(
            "but raw TCP needs a listener of its own", ServeRule("tcp", rule.to_port, rule.to_port, rule.host)
        )
    if scheme not in ("", *_SCHEMES):
        right = rule._replace(scheme="https+insecure" if "insecure" in scheme else "http")
        raise _Mistake(f"whose scheme is none of {', '.join(_SCHEMES)}", right)
    return rule._replace(scheme=scheme or "http", to_path=found["path"] or "")


def _port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 1 <= int(text) <= 65535):
        raise _Mistake(f"but {shown(text, 20)} is not a port from 1 to 65535", "http:80=8080")
    return int(text)
