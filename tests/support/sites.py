"""What the operator and the controllers would make for many sites, as objects alone."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cache

from tests.fakes.certificates import self_signed
from tests.lab.tailnet import DOMAIN
from tests.lab.workloads import create
from tests.support.fleet import add_proxy


@cache
def _certificate():
    return self_signed(DOMAIN, datetime.now(UTC) + timedelta(days=60))[0].decode()


def _encoded(fields):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
    return {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}


def add_endpoints(cluster, namespace, name, port=8080):
    slice_ = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4"}
    slice_["metadata"] = {"name": name, "labels": {"kubernetes.io/service-name": name}}
    ends = {"ports": [{"name": "", "port": port}], "endpoints": [{"addresses": ["10.244.0.9"]}]}
    return create(cluster, slice_ | ends, namespace)


class Sites:
    """The owner's objects and the operator's share the namespace."""

    def __init__(self, namespace):
        self.namespace, self.cluster = namespace, namespace.cluster

    def ingress(self, name, annotations=None, host=None):
        """Make it with its Service and endpoints, and return its part of a serve config."""
        address = self.namespace.create("services", name, spec={"ports": [{"port": 8080}]})["spec"]["clusterIP"]
        add_endpoints(self.cluster, self.namespace.name, name)
        spec = {"ingressClassName": "tailscale", "tls": [{"hosts": [host or name]}]}
        spec["defaultBackend"] = {"service": {"name": name, "port": {"number": 8080}}}
        metadata = {"name": name, "annotations": annotations}
        document = {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata, "spec": spec}
        create(self.cluster, document, self.namespace.name)
        handlers = {"Handlers": {"/": {"Proxy": f"http://{address}:8080/"}}}
        return {"TCP": {"443": {"HTTPS": True}}, "Web": {f"{host or name}.{DOMAIN}:443": handlers}}

    def _proxy(self, name, labels, served, fields, findings):
        uid = add_proxy(self.namespace, name, labels)
        summary = {"version": "0.2.0", "pod_uid": uid, "findings": findings}
        fields = {"containerboot_status": summary, "_current-profile": "profile-1", "_serve_1": served, **fields}
        self.cluster.call("PATCH", f"{self.namespace.path}/secrets/{name}-0", {"data": _encoded(fields)})

    def plain(self, name, *, findings=(), is_public=False):
        served = self.ingress(name, {"tailscale.com/funnel": "true"} if is_public else None)
        served["AllowFunnel"] = dict.fromkeys(served["Web"], is_public)
        labels = {"tailscale.com/parent-resource-ns": self.namespace.name}
        domain = f"{name}.{DOMAIN}"
        fields = {"serve-config": served, "https_endpoint": domain, f"{domain}.crt": _certificate()}
        self._proxy(name, labels, served, fields, findings)

    def group(self, group, names, *, findings=()):
        """It has one replica."""
        labels = {"tailscale.com/parent-resource-type": "proxygroup"}
        managed = {"tailscale.com/managed": "true"}

        def add(name):
            metadata = {"name": f"{name}.{DOMAIN}", "labels": managed | {"tailscale.com/secret-type": "certs"}}
            data = _encoded({"tls.crt": _certificate() * 4, "tls.key": "PRIVATE" * 30})
            self.cluster.call("POST", f"{self.namespace.path}/secrets", {"metadata": metadata, "data": data})
            return f"svc:{name}", self.ingress(name, {"tailscale.com/proxy-group": group})

        with ThreadPoolExecutor(4) as pool:
            served = {"Services": dict(pool.map(add, names))}
        config_map = {"metadata": {"name": f"{group}-ingress-config", "labels": managed}}
        config_map["binaryData"] = _encoded({"serve-config.json": served})
        self.cluster.call("POST", f"{self.namespace.path}/configmaps", config_map)
        self._proxy(group, labels, served, {"profile-1": {"AdvertiseServices": list(served["Services"])}}, findings)
