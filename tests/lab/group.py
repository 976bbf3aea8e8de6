"""A ProxyGroup's objects in the API server, as the operator keeps them, and routes that follow what is advertised."""

import base64
import json
import resource
from contextlib import ExitStack, contextmanager

from tests.lab.cluster import Secret
from tests.lab.traffic import PORT, Repeating
from tests.support.configs import ingress_entry
from tests.support.waiting import eventually

SERVICES = {"svc:db": "100.100.9.9", "svc:wiki": "100.100.9.10"}


def _text(content):
    return content if isinstance(content, str) else json.dumps(content)


class Sources:
    """The Secret and the ConfigMap behind a replica's volumes. The volumes change only when a test says so."""

    def __init__(self, pod, *, may_watch=True):
        """`may_watch` adds what examples/watch.yaml does to the operator's own Role."""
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
        if may_watch:
            self.grant()

    def grant(self):
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "watch"]}
        self._role = self._namespace.grant(self._pod.account, [rule])

    def revoke(self):
        self._namespace.cluster.call("DELETE", self._role)

    def put(self, name, content):
        encoded = base64.b64encode(_text(content).encode()).decode()
        self._namespace.cluster.call("PATCH", self._path, {"binaryData": {name: encoded}})

    def configure(self, **fields):
        self._config = {name: value for name, value in (self._config | fields).items() if value is not None}
        self._secret.patch({"cap-106.hujson": _text(self._config)})


def stored_profile(secret):
    fields = secret.read()
    return json.loads(fields.get(fields.get("_current-profile"), "{}"))


def stored_services(secret):
    """What the operator takes a replica to advertise."""
    return sorted(stored_profile(secret).get("AdvertiseServices") or [])


class Steering(Repeating):
    """Routes each Service to one replica that advertises it, and keeps it there while that lasts.

    The real control server does that. The lab's does not look at what is advertised.
    """

    def __init__(self, lab, replicas, addresses):
        """`replicas` has each one's state Secret by its device, the preferred one first."""
        super().__init__(self._steer, 0.1)
        self._lab, self._replicas, self._addresses = lab, replicas, addresses
        self.hosts, self.unapproved, self._published = {}, set(), None  # The second has pairs of device and Service.

    def _steer(self):
        advertised = {device: stored_services(secret) for device, secret in self._replicas.items()}
        hosts = {}
        for service in list(self._addresses):
            approved = (device for device in advertised if (device, service) not in self.unapproved)
            if willing := [device for device in approved if service in advertised[device]]:
                hosts[service] = self.hosts[service] if self.hosts.get(service) in willing else willing[0]
        wanted = hosts, set(self.unapproved)
        for device in self._replicas if wanted != self._published else ():
            services = {name: [address] for name, address in self._addresses.items() if (device, name) not in wanted[1]}
            standby = {name for name in services if hosts.get(name) is not device}
            self._lab.control.approve_routes(device, services=services, standby=standby)
        self.hosts, self._published = hosts, wanted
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


class ManySites:
    """Services that each have a port of their own on one backend."""

    def __init__(self, lab, count):
        self.lab, self.backend = lab, lab.host()
        self.ports = {f"svc:web-{number}": 9000 + number for number in range(count)}
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for port in self.ports.values():
            listener = lab.own(self.backend.open_socket(self.backend.ipv4))
            listener.bind((self.backend.ipv4, port))
            listener.listen()

    def give_to(self, pod):
        address = self.backend.ipv4
        served = {name: {"TCP": {"80": {"TCPForward": f"{address}:{port}"}}} for name, port in self.ports.items()}
        pod.env |= {"CONTAINERBOOT_FAILOVER": "true", "CONTAINERBOOT_DRAIN": "0"}
        pod.configure(AdvertiseServices=list(self.ports))
        pod.proxies.put("serve-config.json", {"Services": served})
        return pod

    def replicas(self, count, start):
        """Each is started by `start`, and approved for every Service."""
        pods = [self.give_to(self.lab.ingress_replica(f"ingress-{number}")) for number in range(count)]
        for pod in pods:
            start(pod)
        addresses = {name: [f"100.100.{port // 250}.{port % 250 + 1}"] for name, port in self.ports.items()}
        for pod in pods:
            self.lab.control.approve_routes(pod.device, services=addresses, standby=addresses)
        return pods

    def make_half_dead(self, count):
        """So many of the ports refuse every second connection, from whichever replica."""
        rules = (f"tcp dport {port} numgen inc mod 2 == 0 reject with tcp reset;" for port in range(9000, 9000 + count))
        syn_only = "tcp flags & (syn | rst) != syn accept;"
        chain = f"chain input {{ type filter hook input priority 0; {syn_only} {' '.join(rules)} }}"
        self.backend.sh(f"nft 'add table ip half {{ {chain}; }}'")


@contextmanager
def versions_of(secrets):
    """Gives, for each Secret, a list of the versions that it has had since."""
    seen = [[] for _ in secrets]
    with ExitStack() as watches:
        for secret, versions in zip(secrets, seen, strict=True):
            watches.enter_context(secret.watch(versions.append))
        eventually(lambda: all(seen))
        for versions in seen:
            versions.clear()
        yield seen
