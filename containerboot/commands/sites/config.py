"""The config that the operator wants for a site, and whether a Pod has it in force."""

from collections.abc import Mapping
from typing import Any

import msgspec

from containerboot.commands.sites.backends import backends_of
from containerboot.commands.sites.find import Role, Site
from containerboot.commands.sites.replica import Replica, entries_in, serve_config_in, served_by
from containerboot.commands.sites.view import View
from containerboot.kube.objects import ConfigMap, Service
from containerboot.kube.plan import EGRESS_STATUS, INGRESS_STATUS
from containerboot.serve.model import ServeConfig
from containerboot.settings.conflicts import TARGET_VARIABLES

_COMPARED = ("IPv4Mapping", "IPv6Mapping", "tailnetTarget", "ports")


def entry_name(site: Site) -> str:
    """Return the site's name in a group's files, and in what its replicas report."""
    return f"{site.namespace}-{site.name}" if site.role is Role.EGRESS else site.tailscale_service


class Wanted:
    def __init__(self, site: Site, replica: Replica, view: View) -> None:
        self._site = site
        self._replica = replica
        self._view = view
        self._namespace = replica.pod.metadata.namespace
        self._map_name = f"{site.group}-{'egress' if site.role is Role.EGRESS else 'ingress'}-config"

    @property
    def place(self) -> str:
        if self._site.group:
            return f"ConfigMap {self._namespace}/{self._map_name}"
        is_served = self._site.role is Role.SITE
        return f"Secret {self._namespace}/{self._replica.pod.metadata.name}" if is_served else str(self._replica)

    @property
    def serve_config(self) -> ServeConfig:
        return self._view.once((self.place, "serve"), lambda: serve_config_in(self._file("serve-config")))

    def is_written(self) -> bool:
        """Return whether the operator has written what the owner's objects now ask for."""
        site = self._site
        if site.role is Role.SITE:
            written = {backend.split("/")[2] for _, backend, _ in self._routes() if "://" in backend}
            return bool(written) and all(each.address in written for each in backends_of(site, self._view))
        if site.group:
            return self._entry() is not None
        assert isinstance(site.source, Service)
        given = {self._replica.container.variable(name).rstrip(".") for name in TARGET_VARIABLES}
        return (site.target or site.source.spec.external_name or site.source.spec.cluster_ip).rstrip(".") in given

    def is_in_force_in(self, replica: Replica) -> bool:
        site = self._site
        if site.role is Role.SITE:
            return replica.served.get(site.tailscale_service) == self._routes()
        if not site.group:
            return True  # Its target is in its environment, and it is in service only with its rules.
        wanted, reported = self._entry(), replica.forwarded.get(entry_name(site))
        if not (isinstance(wanted, dict) and isinstance(reported, dict)):
            return False
        return all(_unordered(wanted.get(key)) == _unordered(reported.get(key)) for key in _COMPARED)

    def _routes(self) -> frozenset[tuple[str, str, bool]]:
        served = self._view.once((self.place, "routes"), lambda: served_by(self.serve_config))
        return served.get(self._site.tailscale_service, frozenset())

    def _entry(self) -> object:
        name = EGRESS_STATUS if self._site.role is Role.EGRESS else INGRESS_STATUS
        entries: Mapping[str, Any] = self._view.once((self.place, name), lambda: entries_in(self._file(name)))
        return entries.get(entry_name(self._site))

    def _file(self, name: str) -> bytes | None:
        if not self._site.group:
            return self._replica.stored.get(name)
        found = self._view.get(ConfigMap, self._namespace, self._map_name)
        files = found.binary_data if found else {}
        return files.get(name) or files.get(f"{name}.json")


def _unordered(value: object) -> object:
    return sorted(msgspec.json.encode(each, order="sorted") for each in value) if isinstance(value, list) else value
