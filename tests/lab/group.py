"""A ProxyGroup's objects in the API server, as the operator keeps them, and routes that follow what is advertised."""

import base64
import json
from contextlib import contextmanager

from tests.lab.cluster import Secret
from tests.lab.traffic import PORT, Repeating
from tests.support.configs import ingress_entry

SERVICES = {"svc:db": "100.100.9.9", "svc:wiki": "100.100.9.10"}


def _text(content):
    return content if isinstance(content, str) else json.dumps(content)


class Sources:
    """The Secret and the ConfigMap behind a replica's volumes. The volumes change only when a test says so."""

    def __init__(self, pod, *, may_watch=True):
        self._pod, self._namespace = pod, pod.lab.namespace
        kind = "egress" if "TS_EGRESS_PROXIES_CONFIG_PATH" in pod.env else "ingress"
        self.name = f"{pod.name.rpartition('-')[0]}-{kind}-config"
        self._path, self._config = f"{self._namespace.path}/configmaps/{self.name}", dict(pod.config_fields)
        self._secret = Secret(self._namespace, f"{pod.name}-config")
        self._secret.create({"cap-106.hujson": _text(self._config)})
        if self._namespace.cluster.request("GET", self._path).status == 404:
            self._namespace.create("configmaps", self.name)
        for name, content in pod.proxies.files.items():
            self.put(name, content)
        pod.env["CONTAINERBOOT_WATCH"] = "true"
        if may_watch:
            self.grant()

    def grant(self):
        rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [self.name], "verbs": ["get", "watch"]}
        self._role = self._namespace.grant(self._pod.account, [rule])

    def revoke(self):
        self._namespace.cluster.call("DELETE", self._role)

    def put(self, name, content):
        encoded = base64.b64encode(_text(content).encode()).decode()
        self._namespace.cluster.call("PATCH", self._path, {"binaryData": {name: encoded}})

    def configure(self, **fields):
        self._config = {name: value for name, value in (self._config | fields).items() if value is not None}
        self._secret.patch({"cap-106.hujson": _text(self._config)})


def stored_services(secret):
    """What the operator takes a replica to advertise."""
    fields = secret.read()
    profile = json.loads(fields.get(fields.get("_current-profile"), "{}"))
    return sorted(profile.get("AdvertiseServices") or [])


class Steering(Repeating):
    """Routes each Service to one replica that advertises it, and keeps it there while that lasts.

    The real control server does that. The lab's does not look at what is advertised.
    """

    def __init__(self, lab, replicas, addresses):
        """`replicas` has each one's state Secret by its device, the preferred one first."""
        super().__init__(self._steer, 0.1)
        self._lab, self._replicas, self._addresses = lab, replicas, addresses
        self.hosts = {}

    def _steer(self):
        advertised = {device: stored_services(secret) for device, secret in self._replicas.items()}
        hosts = {}
        for service in list(self._addresses):
            if willing := [device for device, services in advertised.items() if service in services]:
                hosts[service] = self.hosts[service] if self.hosts.get(service) in willing else willing[0]
        for device in self._replicas if hosts != self.hosts else ():
            hosted = {service: [self._addresses[service]] for service, host in hosts.items() if host is device}
            self._lab.control.approve_routes(device, services=hosted)
        self.hosts = hosts
        return advertised


@contextmanager
def cut_off(pod, backend, verdict="drop"):
    """The backend takes nothing from this Pod, as under a network policy or on a node with broken routes."""
    table = f"cut{pod.world.number()}"
    rules = f"ip saddr {pod.ipv4} meta l4proto tcp {verdict}; ip6 saddr {pod.ipv6} meta l4proto tcp {verdict};"
    backend.sh(f"nft 'add table inet {table} {{ chain input {{ type filter hook input priority 0; {rules} }}; }}'")
    try:
        yield
    finally:
        backend.sh(f"nft delete table inet {table}")


def failover_replica(lab, name, backend, version, **env):
    """It has svc:db by rules and svc:wiki by serve config, both with this backend."""
    pod = lab.ingress_replica(name, version, CONTAINERBOOT_FAILOVER="true", **{"CONTAINERBOOT_DRAIN": "0"} | env)
    pod.configure(AdvertiseServices=list(SERVICES))
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICES["svc:db"], backend.ipv4))})
    wiki = {"TCP": {str(PORT): {"TCPForward": f"{backend.ipv4}:{PORT}"}}}
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": wiki}})
    return pod
