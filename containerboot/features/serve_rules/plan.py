"""CONTAINERBOOT_SERVE as a serve config, and that config laid over what a person has stored."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from containerboot.serve.entries import Entry, entries
from containerboot.serve.model import ServeConfig, add_listener
from containerboot.serve.plan import NO_HTTPS, ServePlan
from containerboot.settings.model import Settings
from containerboot.settings.serve_rules import SETTING, WEB, ServeRule
from containerboot.tailscale.tailnet import Dns, Node


def as_config(rules: Sequence[ServeRule]) -> ServeConfig:
    document: dict[str, Any] = {}
    for rule in rules:
        # tailscaled would take a TCP target on a host named unix for a socket's path. Names have no case.
        target = {"Proxy": rule.backend} if rule.kind in WEB else re.sub("^unix:", "UNIX:", rule.backend)
        add_listener(
            document, rule.service, rule.kind, rule.port, target, path=_as_matched(rule.path), funnel=rule.funnel
        )
    return ServeConfig(document)


def _as_matched(path: str) -> str:
    """Return a URL's path as tailscaled looks it up: with its escapes decoded, and no empty or dotted parts."""
    if "%" in path:
        from urllib.parse import unquote  # 0.3 MiB, which few rules need.

        path = unquote(path)
    cleaned = "/" + posixpath.normpath(path).lstrip("/")
    return f"{cleaned}/" if path.endswith("/") and cleaned != "/" else cleaned


def plan_rules(rules: Sequence[ServeRule], node: Node, dns: Dns) -> ServePlan:
    name = node.fqdn.rstrip(".")
    if dns.cert_domains:
        return ServePlan(as_config(rules).for_domain(name), name)
    declined = ""
    if rule := next((rule for rule in rules if rule.needs_certificate), None):
        plain = rule._replace(kind="tcp") if rule.kind == "tls" else rule._replace(kind="http", port=80)
        declined = (
            f"{SETTING} has {rule}, which is not served: this tailnet issues no certificates. Enable HTTPS in its"
            f" DNS settings, or write {plain._replace(funnel=False)} to do without, as with Headscale."
        )
    return ServePlan(
        as_config([rule for rule in rules if not rule.needs_certificate]).for_domain(name), NO_HTTPS, declined
    )


def may_redirect(settings: Settings) -> bool:
    """Return whether the settings leave port 80 free. An app that shares this network may want it at any time."""
    rules = settings.serve_rules
    is_shared = any(rule.host in ("", "localhost", "::1") or rule.host.startswith("127.") for rule in rules)
    return not (is_shared or settings.dest_ip or settings.dest_dns_name)


def with_redirect(ours: ServeConfig, by_hand: ServeConfig, name: str) -> ServeConfig:
    """Send a browser that tries port 80 on to HTTPS. That is no permanent redirect, which it would keep for good."""
    ports = ours.document.get("TCP", {})
    if not ports.get("443", {}).get("HTTPS") or "80" in (*ports, *by_hand.document.get("TCP", {})):
        return ours
    site = {"Handlers": {"/": {"Redirect": f"307:https://{name}${{REQUEST_URI}}"}}}
    document = ours.with_site(f"{name}:80", site).document
    return ServeConfig(document | {"TCP": ports | {"80": {"HTTP": True}}})


def lay_over(stored: ServeConfig, recorded: Sequence[Entry], ours: ServeConfig) -> tuple[ServeConfig, str]:
    """Return `stored` without what we set before and with what we set now, and why any Funnel was held back.

    An entry that a person has changed since is theirs. Whether a port of ours is public is for us alone to say.
    """
    document = msgspec.json.decode(stored.encode())
    for keys, value in recorded:
        _remove(document, keys, value)
    kept = list(entries(ServeConfig(document)))
    sites_by_hand = {keys[:-2]: keys[-1] for keys, _ in kept if keys[-2] == "Handlers"}
    for *scope, _, host in sites_by_hand:  # A person's path still needs the port that we opened.
        with suppress(KeyError):
            keys = (*scope, "TCP", host.rpartition(":")[2])
            _put(document, keys, _at(stored.document, keys))
    for host in ServeConfig(document).funnel:
        if host.rpartition(":")[2] in ours.document.get("TCP", {}):
            _remove(document, ("AllowFunnel", host), True)
    wanted = dict(entries(ours))
    held_back = ""
    for keys, _ in kept:
        if keys[0] == "Web" and keys not in wanted and keys[1] in ours.funnel - stored.funnel:
            wanted.pop(("AllowFunnel", keys[1]), None)
            held_back = (
                f"{SETTING}: Funnel stays off for {keys[1]}, since it would also open {keys[3]}, which was set by hand."
                " Remove that path with `tailscale serve reset`, and restart."
            )
    for keys, value in wanted.items():
        _put(document, keys, value)
    return ServeConfig(document), held_back


def _at(document: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        document = document[key]
    return document


def _put(document: dict[str, Any], keys: Sequence[str], value: Any) -> None:
    for key in keys[:-1]:
        document = document.setdefault(key, {})
    document[keys[-1]] = value


def _remove(document: dict[str, Any], keys: Sequence[str], value: Any) -> None:
    """Remove the entry at `keys` if it has that value or None is given, and with it the objects left empty."""
    with suppress(KeyError, TypeError):
        while keys and value in (None, _at(document, keys)):
            del _at(document, keys[:-1])[keys[-1]]
            keys = keys[:-1]
            value = {}
