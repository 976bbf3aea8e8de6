"""Each feature as a user sets it up, and the real requests that show it working. None of this reads our own state."""

import ssl

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.group import SERVICES, Sources, Steering, cut_off
from tests.lab.hardships import SmallDisk
from tests.lab.internet import Internet, Sender, exit_node, isolate
from tests.lab.tailnet import AUTH_KEY, DOMAIN
from tests.lab.traffic import PORT, Backend, request, tcp_name
from tests.support.configs import egress_entry, ingress_entry, site

NAME, SERVICE = "node-0", "100.100.9.9"
OWN = f"{NAME}.{DOMAIN}"


class Feature:
    """A sidecar in kernel mode. It gets a Secret or a config file if a disturbance needs one."""

    is_operators = False
    forwards = False  # Then its traffic needs tailscaled's firewall rules.
    lets_apps_reach_control = True

    def __init__(self, lab, firewall, *, has_secret, has_config):
        self.lab, self.has_config, self.is_on = lab, has_config or self.is_operators, True
        lab.control.policy(ReplacesKeys=True)
        self.env = {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": firewall, "CONTAINERBOOT_DRAIN": "0"}
        self.flags, self.fields = [], {}  # The feature's prefs, as the CLI takes them and as a config file has them.
        if self.is_operators:
            self.pod = self.make_pod()
        else:
            self.pod = lab.sidecar(NAME, parts.NEW, **self.env)
            if has_secret:
                self.pod.join_cluster()
            else:
                self.disk = lab.own(SmallDisk(self.pod))
            if has_config:
                self.pod.use_config_file(AuthKey=AUTH_KEY).env |= dict.fromkeys(("TS_AUTHKEY", "TS_HOSTNAME"))
        self.set_up()
        self._write_prefs()

    def make_pod(self):
        return self.lab.proxy(NAME, parts.NEW, **self.env)

    def peer(self, name="client"):
        """Not of v1.94, which may lose a peer whose key changes."""
        return self.lab.node(name, version=parts.NEW)

    def _write_prefs(self):
        if self.has_config:
            self.pod.env["TS_EXTRA_ARGS"] = None
            self.configure(**self.fields)
        else:
            self.pod.env["TS_EXTRA_ARGS"] = " ".join([self.pod.login_server, *self.flags])

    def configure(self, **fields):
        self.pod.configure(**fields)

    def set_up(self):
        raise NotImplementedError

    def approve(self, device):
        """What the tailnet's admin does for a new device."""
        self.device = device

    def answers(self):
        raise NotImplementedError

    def is_closed(self):
        """Whether what the feature opened no longer answers."""
        try:
            return not self.answers()
        except OSError:
            return True

    def remove(self):
        self.is_on = False
        self.take_out()
        self._write_prefs()

    def take_out(self):
        raise NotImplementedError

    def leaks(self):
        return []


class L3Ingress(Feature):
    is_operators = forwards = True

    def set_up(self):
        self.client, self.pod.env["TS_DEST_IP"] = self.peer(), self.lab.backend().ipv4

    def answers(self):
        return tcp_name(self.client, self.device.ipv4) == "backend"

    def take_out(self):
        self.pod.env["TS_DEST_IP"] = None


class L3Egress(Feature):
    is_operators = forwards = True

    def set_up(self):
        self.client, self.pod.env["TS_TAILNET_TARGET_IP"] = self.lab.host(), self.peer("db").device.ipv4

    def answers(self):
        return tcp_name(self.client, self.pod.ipv4) == "db"

    def take_out(self):
        self.pod.env["TS_TAILNET_TARGET_IP"] = None


class IngressGroup(Feature):
    is_operators = forwards = True

    def make_pod(self):
        return self.lab.ingress_replica(NAME, parts.NEW, **self.env)

    def set_up(self):
        self.client, self.fields = self.peer(), {"AdvertiseServices": ["svc:db"]}
        self.pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, self.lab.backend().ipv4))})

    def approve(self, device):
        super().approve(device)
        self.lab.control.approve_routes(device, services={"svc:db": [SERVICE]})

    def answers(self):
        return tcp_name(self.client, SERVICE) == "backend"

    def take_out(self):
        self.pod.proxies.put("ingress-config.json", {})
        self.fields = {"AdvertiseServices": None}


