"""Which Ingresses and Services the operator acts on, and which of them a name means."""

import difflib
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from functools import cached_property

from containerboot.base.addresses import maybe_address
from containerboot.kube.objects import Ingress, Service, ServiceBackend

MOST_CANDIDATES = 10
_OURS = "tailscale.com/"
_KIND_WORDS = {
    "ingress": Ingress,
    "ingresses": Ingress,
    "ing": Ingress,
    "service": Service,
    "services": Service,
    "svc": Service,
}


class Role(StrEnum):
    SITE = auto()  # An Ingress.
    FORWARD = auto()  # A Service that the tailnet reaches.
    EGRESS = auto()  # A Service that leads to the tailnet.
    IGNORED = auto()


class Site:
    def __init__(self, source: Ingress | Service) -> None:
        self.source = source
        self.namespace = source.metadata.namespace
        self.name = source.metadata.name
        self.group = self.annotation("proxy-group")
        address = self.annotation("tailnet-ip") or self.annotation("ts-tailnet-target-ip")
        self.target = (address or self.annotation("tailnet-fqdn")) if isinstance(source, Service) else ""

    def annotation(self, name: str) -> str:
        return self.source.metadata.annotations.get(_OURS + name, "")

    @cached_property
    def role(self) -> Role:
        source = self.source
        is_taken = any(each.startswith(_OURS) for each in source.metadata.finalizers)  # Its class may be renamed.
        if isinstance(source, Ingress):
            return Role.SITE if is_taken or source.spec.ingress_class_name == "tailscale" else Role.IGNORED
        if self.target:
            return Role.EGRESS
        is_asked_for = source.spec.load_balancer_class == "tailscale" or self.annotation("expose") == "true"
        is_the_operators_own = _OURS + "managed" in source.metadata.labels
        return Role.FORWARD if is_asked_for or (is_taken and not is_the_operators_own) else Role.IGNORED

    @property
    def tls_host(self) -> str:
        tls = self.source.spec.tls if isinstance(self.source, Ingress) else []
        return tls[0].hosts[0] if tls and tls[0].hosts else ""

    @cached_property
    def label(self) -> str:
        """The name that the operator asks the tailnet for."""
        if isinstance(self.source, Ingress):
            return self.tls_host.partition(".")[0] or f"{self.namespace}-{self.name}-ingress"
        return self.annotation("hostname") or f"{self.namespace}-{self.name}"

    @property
    def tailscale_service(self) -> str:
        return f"svc:{self.label}" if self.group and self.role is not Role.EGRESS else ""

    @property
    def published(self) -> list[str]:
        return [
            each for entry in self.source.status.load_balancer.ingress for each in (entry.hostname, entry.ip) if each
        ]

    @property
    def host(self) -> str:
        """What a visitor asks for, as far as that is known."""
        return self.target or next(iter(self.published), self.label)

    @property
    def reference(self) -> str:
        """A name that means this site and no other."""
        return f"{type(self.source).__name__.lower()}/{self.namespace}/{self.name}"

    def paths(self) -> Iterator[tuple[str, str, ServiceBackend]]:
        """Yield the host, the path and the backend of each rule of an Ingress."""
        if isinstance(self.source, Ingress):
            if default := self.source.spec.default_backend.service:
                yield "", "/", default
            for rule in self.source.spec.rules:
                paths = rule.http.paths
                yield from (
                    (rule.host, each.path or "/", each.backend.service) for each in paths if each.backend.service
                )


def namespace_in(name: str) -> str:
    """Return the namespace that a name gives, if it surely gives one."""
    *others, _ = name.strip().split("/")
    if not others or not all(re.fullmatch(r"[A-Za-z0-9-]+", each) for each in others):
        return ""
    return others[-1].lower() if others[1:] or others[0].lower() not in _KIND_WORDS else ""


def find(name: str, everything: Sequence[Site]) -> list[Site]:
    """Return what a name may mean. What the operator ignores counts only if nothing else fits."""
    name = _plain(name)
    named = [site for site in everything if _is_named(site, name)]
    if taken := [site for site in named if site.role is not Role.IGNORED]:
        return taken
    services = {(site.namespace, site.name) for site in named if isinstance(site.source, Service)}
    in_front = [
        site
        for site in everything
        if site.role is Role.SITE and any((site.namespace, backend.name) in services for _, _, backend in site.paths())
    ]
    return in_front or [site for site in named if isinstance(site.source, Ingress)] or named


def similar(name: str, everything: Sequence[Site]) -> list[Site]:
    sites = [site for site in everything if site.role is not Role.IGNORED]
    word = re.split(r"[/:]", _plain(name))[-1].partition(".")[0][:100]
    words = {each for site in sites for each in (site.name, site.label)}
    close = difflib.get_close_matches(word, words, MOST_CANDIDATES)
    found = [site for each in close for site in sites if each in (site.name, site.label)]
    return list(dict.fromkeys(found or sites))[:MOST_CANDIDATES]


def _plain(name: str) -> str:
    """Return a name without what a URL has around its host."""
    name = name.strip().lower()
    is_url = "://" in name or re.search(r"[.:]", name.partition("/")[0])
    if is_url and not name.startswith("svc:"):
        name = re.split(r"[/?#]", name.split("://", 1)[-1])[0].rpartition("@")[2]
        name = maybe_address(name) or re.sub(r":[0-9]*$", "", name).strip("[]")
    return name.rstrip("./")


def _is_named(site: Site, name: str) -> bool:
    if name.startswith("svc:"):
        return name == site.tailscale_service
    if "/" in name:
        first, _, rest = name.partition("/")
        is_of_kind = _KIND_WORDS.get(first) is type(site.source)
        whole = f"{site.namespace}/{site.name}"
        return name == whole or (is_of_kind and rest in (whole, site.name))
    if name in (site.name, *site.published):
        return True
    label, _, domain = name.partition(".")
    if isinstance(site.source, Service) and label == site.name and f"{domain}.".startswith(f"{site.namespace}."):
        return True  # Its name in the cluster's DNS.
    if site.target:
        target = site.target.lower().rstrip(".")
        return name == target or (not maybe_address(target) and name == target.partition(".")[0])
    if site.role is Role.IGNORED and isinstance(site.source, Service):
        return False
    labels = (site.label.lower(), *(each.partition(".")[0] for each in site.published if not maybe_address(each)))
    # A site that is broken may have no published name.
    return label in labels and not (domain and any(not maybe_address(each) for each in site.published))
