"""`why` under the real kubelet and operator, with only the image changed."""

import json
import time
from contextlib import ExitStack

import pytest

from tests.engines import registry, workloads
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.engines.workloads import PLAIN_DOMAIN, https_ingress, service, service_for_a_host
from tests.lab.cluster import Namespace, Secret
from tests.lab.group import stored_services
from tests.lab.odd_backends import OddBackend, speaking_tls
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Repeating, tcp_name

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]

ON_THE_GROUP = ("wiki", "port", "gone", "empty", "dead", "tls", "unapproved")
# For each site: the link, the object that is named, and some of the words.
CAUSES = {
    "svc:port": ("service", "Service default/port", "has no TCP port 81"),
    "svc:gone": ("service", "Service default/gone", "does not exist"),
    "svc:empty": ("endpoints", "Service default/empty", "No running Pod has the labels app=nothing"),
    f"https://dead.{DOMAIN}/": ("visits", "Service default/dead", "whose targetPort is 8081"),
    "tls": ("visits", "Service default/tls", "speaks TLS, name its Service's port https"),
    "unapproved": ("approved", "Pod tailscale/in-0", "is not approved for it"),
    "refused": ("certificate", "Pod tailscale/in-0", "the test CA says no"),
    "default/policy": ("visits", "Pod tailscale/ts-policy", "no rules matched"),
    "balanced": ("visits", "Service default/balanced", "connection refused"),
    "crashed": ("proxy", "Pod tailscale/ts-crashed", "TS_SOCKET=/dev/shm/ts.sock"),
    "lost": ("target", "Pod tailscale/out-0", "is not found"),
    "nginx": ("ingress", "Ingress default/nginx", "has the class nginx"),
    "hosted": ("ingress", "Ingress default/hosted", "Leave `host:` out"),
    "typo": ("proxy", "ProxyGroup nobody", "has no proxy Pod"),
    "theirs": ("visits", "Service default/theirs", "failed visits in the last minute"),
}


@pytest.fixture
def lab():
    with lab_for_a_node() as lab:
        yield lab


def with_class(document, name="ours"):
    document["metadata"]["labels"] = {"tailscale.com/proxy-class": name}
    return document


class Owner:
    def __init__(self, lab, ca, client):
        self.lab, self.ca, self.client, self.kubernetes = lab, ca, client, Kubernetes(lab, ca)

    def why(self, name):
        done = self.kubernetes.shell(f"kubectl containerboot why --json {name}", check=False)
        return done.returncode, json.loads(done.stdout)

    def sites(self):
        return json.loads(self.kubernetes.shell("containerbootctl fleet -n tailscale --sites --json").stdout)["sites"]

    def approve(self, names):
        self.addresses = {name: workloads.service_address(self.lab, name) for name in names}
        hosted = {f"svc:{name}": [address] for name, address in self.addresses.items()}
        self.lab.control.approve_routes(self.lab.control.device("in-0"), services=hosted)

    def visit(self, name):
        return self.ca.fetch(self.client, self.addresses[name], f"{name}.{DOMAIN}")

    def visit_plain(self, name):
        return self.ca.fetch(self.client, self.lab.control.device(name).ipv4, PLAIN_DOMAIN)

    def build(self, odd_host):
        kubernetes = self.kubernetes
        self.lab.control.call("dns", {"CertDomains": [PLAIN_DOMAIN]})
        kubernetes.install_operator()
        kubernetes.apply(workloads.class_of("ours", registry.OURS), workloads.web_pod())
        for name, kind in (("in", "ingress"), ("out", "egress")):
            kubernetes.apply(workloads.proxy_group(name, kind, 1, proxyClass="ours"))
        kubernetes.apply(*(service(name) for name in (*ON_THE_GROUP, "theirs") if name != "tls"))
        kubernetes.apply(*service_for_a_host("tls", odd_host))
        kubernetes.apply(*(https_ingress(name, "in", name) for name in ON_THE_GROUP))
        kubernetes.apply(with_class(https_ingress("policy", None, "wiki")), https_ingress("theirs", None, "theirs"))
        kubernetes.apply(with_class(workloads.load_balancer("balanced")), workloads.load_balancer("mail", "in"))
        alone = with_class(workloads.egress_service("db", "out"))
        alone["metadata"]["name"] = "alone"
        del alone["metadata"]["annotations"]["tailscale.com/proxy-group"]
        kubernetes.apply(alone, *(workloads.egress_service(name, "out") for name in ("db", "lost")))
        state = Secret(Namespace(kubernetes.cluster, "tailscale"), "in-0")
        until(lambda: len(stored_services(state)) == len(ON_THE_GROUP) + 1, 400)
        self.approve([*ON_THE_GROUP, "mail"])
        until(lambda: self.visit("wiki") == self.visit_plain("policy") == self.visit_plain("theirs") == "web")

    def break_things(self, lost):
        kubernetes, control = self.kubernetes, self.lab.control

        def patch(*argv):
            kubernetes.kubectl("patch", *argv[:-1], "--type=merge", "--patch", json.dumps(argv[-1]))

        self.ca.refused.add(f"refused.{DOMAIN}")
        read_only = workloads.class_of("read-only", registry.OURS)
        container = read_only["spec"]["statefulSet"]["pod"]["tailscaleContainer"]
        container["securityContext"] = {"readOnlyRootFilesystem": True}
        nginx, hosted = https_ingress("nginx", None, "wiki"), https_ingress("hosted", None, "wiki")
        nginx["spec"]["ingressClassName"] = "nginx"
        path = {"path": "/", "pathType": "Prefix", "backend": hosted["spec"].pop("defaultBackend")}
        hosted["spec"]["rules"] = [{"host": "hosted.example", "http": {"paths": [path]}}]
        kubernetes.apply(read_only, with_class(https_ingress("crashed", None, "wiki"), "read-only"), nginx, hosted)
        kubernetes.apply(https_ingress("refused", "in", "wiki"), https_ingress("typo", "nobody", "wiki"))
        patch("ingress", "port", {"spec": {"defaultBackend": {"service": {"port": {"number": 81}}}}})
        kubernetes.kubectl("delete", "service", "gone")
        patch("service", "empty", {"spec": {"selector": {"app": "nothing"}}})
        for name in ("dead", "balanced", "theirs"):
            patch("service", name, {"spec": {"ports": [{"name": "web", "port": PORT, "targetPort": PORT + 1}]}})
        control.forget(lost)
        self.approve([name for name in self.addresses if name != "unapproved"])
        until(lambda: self.why("lost")[0] == 1)  # By then every node is back, after the deletion has cut its stream.
        time.sleep(5)
        control.allow_only(control.device("policy"), 1)