class Watch(IngressGroup):
    """The volumes never get the Service, so it answers only by what the API server has said."""

    def set_up(self):
        self.client, self.fields, self.sources = self.peer(), {"AdvertiseServices": ["svc:db"]}, Sources(self.pod)
        self.sources.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, self.lab.backend().ipv4))})

    def configure(self, **fields):
        self.sources.configure(**fields)

    def answers(self):
        return self.container.advertised == ["svc:db"] and super().answers()

    def take_out(self):
        self.sources.put("ingress-config.json", {})
        self.fields = {"AdvertiseServices": None}


class Failover(IngressGroup):
    """The replica and its sibling are each cut off from one backend, so each must leave a Service to the other."""

    steering = None

    def set_up(self):
        self.client, self.fields = self.peer(), {"AdvertiseServices": list(SERVICES)}
        self.sibling = self.lab.ingress_replica("node-1", parts.NEW, **self.env)
        self.sibling.configure(**self.fields)
        backends = {service: self.lab.backend() for service in SERVICES}
        served = {name: {"TCP": {"80": {"TCPForward": f"{host.ipv4}:{PORT}"}}} for name, host in backends.items()}
        for pod, backend in zip((self.pod, self.sibling), backends.values(), strict=True):
            pod.env["CONTAINERBOOT_FAILOVER"] = "true"
            pod.proxies.put("serve-config.json", {"Services": served})
            self.lab.cleanup.enter_context(cut_off(pod, backend, "reject"))
        self.sibling.start()

    def approve(self, device):
        self.device = device
        replicas = {device: self.pod.secret, self.sibling.device: self.sibling.secret}
        self.steering = self.steering or self.lab.cleanup.enter_context(Steering(self.lab, replicas, SERVICES))

    def answers(self):
        return all(tcp_name(self.client, address, 80) == "backend" for address in SERVICES.values())

    def is_closed(self):
        return self.container.advertised == [] and tcp_name(self.client, SERVICES["svc:db"], 80) == "backend"

    def take_out(self):
        self.pod.proxies.put("serve-config.json", {})
        self.pod.env["CONTAINERBOOT_FAILOVER"], self.fields = None, {"AdvertiseServices": None}


class EgressGroup(Feature):
    is_operators = forwards = True

    def make_pod(self):
        return self.lab.egress_replica(NAME, parts.NEW, **self.env)

    def set_up(self):
        self.client, target = self.lab.host(), self.peer("db")
        self.pod.proxies.put("egress-services", {"db": egress_entry(10001, fqdn=target.device.fqdn)})

    def answers(self):
        return tcp_name(self.client, self.pod.ipv4, 10001) == "db"

    def take_out(self):
        self.pod.proxies.put("egress-services", {})


class ServeFile(Feature):
    def set_up(self):
        self.client, self.files = self.peer(), self.pod.volume("/config")
        self.files.put("serve.json", {"TCP": {"80": {"TCPForward": f"{self.lab.backend().ipv4}:{PORT}"}}})
        self.pod.env["TS_SERVE_CONFIG"] = "/config/serve.json"

    def answers(self):
        return tcp_name(self.client, self.device.ipv4, 80) == "backend"

    def take_out(self):
        self.files.set({})


class ServeRules(Feature):
    def set_up(self):
        self.client, backend = self.peer(), self.lab.backend()
        self.pod.env["CONTAINERBOOT_SERVE"] = f"tcp:80={backend.ipv4}:{PORT}"

    def answers(self):
        return tcp_name(self.client, self.device.ipv4, 80) == "backend"

    def take_out(self):
        self.pod.env["CONTAINERBOOT_SERVE"] = None


class Services(ServeRules):
    def set_up(self):
        self.client, backend = self.peer(), self.lab.backend()
        self.pod.env["CONTAINERBOOT_SERVE"] = f"svc:wiki:tcp:80={backend.ipv4}:{PORT}"

    def approve(self, device):
        super().approve(device)
        self.lab.control.approve_routes(device, services={"svc:wiki": [SERVICE]})

    def answers(self):
        # The lab's control server routes a Service whether or not it is advertised, so tailscaled is asked too.
        return self.container.advertised == ["svc:wiki"] and tcp_name(self.client, SERVICE, 80) == "backend"

    def is_closed(self):
        return self.container.advertised == [] and self.container.serve_config == {}


