"""Each kind of Pod that the operator makes, with its environment and real packets."""

import socket

import pytest

from tests.lab import traffic
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import assert_carries_ten_megabytes, assert_reaches, tcp_name
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.waiting import eventually

SERVICE = {4: "100.100.9.9", 6: "fd7a:115c:a1e0::909"}


def block_icmp(*hosts):
    """No path MTU discovery, so only the MSS clamp lets full packets through. Neighbours are still found."""
    drops = "icmp type destination-unreachable drop; icmpv6 type packet-too-big drop;"
    chains = "".join(
        f"chain {hook} {{ type filter hook {hook} priority -400; {drops} }};" for hook in ("input", "output")
    )
    for host in hosts:
        host.sh(f"nft 'add table inet blocked {{ {chains} }}'")


def advertise_full_mss(node):
    """As a host behind a subnet router does. Otherwise the node's own small MSS hides a missing clamp."""
    node.sh("ip link set tailscale0 mtu 1500")


def assert_backend_in_use(pod, firewall):
    legacy, nft = pod.sh("iptables-legacy-save"), pod.sh("nft list ruleset")
    used, unused = (legacy, nft) if firewall == "iptables" else (nft, legacy)
    assert "ts-forward" in used
    assert "dnat" in used.lower() + pod.sh("ip6tables-legacy-save").lower()
    assert "ts-forward" not in unused
    assert "dnat" not in unused.lower()


@pytest.mark.parametrize("family", [4, 6])
def test_ingress_l3_carries_tcp_udp_and_ten_megabytes(lab, version, firewall, family):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(
        version=version, sysctler=False, TS_DEST_IP=backend.address(family), TS_DEBUG_FIREWALL_MODE=firewall
    )
    block_icmp(pod, backend, client)
    pod.start(env={"TS_INTERNAL_APP": "k8s-operator-ingress-proxy"})

    assert_reaches(client, pod.device.address(family), backend)
    assert_carries_ten_megabytes(client, pod.device.address(family))
    assert_backend_in_use(pod, firewall)


def test_external_name_spreads_over_the_addresses_of_both_families(lab, stack):
    version, firewall = stack
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.proxy(version=version, TS_EXPERIMENTAL_DEST_DNS_NAME="db.example", TS_DEBUG_FIREWALL_MODE=firewall)
    with pod.hosts.open("a") as hosts:
        hosts.writelines(f"{address} db.example\n" for address in (first.ipv4, second.ipv4, second.ipv6))
    block_icmp(pod, first, second, client)
    pod.start(prepare="echo 'multi on' >/etc/host.conf")

    assert_reaches(client, pod.device.ipv6, second)
    assert sorted(tcp_name(client, pod.device.ipv4) for _ in range(6)) == ["first"] * 3 + ["second"] * 3
    assert_carries_ten_megabytes(client, pod.device.ipv4)


def test_an_external_name_with_only_ipv4_forwards_once_it_resolves(lab):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(sysctler=False, TS_EXPERIMENTAL_DEST_DNS_NAME="db.example")
    container = pod.run().await_log("db.example does not resolve")
    eventually(lambda: pod.secret["device_id"])
    assert "device_fqdn" not in pod.secret.read()

    with pod.hosts.open("a") as hosts:
        hosts.write(f"{backend.ipv4} db.example\n")
    container.await_started()
    assert_reaches(client, pod.device.ipv4, backend)


def test_ingress_l7_serves_and_publishes_its_endpoint(lab, version):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(version=version, TS_USERSPACE="true", TS_SERVE_CONFIG="/etc/tailscaled/proxy/serve-config")
    pod.volume("/etc/tailscaled/proxy").put("serve-config", site(backend.ipv4))
    pod.start(env={"TS_INTERNAL_APP": "k8s-operator-ingress-resource"}).await_ready()

    for address in pod.device.addresses:
        eventually(lambda address=address: tcp_name(client, address, 80, f"proxy.{DOMAIN}") == "backend")
    assert pod.secret["https_endpoint"] == f"proxy.{DOMAIN}"
    assert pod.rules() == []


