"""The cluster's objects, each read once: by name for one site, or in a few long lists for all."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from containerboot.commands.cluster import Cluster, Denied
from containerboot.commands.sites.find import Site
from containerboot.kube.objects import ConfigMap, Event, Ingress, Object, Pod, Secret, Service
from containerboot.kube.proxies import PARENT, POD_SELECTOR

USUAL_NAMESPACE = "tailscale"
_OPERATORS: dict[type, str] = {
    Pod: POD_SELECTOR,
    ConfigMap: POD_SELECTOR,
    Secret: f"{POD_SELECTOR},tailscale.com/secret-type!=config",
}

K = TypeVar("K", bound=Object)
T = TypeVar("T")


class View:
    """Each method raises Denied for what the user may not see."""

    def __init__(self, cluster: Cluster, operator_namespace: str | None, *, is_for_all: bool) -> None:
        self.cluster = cluster
        self.is_for_all = is_for_all
        self._operator_namespace = operator_namespace
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self._known:
            try:
                self._known[key] = work_out()
            except Denied as denial:
                self._known[key] = denial
        if isinstance(found := self._known[key], Denied):
            raise found.with_traceback(None)
        return found  # type: ignore[no-any-return]

    def sites(self, namespace: str | None) -> tuple[list[Site], list[Denied]]:
        """List every Ingress and Service, and what could not be listed. The context's namespace is the next best."""
        found: list[Site] = []
        denials = []
        for kind in (Ingress, Service):
            try:
                found += map(Site, self.every(kind, namespace))  # type: ignore[arg-type]
            except Denied as denial:
                denials.append(denial)
                with suppress(Denied):
                    found += map(Site, self.every(kind, namespace or self.cluster.namespace))  # type: ignore[arg-type]
        return found, denials

    def every(self, kind: type[K], namespace: str | None) -> list[K]:
        return self.once((kind, namespace), lambda: self.cluster.list(kind, namespace, _OPERATORS.get(kind, "")))

    def get(self, kind: type[K], namespace: str, name: str) -> K | None:
        if not self.is_for_all:
            return self.once((kind, namespace, name), lambda: self.cluster.get(kind, namespace, name))

        def by_name() -> dict[tuple[str, str], K]:
            return {(each.metadata.namespace, each.metadata.name): each for each in self._all(kind)}

        return self.once((kind, "by name"), by_name).get((namespace, name))

    def labelled(self, kind: type[K], namespace: str | None, labels: Mapping[str, str]) -> list[K]:
        if not self.is_for_all:
            selector = ",".join(f"{key}={value}" for key, value in labels.items())
            return self.once((kind, namespace, selector), lambda: self.cluster.list(kind, namespace, selector))

        def by_labels() -> dict[tuple[str | None, ...], list[K]]:
            index: dict[tuple[str | None, ...], list[K]] = {}
            for each in self._all(kind):
                index.setdefault(tuple(map(each.metadata.labels.get, labels)), []).append(each)
            return index

        found = self.once((kind, tuple(labels)), by_labels).get(tuple(labels.values()), [])
        return [each for each in found if namespace in (None, each.metadata.namespace)]

    def _all(self, kind: type[K]) -> list[K]:
        return self.every(kind, self._operator_namespace if kind in _OPERATORS else None)

    def pods_of(self, site: Site) -> list[Pod]:
        labels = {f"{PARENT}-type": "proxygroup", PARENT: site.group}
        if not site.group:
            kind = "ingress" if isinstance(site.source, Ingress) else "svc"
            labels = {f"{PARENT}-type": kind, PARENT: site.name, f"{PARENT}-ns": site.namespace}
        if not all(map(_can_be_label, labels.values())):
            return []
        try:
            return self.labelled(Pod, self._operator_namespace, labels)
        except Denied:
            if self._operator_namespace or self.is_for_all:
                raise
            return self.labelled(Pod, USUAL_NAMESPACE, labels)

    def operators_word(self, site: Site) -> str:
        """Return what the operator says is wrong with a site, if the user may see that."""
        said = [each.message for each in site.source.status.conditions if each.status == "False" and each.message]
        if not (said or self.is_for_all):
            with suppress(Denied):
                fields = f"involvedObject.uid={site.source.metadata.uid},type=Warning"
                events = self.cluster.list(Event, site.namespace, fields=fields)
                said = [each.message for each in sorted(events, key=lambda each: each.last_timestamp or "")[-1:]]
        return said[0][:500].rstrip(".") if said else ""


def _can_be_label(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", text))