class Funnel(Feature):
    def set_up(self):
        self.client, self.ca = self.peer(), self.lab.own(CertificateAuthority(self.lab))
        self.private = f"{self.lab.backend().ipv4}:{PORT}"
        self.pod.env |= {"CONTAINERBOOT_SERVE": f"funnel={self.private}", **self.ca.env}

    def _is_public(self):
        """The lab has no way in from the internet, so tailscaled is asked."""
        return any(self.container.serve_config.get("AllowFunnel", {}).values())

    def answers(self):
        return self._is_public() and self.ca.fetch(self.client, self.device.ipv4, OWN) == "backend"

    def is_closed(self):
        return not self._is_public() and self.ca.fetch(self.client, self.device.ipv4, OWN) == "backend"

    def take_out(self):
        self.pod.env["CONTAINERBOOT_SERVE"] = self.private


class Certificates(Feature):
    def set_up(self):
        self.client, self.ca = self.peer(), self.lab.own(CertificateAuthority(self.lab))
        self.directory, self.files = self.pod.plain_volume("/mnt"), self.pod.volume("/config")
        self.files.put("serve.json", site(self.lab.backend().ipv4, port=443))
        self.pod.env |= {"CONTAINERBOOT_CERT_DIR": "/mnt", "TS_SERVE_CONFIG": "/config/serve.json", **self.ca.env}

    def answers(self):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.directory / "tls.crt", self.directory / "tls.key")
        return self.ca.fetch(self.client, self.device.ipv4, OWN) == "backend"

    def take_out(self):
        self.files.put("serve.json", {})
        self.pod.env["CONTAINERBOOT_CERT_DIR"] = None


class Routes(Feature):
    forwards = True

    def set_up(self):
        self.client, backend = self.peer(), self.lab.host()
        backend.sh("ip addr add 10.88.0.5/24 dev eth0")
        self.lab.own(Backend(backend, "backend", ["10.88.0.5"]))
        self.pod.sh("ip addr add 10.88.0.1/24 dev eth0")
        self.flags, self.fields = ["--advertise-routes=10.88.0.0/24"], {"AdvertiseRoutes": ["10.88.0.0/24"]}

    def approve(self, device):
        super().approve(device)
        self.lab.control.approve_routes(device, ["10.88.0.0/24"])

    def answers(self):
        return tcp_name(self.client, "10.88.0.5") == "backend"

    def take_out(self):
        self.flags, self.fields = [], {"AdvertiseRoutes": []}


class ExitNode(Feature):
    def set_up(self):
        self.internet, self.gate = self.lab.own(Internet(self.lab)), exit_node(self.lab, version=parts.NEW)
        self.flags = ["--exit-node=gate", "--exit-node-allow-lan-access"]
        self.fields = {"ExitNode": self.gate.device.ipv4, "AllowLANWhileUsingExitNode": True}

    def _seen_from(self):
        return request(self.pod, self.internet.ipv4, PORT, timeout=2).headers["Seen-From"]

    def answers(self):
        return self._seen_from() == self.gate.ipv4

    def is_closed(self):
        return self._seen_from() == self.pod.ipv4

    def take_out(self):
        self.flags, self.fields = [], {"ExitNode": "", "AllowLANWhileUsingExitNode": False}


class KillSwitch(ExitNode):
    lets_apps_reach_control = False  # Another tailscaled in its network is an app like any other.
    sender = None

    def set_up(self):
        super().set_up()
        isolate(self.pod)
        self.flags, self.fields = ["--exit-node=gate"], {"ExitNode": self.gate.device.ipv4}
        self.pod.env["CONTAINERBOOT_KILL_SWITCH"] = "true"

    def approve(self, device):
        super().approve(device)
        self.sender = self.sender or self.lab.own(Sender(self.pod, self.internet))

    def take_out(self):
        self._leaked = list(self.sender.leaks)
        super().take_out()
        self.pod.env["CONTAINERBOOT_KILL_SWITCH"] = None

    def leaks(self):
        return self.sender.leaks if self.is_on else self._leaked


FEATURES = (
    L3Ingress,
    L3Egress,
    IngressGroup,
    Watch,
    Failover,
    EgressGroup,
    ServeFile,
    ServeRules,
    Services,
    Funnel,
    Certificates,
    Routes,
    ExitNode,
    KillSwitch,
)