@pytest.mark.parametrize("family", [4, 6])
def test_ingress_l7_takes_cluster_traffic(lab, stack, family):
    version, firewall = stack
    backend, in_cluster = lab.backend(), lab.host()
    pod = lab.proxy(
        version=version,
        TS_SERVE_CONFIG="/etc/tailscaled/proxy/serve-config",
        EXPERIMENTAL_ALLOW_PROXYING_CLUSTER_TRAFFIC_VIA_INGRESS="true",
        TS_DEBUG_FIREWALL_MODE=firewall,
    )
    pod.volume("/etc/tailscaled/proxy").put("serve-config", site(backend.ipv4))
    block_icmp(pod, backend, in_cluster)
    pod.start(env={"POD_IP": pod.address(family)})

    eventually(lambda: tcp_name(in_cluster, pod.address(family), 80, f"proxy.{DOMAIN}") == "backend")
    assert_carries_ten_megabytes(in_cluster, pod.address(family), 80, f"proxy.{DOMAIN}")


def test_egress_by_name_carries_both_families_and_ten_megabytes(lab, version, firewall):
    target, in_cluster = lab.node("db"), lab.host()
    pod = lab.proxy(version=version, TS_TAILNET_TARGET_FQDN=f"DB.{DOMAIN}", TS_DEBUG_FIREWALL_MODE=firewall)
    block_icmp(pod, target, in_cluster)
    pod.start(env={"TS_INTERNAL_APP": "k8s-operator-egress-proxy"})

    for family in (4, 6):
        assert_reaches(in_cluster, pod.address(family), target)
        assert_carries_ten_megabytes(in_cluster, pod.address(family))
        seen_from = traffic.request(in_cluster, pod.address(family), traffic.PORT).headers["Seen-From"]
        assert seen_from == pod.device.address(family)
    assert_backend_in_use(pod, firewall)


@pytest.mark.parametrize("family", [4, 6])
def test_egress_by_address_clamps_the_mss_both_ways(lab, stack, family):
    version, firewall = stack
    target, in_cluster = lab.node("db"), lab.host()
    address = target.device.address(family)
    pod = lab.proxy(version=version, sysctler=False, TS_TAILNET_TARGET_IP=address, TS_DEBUG_FIREWALL_MODE=firewall)
    block_icmp(pod, target, in_cluster)
    advertise_full_mss(target)
    pod.start()

    assert_reaches(in_cluster, pod.address(family), target)
    assert_carries_ten_megabytes(in_cluster, pod.address(family))
    with in_cluster.connect(pod.address(family), traffic.PORT) as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1240


def test_a_connector_routes_its_subnets_and_serves_as_exit_node(lab, stack):
    version, firewall = stack
    backend, client = lab.backend(), lab.node()
    behind = {4: "10.77.0.5", 6: "fd00:77::5"}
    outside = "203.0.113.5"
    pod = lab.proxy(
        version=version, TS_DEBUG_FIREWALL_MODE=firewall, TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS="true"
    )
    for address in (*behind.values(), outside):
        backend.sh(f"ip addr add {address} dev lo")
        pod.sh(f"ip route add {address} via {backend.ipv6 if ':' in address else backend.ipv4}")
    lab.own(traffic.Backend(backend, backend.name, [*behind.values(), outside]))
    routes = ["10.77.0.0/24", "fd00:77::/64", "0.0.0.0/0", "::/0"]
    pod.configure(AdvertiseRoutes=routes)
    block_icmp(pod, backend, client)
    pod.start(env={"TS_INTERNAL_APP": "k8s-operator-connector-resource"})
    lab.control.approve_routes(pod.device, routes)

    for address in behind.values():
        assert_reaches(client, address, backend)
        assert_carries_ten_megabytes(client, address)
    client.daemon.tailscale("set", f"--exit-node={pod.device.ipv4}", "--exit-node-allow-lan-access")
    assert_reaches(client, outside, backend)
    assert pod.rules() == []
    assert "rx-udp-gro-forwarding: on" in pod.sh("ethtool -k eth0")


