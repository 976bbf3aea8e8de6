"""The real operator of each version, with our entrypoint in its Pods, chosen by the example ProxyClass."""

import json

import pytest
import yaml

from containerboot import __version__
from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.operator import (
    OUR_CLASS,
    OUR_IMAGE,
    PROXY_CLASS,
    Operator,
    gap_of_a_roll,
    own_lab,
    publish_https_ingress,
    until,
)
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, assert_reaches, request, tcp_name
from tests.lab.workloads import UPSTREAM_IMAGE
from tests.support.fleet import fleet, why
from tests.support.sites import add_endpoints

pytestmark = pytest.mark.timeout(600)

since_v1_102 = pytest.mark.parametrize("version", parts.versions_since("1.102.0"))


@pytest.fixture
def lab(pod_env):
    with own_lab() as lab:
        lab.env |= pod_env
        yield lab


@pytest.fixture(params=parts.VERSIONS)
def version(request):
    """Of the operator, and of the daemon and the Go entrypoint in its Pods."""
    return request.param


@pytest.fixture
def operator(lab, version):
    operator = Operator(lab, version)
    yield operator
    operator.workloads.close()


def assert_is_the_fleet(operator, serves, device):
    def rows():
        proxies = json.loads(fleet(operator.namespace, "--json").stdout)["proxies"]
        return [(each["serves"], each["device_id"], each["well"], each["version"]) for each in proxies]

    until(lambda: rows() == [(serves, device.id, True, __version__)])


def assert_why_finds_nothing(operator, name, endpoints_of=None):
    """No controller makes endpoints here."""
    if endpoints_of:
        add_endpoints(operator.cluster, operator.lab.namespace.name, endpoints_of)

    def is_well():
        found = json.loads(why(operator.namespace, name, "--json").stdout)
        assert found["verdict"] == "well", found
        return True

    until(is_well)


def test_a_load_balancer_service_gets_its_name_and_address_and_carries_traffic(lab, operator):
    operator.proxy_class()
    path, backend = operator.service("web", OUR_CLASS, type="LoadBalancer", loadBalancerClass="tailscale")
    client = lab.node()

    published = until(lambda: operator.published(path))
    device = lab.control.device(f"{lab.namespace.name}-web")
    assert [entry.get("hostname") or entry["ip"] for entry in published] == [device.fqdn.rstrip("."), device.ipv4]
    assert_reaches(client, device.ipv4, backend)
    assert_is_the_fleet(operator, f"Service {lab.namespace.name}/web", device)
    assert_why_finds_nothing(operator, device.ipv4, endpoints_of="web")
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
    assert_why_finds_nothing(operator, "grouped")
    operator.assert_all_run_ours()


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
    assert_why_finds_nothing(operator, f"https://{domain}/", endpoints_of="wiki")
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

    before = lab.directory / "before.json"
    before.write_text(fleet(operator.namespace, "--json").stdout)
    assert [(each["well"], each["version"]) for each in json.loads(before.read_text())["proxies"]] == [(True, "")] * 2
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

    def compared():
        done = fleet(operator.namespace, "--json", "--since", before)
        return done.returncode, json.loads(done.stdout)

    until(lambda: compared()[0] == 0)
    for each in compared()[1]["proxies"]:
        assert (each["serves"], each["services"]) == ("ProxyGroup ingress", ["svc:wiki"])
        assert (each["image"], each["version"], each["device_name"]) == (
            OUR_IMAGE,
            __version__,
            devices[each["device_id"]][:-1],
        )

    lab.control.edit(lab.control.device("ingress-0"), Name="ingress-0-1")
    operator.workloads.backing_off.add("ingress-1")
    operator.workloads.replicas["ingress-1"].container.kill()
    changes = [
        f"ingress-0: its device's name changed from ingress-0.{DOMAIN} to ingress-0-1.{DOMAIN}.",
        "ingress-1 is no longer well: its Pod's state is CrashLoopBackOff.",
    ]
    until(lambda: compared()[1]["changes"] == changes)
    assert compared()[0] == 1


@pytest.mark.parametrize("version", [parts.NEW])
def test_a_roll_of_two_replicas_leaves_no_moment_with_none_advertising(lab, operator):
    operator.proxy_class(env=lab.own(CertificateAuthority(lab)).env)
    operator.proxy_group("ingress")
    publish_https_ingress(operator, "wiki")
    assert gap_of_a_roll(operator, "svc:wiki") == 0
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
    assert_is_the_fleet(operator, "PeerRelay relay", device)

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
