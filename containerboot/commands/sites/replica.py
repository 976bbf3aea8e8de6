"""One Pod of a proxy, with what its state Secret says. That works under Tailscale's entrypoint too."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from containerboot.base.errors import Refused
from containerboot.commands.sites.view import View
from containerboot.kube import proxies
from containerboot.kube.objects import Container, Pod, Secret
from containerboot.kube.plan import EGRESS_STATUS, INGRESS_STATUS
from containerboot.kube.summary import Summary
from containerboot.serve.model import ServeConfig, parse_stored
from containerboot.tailscale.state import profile_key, stored_prefs

Served = Mapping[str, frozenset[tuple[str, str, bool]]]  # By Service or "": each port and path, backend and Funnel.


class Replica:
    """All that needs the Secret raises Denied if the user may not read that."""

    def __init__(self, pod: Pod, container: Container, view: View) -> None:
        self.pod = pod
        self.container = container
        self.status = proxies.status_of(pod, container)
        self.state = proxies.pod_state(pod, self.status)
        self._view = view

    def __str__(self) -> str:
        return str(self.pod)

    @cached_property
    def stored(self) -> Mapping[str, bytes]:
        secret = self._view.get(Secret, self.pod.metadata.namespace, self.pod.metadata.name)
        return secret.data if secret else {}

    @cached_property
    def summary(self) -> Summary:
        return proxies.summary_of(self.pod.metadata, self.stored)

    @property
    def is_ours(self) -> bool:
        return bool(self.summary.version)

    @cached_property
    def serve_config(self) -> ServeConfig:
        return serve_config_in(self.stored.get(f"_serve_{profile_key(self.stored).removeprefix('profile-')}"))

    @cached_property
    def served(self) -> Served:
        return served_by(self.serve_config)

    @cached_property
    def advertised(self) -> frozenset[str]:
        prefs = stored_prefs(self.stored)
        return prefs.advertised if prefs else frozenset()

    @cached_property
    def forwarded(self) -> Mapping[str, Any]:
        """The entries that a replica of a group reports as in force."""
        ingress, egress = (entries_in(self.stored.get(key)) for key in (INGRESS_STATUS, EGRESS_STATUS))
        found = ingress.get("configs") or egress.get("services")
        return found if isinstance(found, dict) else {}


def entries_in(raw: bytes | None) -> Mapping[str, Any]:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(raw or b"", type=dict[str, Any])
    return {}


def serve_config_in(raw: bytes | None) -> ServeConfig:
    with suppress(Refused):
        return parse_stored(raw or b"null")
    return ServeConfig({})


def served_by(config: ServeConfig) -> Served:
    """Hosts are left out, since the operator writes a placeholder for a plain Ingress's."""
    found: dict[str, set[tuple[str, str, bool]]] = {}
    for route in config.routes():
        scope = route.service if route.service.startswith("svc:") else ""
        found.setdefault(scope, set()).add((route.served.partition(":")[2], route.backend, route.public))
    return {scope: frozenset(routes) for scope, routes in found.items()}
