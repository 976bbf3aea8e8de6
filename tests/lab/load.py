"""Proxies under real load. The site and its clients are in Go, so that they leave the proxy its share of two cores."""

import errno
import json
import resource
import socket
import subprocess
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, request
from tests.lab.world import end
from tests.support.configs import site
from tests.support.waiting import eventually

FEW_PORTS = "sysctl -qw net.ipv4.ip_local_port_range='40000 40999'"
FIRST_PORT = 20_000  # Above those of the closed flows that `idle_connections` makes up.
SPARE_PORTS = 500
_PORTS = "net.ipv4.ip_local_port_range"
_next_port = defaultdict(lambda: FIRST_PORT)  # By the address that is visited.
LOADS = {
    "requests": {"Clients": 20, "Requests": 5000, "Down": 100},
    "downloads": {"Clients": 4, "Requests": 4, "Down": 50_000_000},
    "uploads": {"Clients": 4, "Requests": 4, "Up": 50_000_000},
    "connections": {"Clients": 500, "Requests": 500, "Down": 100_000},
}


class Visitors:
    """A site in the cluster and a client in the tailnet, for any number of proxies between them."""

    def __init__(self, lab):
        self.lab, self.site, self.client, self.domains = lab, lab.host("site"), lab.node(), []
        lab.cleanup.callback(end, self.site.spawn([parts.control(), f"--site=:{PORT}"], lab.directory / "site.log"))
        eventually(lambda: request(self.site, "127.0.0.1", PORT).status == 200)

    @cached_property
    def ca(self):
        return self.lab.own(CertificateAuthority(self.lab))


@contextmanager
def _unused_ports(client, address, connections):
    """Under either entrypoint, tailscaled may refuse a visitor that comes again from a port that it has just closed."""
    count = connections + SPARE_PORTS
    first = _next_port[address] if _next_port[address] + count < 2**16 else FIRST_PORT
    _next_port[address] = first + count
    usual = client.sh(f"sysctl -n {_PORTS}; sysctl -qw {_PORTS}='{first} {first + count - 1}'").strip()
    try:
        yield
    finally:
        client.sh(f"sysctl -qw {_PORTS}='{usual}'")


def answered(client, url, address, load, is_lost=lambda: False):
    """How many of a load's requests get their whole answer. It is none once `is_lost`, so that nobody waits in vain."""
    argv = [*client.enter(), parts.control(), f"--load={json.dumps({'URL': url, 'Address': address, **load})}"]
    with _unused_ports(client, address, load["Clients"]), subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        while not is_lost():
            with suppress(subprocess.TimeoutExpired):
                return int(process.communicate(timeout=0.5)[0])
        end(process)
    return 0


class LoadedProxy:
    """An "ingress" is a plain one, over HTTPS. A "replica" serves a Service over HTTP. A "forward" is at layer 3.

    A "sidecar" is in userspace mode, and has a site of its own on loopback.
    """

    def __init__(self, visitors, kind, **env):
        lab = self._lab = visitors.lab
        self._kind, self.site, self.client = kind, visitors.site, visitors.client
        self._name = f"{kind}-{len(lab.pods)}"
        self._host, self._service = f"{self._name}.{DOMAIN}", f"100.100.9.{len(lab.pods)}"
        if kind == "ingress":
            visitors.domains.append(self._host)
            lab.control.call("dns", {"CertDomains": visitors.domains})
            env = {"TS_USERSPACE": "true", "TS_SERVE_CONFIG": "/etc/serve/config", **visitors.ca.env, **env}
            self.pod = lab.proxy(self._name, **env)
            self.pod.volume("/etc/serve").put("config", site(self.site.ipv4, self._host, 443))
        elif kind == "replica":
            self.pod = lab.ingress_replica(self._name, **{"CONTAINERBOOT_DRAIN": "0", **env})
            self.pod.configure(AdvertiseServices=[f"svc:{self._name}"])
            services = {f"svc:{self._name}": site(self.site.ipv4, self._host)}
            self.pod.proxies.put("serve-config.json", {"Services": services})
        elif kind == "sidecar":
            self.pod = lab.sidecar(self._name, **env)
            lab.cleanup.callback(end, self.pod.spawn([parts.control(), f"--site=:{PORT}"], lab.directory / "site.log"))
        else:
            self.pod = lab.proxy(self._name, TS_DEST_IP=self.site.ipv4, **env)

    def await_traffic(self):
        device = self.pod.device
        if self._kind == "replica":
            self._lab.control.approve_routes(device, services={f"svc:{self._name}": [self._service]})
        scheme, address, port = {
            "ingress": ("https", device.ipv4, 443),
            "replica": ("http", self._service, 80),
            "sidecar": ("http", device.ipv4, PORT),
            "forward": ("http", device.ipv4, PORT),
        }[self._kind]
        self._url, self._address = f"{scheme}://{self._host}", f"{address}:{port}"
        eventually(lambda: self.client.connect(address, port, timeout=0.5)).close()
        eventually(lambda: self.carries({"Clients": 1, "Requests": 1, "Down": 1}), 60)
        eventually(lambda: self.client.daemon.tailscale("ping", device.ipv4))  # Until the path is direct.

    def answered(self, load, **options):
        return answered(self.client, self._url, self._address, load, **options)

    def fail_once(self):
        """A visit that the site hangs up on; or through a forward, one to a port that is closed."""
        host, _, port = self._address.partition(":")
        port = 1 if self._kind == "forward" else int(port)
        request(self.client, host, port, "/hang-up", headers={"Host": self._host})

    def carries(self, load, cgroup=None):
        """With a cgroup, nothing in it may be killed meanwhile."""
        return self.answered(load, is_lost=lambda: cgroup and cgroup.kills) == load["Requests"] and not (
            cgroup and cgroup.kills
        )

    @contextmanager
    def idle_connections(self, count, *, closed=0):
        """Gives a function that counts those which have been reset. `closed` more flows wait out their time."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        host, _, port = self._address.partition(":")
        flow = f"-p tcp -d {host} --dport {port} -s {self.client.device.ipv4} -t 120 --state TIME_WAIT"
        backend = f"--dst-nat {self.site.ipv4} -u SEEN_REPLY"
        self.pod.add_flows(f"{flow} --sport {1024 + number} {backend}" for number in range(closed))
        with ExitStack() as stack:
            ends = [stack.enter_context(self.client.connect(host, int(port), timeout=20)) for _ in range(count)]
            yield lambda: sum(end.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET for end in ends)