def test_proxygroup_ingress_forwards_and_then_reports(lab, version, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.ingress_replica(version=version, TS_DEBUG_FIREWALL_MODE=firewall)
    block_icmp(pod, backend, client)
    container = pod.start()
    services = {"svc:db": ingress_entry((SERVICE[4], backend.ipv4), (SERVICE[6], backend.ipv6))}
    pod.proxies.put("ingress-config.json", services)

    status = {"configs": services, "podIPv4": pod.ipv4, "podIPv6": pod.ipv6}
    eventually(lambda: pod.secret.json("ingress-config.json") == status)
    assert pod.mentions(backend.ipv4)
    pod.configure(AdvertiseServices=["svc:db"])
    container.await_log("Now advertising svc:db")
    lab.control.approve_routes(pod.device, services={"svc:db": list(SERVICE.values())})
    for address in SERVICE.values():
        assert_reaches(client, address, backend)
        assert_carries_ten_megabytes(client, address)

    pod.proxies.set({})
    eventually(lambda: pod.secret.json("ingress-config.json") == {"podIPv4": pod.ipv4, "podIPv6": pod.ipv6})
    assert pod.rules() == []


def test_proxygroup_egress_reaches_addresses_names_services_and_4via6(lab, version, firewall):
    via = "fd7a:115c:a1e0:b1a:0:5:a02:9"
    target, in_cluster = lab.node("db"), lab.host()
    router = lab.node(
        "router", "--advertise-routes=fd7a:115c:a1e0:b1a:0:5:a02:0/120,100.100.9.9/32", serves=[SERVICE[4], "10.2.0.9"]
    )
    lab.control.approve_routes(router.device, ["fd7a:115c:a1e0:b1a:0:5:a02:0/120", f"{SERVICE[4]}/32"])
    lab.control.call("dns", {"ExtraRecords": [{"Name": f"web.{DOMAIN}.", "Value": SERVICE[4]}]})
    pod = lab.egress_replica(version=version, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.configure(acceptRoutes=True)
    services = {
        "by-ipv4": egress_entry(10001, ip=target.device.ipv4),
        "by-ipv6": egress_entry(10002, ip=target.device.ipv6),
        "by-name": egress_entry(10003, fqdn=f"Db.{DOMAIN}."),
        "service": egress_entry(10004, fqdn=f"web.{DOMAIN}"),
        "via": egress_entry(10005, fqdn="10-2-0-9-via-5"),
    }
    pod.proxies.put("egress-services", services)
    block_icmp(pod, target, in_cluster)
    container = pod.start().await_ready()

    status = pod.secret.json("egress-services")
    assert (status["podIPv4"], status["podIPv6"]) == (pod.ipv4, pod.ipv6)
    for name, entry in services.items():
        assert status["services"][name]["ports"] == entry["ports"]
        assert status["services"][name]["tailnetTarget"] == entry["tailnetTarget"]
    assert status["services"]["via"]["tailnetTargetIPs"] == [via]
    for family, port in ((4, 10001), (6, 10002), (4, 10003), (6, 10003)):
        assert_reaches(in_cluster, pod.address(family), target, port)
    assert_reaches(in_cluster, pod.ipv4, router, 10004)
    eventually(lambda: tcp_name(in_cluster, pod.ipv6, 10005) == "router")
    assert_carries_ten_megabytes(in_cluster, pod.ipv4, 10003)
    health = container.get("/healthz")
    assert (health.status, health.headers["Pod-IPv4"], health.headers["Pod-IPv6"]) == (200, pod.ipv4, pod.ipv6)


def test_a_peer_relay_runs_with_only_its_four_variables(lab, version):
    pod = lab.pod("relay-0", version).join_cluster().use_config_file(AuthKey="tskey-auth-relay")
    container = pod.start(env={"POD_IP": None, "POD_UID": None, "TS_ENABLE_HEALTH_CHECK": "true"})

    assert container.get("/healthz").text == "ok"
    stored = pod.secret.read()
    assert stored["device_id"] == pod.device.id
    assert "pod_uid" not in stored
