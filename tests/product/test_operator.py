"""The real operator of each version, with our entrypoint in its Pods, chosen by the example ProxyClass."""

from contextlib import closing

import pytest
import yaml

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Cluster, Namespace, Secret
from tests.lab.lab import Lab
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Backend, assert_reaches, request, tcp_name
from tests.lab.workloads import UPSTREAM_IMAGE, StatefulSets, create, start_operator
from tests.lab.world import World
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(600)

PROXY_CLASS = (parts.CHECKOUT / "examples/proxyclass.yaml").read_text()
OUR_IMAGE = yaml.safe_load(PROXY_CLASS)["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["image"]
OUR_CLASS = {"tailscale.com/proxy-class": "containerboot"}
since_v1_102 = pytest.mark.parametrize("version", parts.versions_since("1.102.0"))


def until(condition):
    return eventually(condition, 120, 0.3)


@pytest.fixture
def lab():
    """A cluster of its own, since the operator takes the whole of one."""
    parts.system_tools()
    with closing(World()) as world, closing(Cluster(world)) as cluster, closing(Lab(world, lambda: cluster)) as lab:
        yield lab


@pytest.fixture(params=parts.VERSIONS)
def version(request):
    """Of the operator, and of the daemon and the Go entrypoint in its Pods."""
    return request.param


class Operator:
    def __init__(self, lab, version):
        self.lab, self.cluster, self.version = lab, lab.namespace.cluster, version
        documents = list(filter(None, yaml.safe_load_all(parts.operator_manifest(version).read_text())))
        for document in documents:
            create(self.cluster, document, "tailscale")
        self.namespace = Namespace(self.cluster, "tailscale")
        start_operator(lab, self.namespace, documents, version).container.await_log("Startup complete", 120)
        self.workloads = StatefulSets(lab, self.namespace, version)

    def create(self, version, kind, name, spec, **metadata):
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        return create(self.cluster, document, self.lab.namespace.name)

    def proxy_class(self, image=OUR_IMAGE, env=None):
        document = yaml.safe_load(PROXY_CLASS.replace(OUR_IMAGE, image))
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        document["spec"]["statefulSet"]["pod"]["tailscaleContainer"]["env"] = variables
        path = create(self.cluster, document, "")
        until(lambda: self.holds(path, "ProxyClassReady"))
        return path

    def proxy_group(self, kind, replicas=2):
        spec = {"type": kind, "replicas": replicas, "proxyClass": "containerboot"}
        path = self.create("tailscale.com/v1alpha1", "ProxyGroup", kind, spec)
        until(lambda: self.holds(path, "ProxyGroupAvailable") and self.holds(path, "ProxyGroupReady"))
        return path

    def service(self, name, labels=None, **spec):
        """A Service whose ClusterIP answers, on the bridge."""
        path = self.create("v1", "Service", name, {"ports": [{"port": PORT}], **spec}, labels=labels)
        address = self.cluster.get(path)["spec"]["clusterIP"]
        self.lab.world.sh(f"ip addr add {address} dev bridge")
        return path, self.lab.own(Backend(self.lab.world, name, [address]))

    def holds(self, path, condition):
        conditions = self.cluster.get(path)["status"]["conditions"]
        return any((each["type"], each["status"]) == (condition, "True") for each in conditions)

    def published(self, path):
        return self.cluster.get(path)["status"]["loadBalancer"]["ingress"]

    def assert_all_run_ours(self):
        for replica in self.workloads.replicas.values():
            assert {replica.image, *replica.init_images} == {OUR_IMAGE}
            assert "containerboot " in replica.container.own_lines[0]
            assert replica.container.localapi("status")["Version"] == self.version
        assert set(self.workloads.exit_codes) <= {0}


@pytest.fixture
def operator(lab, version):
    operator = Operator(lab, version)
    yield operator
    operator.workloads.close()


def test_a_load_balancer_service_gets_its_name_and_address_and_carries_traffic(lab, operator):
    operator.proxy_class()
    path, backend = operator.service("web", OUR_CLASS, type="LoadBalancer", loadBalancerClass="tailscale")
    client = lab.node()

    published = until(lambda: operator.published(path))
    device = lab.control.device(f"{lab.namespace.name}-web")
    assert [entry.get("hostname") or entry["ip"] for entry in published] == [device.fqdn.rstrip("."), device.ipv4]
    assert_reaches(client, device.ipv4, backend)
    operator.assert_all_run_ours()


def test_an_egress_service_reaches_a_tailnet_host_alone_and_through_a_group(lab, operator):
    operator.proxy_class()
    target, in_cluster = lab.node("db"), lab.host()
    spec = {"type": "ExternalName", "externalName": "unused", "ports": [{"name": "web", "port": PORT}]}
    annotations = {"tailscale.com/tailnet-fqdn": f"db.{DOMAIN}"}

    alone = operator.create("v1", "Service", "alone", spec, annotations=annotations, labels=OUR_CLASS)
    until(lambda: operator.holds(alone, "TailscaleProxyReady"))
    (proxy,) = until(lambda: list(operator.workloads.replicas.values()))
    assert_reaches(in_cluster, proxy.pod.ipv4, target)

    operator.proxy_group("egress")
    grouped = operator.create(
        "v1", "Service", "grouped", spec, annotations=annotations | {"tailscale.com/proxy-group": "egress"}
    )
    until(lambda: operator.holds(grouped, "TailscaleEgressSvcReady"))

    def complete_slice():
        slices = operator.cluster.get("/apis/discovery.k8s.io/v1/namespaces/tailscale/endpointslices")["items"]
        return next((each for each in slices if len(each["endpoints"] or ()) == 2), None)

    endpoints = until(complete_slice)
    (port,) = (each["port"] for each in endpoints["ports"] if each["name"] == "web")
    for endpoint in endpoints["endpoints"]:
        until(lambda endpoint=endpoint: tcp_name(in_cluster, endpoint["addresses"][0], port) == "db")
    operator.assert_all_run_ours()


def publish_https_ingress(operator, name):
    """Create it, and return its domain once the operator has published that."""
    operator.service(name)
    spec = {
        "ingressClassName": "tailscale",
        "tls": [{"hosts": [name]}],
        "defaultBackend": {"service": {"name": name, "port": {"number": PORT}}},
    }
    path = operator.create(
        "networking.k8s.io/v1", "Ingress", name, spec, annotations={"tailscale.com/proxy-group": "ingress"}
    )
    domain = f"{name}.{DOMAIN}"
    assert until(lambda: operator.published(path))[0]["hostname"] == domain
    assert "BEGIN CERTIFICATE" in Secret(operator.namespace, domain)["tls.crt"]
    return domain


def assert_each_replica_serves(lab, operator, ca, client, name, address):
    for ordinal in range(2):
        container = operator.workloads.replicas[f"ingress-{ordinal}"].container
        until(lambda container=container: f"svc:{name}" in container.advertised)
        device = lab.control.device(f"ingress-{ordinal}")
        lab.control.approve_routes(device, services={f"svc:{name}": [address]})
        until(lambda: ca.fetch(client, address, f"{name}.{DOMAIN}") == name)
        lab.control.approve_routes(device)


def test_an_ingress_group_becomes_ready_and_a_new_https_ingress_comes_up(lab, operator):
    ca = lab.own(CertificateAuthority(lab))
    operator.proxy_class(env=ca.env)
    operator.proxy_group("ingress")

    domain = publish_https_ingress(operator, "wiki")
    assert_each_replica_serves(lab, operator, ca, lab.node(), "wiki", "100.100.9.1")
    assert ca.orders == {domain: 1}
    operator.assert_all_run_ours()


def test_swapping_a_groups_image_makes_no_new_device_and_it_stays_available(lab, operator):
    ca = lab.own(CertificateAuthority(lab))
    proxy_class = operator.proxy_class(UPSTREAM_IMAGE, ca.env)
    group = operator.proxy_group("ingress")
    domain = publish_https_ingress(operator, "wiki")
    client = lab.node()
    devices = {device.id: device.fqdn for device in lab.control.devices()}

    def has_rolled():
        replicas = list(operator.workloads.replicas.values())
        return all(each.image == OUR_IMAGE and "Startup complete" in each.container.log for each in replicas)

    versions = []
    watched = f"{group.rpartition('/')[0]}?fieldSelector=metadata.name=ingress"
    with operator.cluster.watch(watched, versions.append):
        operator.cluster.call("PATCH", proxy_class, {"spec": yaml.safe_load(PROXY_CLASS)["spec"]})
        until(has_rolled)
        until(lambda: operator.holds(group, "ProxyGroupReady"))

    available = [
        each["status"]
        for version in versions
        for each in version["status"]["conditions"]
        if each["type"] == "ProxyGroupAvailable"
    ]
    assert set(available) == {"True"}
    assert {device.id: device.fqdn for device in lab.control.devices()} == devices
    assert_each_replica_serves(lab, operator, ca, client, "wiki", "100.100.9.1")
    assert ca.orders == {domain: 1}
    operator.assert_all_run_ours()


@since_v1_102
def test_a_peer_relay_is_healthy_follows_its_load_balancer_and_takes_its_device_with_it(lab, operator):
    operator.proxy_class()
    path = operator.create("tailscale.com/v1alpha1", "PeerRelay", "relay", {"proxyClass": "containerboot"})
    name = "peerrelay-relay-0"
    replica = until(lambda: operator.workloads.replicas[name])
    container, address = replica.container.await_started(), replica.pod.ipv4

    assert request(lab.world, address, 9002, "/healthz").status == 200
    device, secret = lab.control.device("relay-0"), Secret(operator.namespace, name)
    assert (secret["device_id"], secret["device_fqdn"]) == (device.id, device.fqdn)

    balanced = {"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}
    operator.cluster.call("PATCH", f"{operator.namespace.path}/services/{name}/status", balanced)
    (endpoint,) = until(lambda: operator.cluster.get(path)["status"]["endpoints"])
    until(lambda: container.prefs["RelayServerStaticEndpoints"] == [f"{address}:{endpoint['port']}"])
    operator.assert_all_run_ours()

    operator.cluster.call("DELETE", path)
    until(lambda: f"DELETE /api/v2/device/{device.id} " in " ".join(lab.control.call("api-calls")))


@since_v1_102
def test_a_replica_whose_key_is_refused_gets_a_new_one_and_comes_up(lab, operator):
    operator.proxy_class()
    lab.control.policy(AuthKey="tskey-auth-minted")
    lab.control.call("next-key", "tskey-auth-spent")
    secret, history = Secret(operator.namespace, "egress-0"), []

    with secret.watch(history.append):
        operator.proxy_group("egress", replicas=1)

    assert {fields["reissue_authkey"] for fields in history if "reissue_authkey" in fields} == {"tskey-auth-spent"}
    assert "reissue_authkey" not in secret.read()
    assert secret["device_id"] == lab.control.device("egress-0").id
    assert operator.workloads.exit_codes == [0]
    operator.workloads.replicas["egress-0"].container.await_ready()
    operator.assert_all_run_ours()