def test_it_finds_nothing_on_a_cluster_that_is_well_and_then_names_each_break(lab, ca, client):
    owner, odd_host = Owner(lab, ca, client), lab.host()
    odd = lab.own(OddBackend(odd_host, odd_host.ipv4, None))
    lab.node("db")
    lost = lab.node("lost")
    owner.build(odd_host)

    def faults():
        return {each["name"]: each["cause"] for each in owner.sites() if each["verdict"] != "well"}

    def is_well():
        assert faults().keys() == {"ingress/default/theirs"}, faults()
        return True

    until(is_well)
    verdicts = {each["name"]: owner.why(each["name"]) for each in owner.sites()}
    assert len(verdicts) == 14 and {code for code, _ in verdicts.values()} == {0}
    assert [found["verdict"] for _, found in verdicts.values()].count("well") == 13
    assert verdicts["ingress/default/theirs"][1]["verdict"] == "no fault seen"

    device = lost.device
    lost.daemon.kill()
    odd.manner = speaking_tls(lab.directory)
    owner.break_things(device)
    balanced = lab.control.device("balanced").ipv4
    policy = lab.control.device("policy").ipv4
    visits = [lambda: owner.visit("tls"), lambda: owner.visit_plain("theirs"), lambda: tcp_name(client, balanced)]
    with ExitStack() as visitors:
        for visit in (*visits, lambda: tcp_name(client, policy, 443)):
            visitors.enter_context(Repeating(visit, 1))
        deadline = time.monotonic() + 240  # A new Ingress on the group waits for the kubelet.
        for name, (link, named, words) in CAUSES.items():

            def is_named(name=name, link=link, named=named, words=words):
                code, found = owner.why(name)
                cause = found.get("cause") or {}
                assert (code, cause.get("link")) == (1, link), json.dumps(found)
                assert cause["object"].startswith(named) and words in cause["detail"], json.dumps(found)
                return True

            until(is_named, max(deadline - time.monotonic(), 20))
        print(owner.kubernetes.shell("kubectl containerboot why dead; true", check=False).stdout)
        print(owner.kubernetes.shell("containerbootctl fleet -n tailscale --sites").stdout)
    assert [owner.why(name)[1]["verdict"] for name in ("wiki", "mail", "default/db", "alone")] == ["well"] * 4
    assert "TS_SOCKET=/dev/shm/ts.sock" in owner.kubernetes.shell("containerbootctl fleet -n tailscale").stdout
