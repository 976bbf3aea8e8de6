"""Rules under change: restarts, moves, bad entries and other writers."""

import itertools
import re

import pytest

from tests.lab import parts, traffic
from tests.lab.hardships import hide_procfs_of_flows
from tests.lab.tailnet import DOMAIN, map_only_peer
from tests.lab.traffic import Repeating, ask, assert_reaches, tcp_name, udp_flow
from tests.support.configs import egress_entry, ingress_entry
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

SERVICE = {4: "100.100.9.9", 6: "fd7a:115c:a1e0::909"}
NO_LEGACY_TABLES = 'echo "can\'t initialize iptables table: Table does not exist (do you need to insmod?)" >&2; exit 3'


def claimed(pod):
    return {
        name: entry["tailnetTargetIPs"]
        for name, entry in (pod.secret.json("egress-services")["services"] or {}).items()
    }


def hosting_replica(lab, stack, backend, *command):
    pod = lab.ingress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    point_at(pod, backend)
    container = pod.start(*command)
    lab.control.approve_routes(pod.device, services={"svc:db": list(SERVICE.values())})
    return pod, container


def point_at(pod, backend):
    entry = ingress_entry((SERVICE[4], backend.ipv4), (SERVICE[6], backend.ipv6))
    pod.proxies.put("ingress-config.json", {"svc:db": entry})


def test_rules_and_status_follow_a_name_that_comes_goes_and_becomes_a_service(lab, version):
    steady, in_cluster = lab.node("steady"), lab.host()
    pod = lab.egress_replica(version=version)
    pod.proxies.put(
        "egress-services",
        {"steady": egress_entry(10001, ip=steady.device.ipv4), "db": egress_entry(10002, fqdn=f"db.{DOMAIN}")},
    )
    container = pod.start().await_log("'db' is skipped")
    only_steady = {"steady": [steady.device.ipv4], "db": None}
    assert claimed(pod) == only_steady
    assert_reaches(in_cluster, pod.ipv4, steady, 10001)

    with Repeating(lambda: tcp_name(in_cluster, pod.ipv4, 10001)) as load:
        lab.control.call("peers", [map_only_peer(1, "db", ["100.80.0.1"])])
        eventually(lambda: claimed(pod) == only_steady | {"db": ["100.80.0.1"]})
        assert pod.mentions("100.80.0.1")
        lab.control.call("peers", [map_only_peer(1, "another", ["100.80.0.1"], [f"{SERVICE[4]}/32"])])
        eventually(lambda: claimed(pod) == only_steady)
        assert not pod.mentions("100.80.0.1")
        lab.control.call("dns", {"ExtraRecords": [{"Name": f"db.{DOMAIN}", "Value": SERVICE[4]}]})
        eventually(lambda: claimed(pod) == only_steady | {"db": [SERVICE[4]]})
        assert pod.mentions(SERVICE[4])
    assert not load.errors
    container.await_ready()


def test_peers_that_come_and_go_as_deltas_are_followed(lab, version):
    pod = lab.egress_replica(version=version)
    pod.proxies.put("egress-services", {"db": egress_entry(10002, fqdn=f"db.{DOMAIN}")})
    pod.start()
    peer = map_only_peer(1, "db", ["100.80.0.1"])
    lab.control.call("delta", {"To": pod.device.number, "Changed": [peer]})
    eventually(lambda: claimed(pod) == {"db": ["100.80.0.1"]})
    lab.control.call("delta", {"To": pod.device.number, "Removed": [peer["ID"]]})
    eventually(lambda: claimed(pod) == {"db": None})
    assert pod.rules() == []


def test_a_target_that_is_made_again_takes_a_running_udp_flow_with_it(lab, stack):
    version, firewall = stack
    old, in_cluster = lab.node("db"), lab.host()
    old_device = old.device
    pod = lab.proxy(version=version, TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}", TS_DEBUG_FIREWALL_MODE=firewall)
    pod.start()
    new = lab.node("new")
    with udp_flow(in_cluster, pod.ipv4) as flow4, udp_flow(in_cluster, pod.ipv6) as flow6:
        eventually(lambda: (ask(flow4), ask(flow6)) == ("db", "db"))
        lab.control.edit(old_device, Name="gone")
        lab.control.edit(new.device, Name="db")
        eventually(lambda: (ask(flow4), ask(flow6)) == ("new", "new"), 15)
    assert not any(map(pod.mentions, old_device.addresses))


def test_udp_flows_move_with_their_backend_and_end_with_their_service(lab, stack):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod, container = hosting_replica(lab, stack, first)
    hide_procfs_of_flows(container)
    assert_reaches(client, SERVICE[6], first)
    with udp_flow(client, SERVICE[4]) as flow4, udp_flow(client, SERVICE[6]) as flow6:
        eventually(lambda: (ask(flow4), ask(flow6)) == ("first", "first"))
        point_at(pod, second)
        eventually(lambda: (ask(flow4), ask(flow6)) == ("second", "second"), 10)
        pod.proxies.set({})
        eventually(lambda: f"src={second.ipv4} " not in pod.sh("conntrack -L -p udp"), 10)


WITH_A_FAULT_IN_PYROUTE2 = """
import os
from containerboot.__main__ import main
from pyroute2 import AsyncConntrack
real = AsyncConntrack.entry
AsyncConntrack.entry = lambda *args, **options: {}["bug"] if os.path.exists("/tmp/fault") else real(*args, **options)
main()
"""


def test_udp_flows_move_even_if_the_first_try_fails(lab):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod, container = hosting_replica(lab, (parts.NEW, "iptables"), first, "python", "-c", WITH_A_FAULT_IN_PYROUTE2)
    assert_reaches(client, SERVICE[4], first)

    with udp_flow(client, SERVICE[4]) as flow:
        eventually(lambda: ask(flow) == "first")
        container.path("/tmp/fault").touch()
        point_at(pod, second)
        container.await_log("keep their old backend").await_ready()
        assert ask(flow) == "first"
        container.path("/tmp/fault").unlink()
        eventually(lambda: ask(flow) == "second", 20)
    assert container.log.count("keep their old backend") == 1
    assert "nf_conntrack_netlink" not in container.log


def test_a_udp_flow_that_began_before_its_rule_starts_working(lab):
    target, in_cluster = lab.node("db"), lab.host()
    pod = lab.egress_replica()
    pod.proxies.put("egress-services", {"other": egress_entry(10001, ip=target.device.ipv4)})
    pod.start()
    with udp_flow(in_cluster, pod.ipv4, 10002) as flow:
        with pytest.raises(ConnectionRefusedError):
            ask(flow)
        pod.proxies.put("egress-services", {"db": egress_entry(10002, ip=target.device.ipv4)})
        eventually(lambda: ask(flow) == "db", 15)


def test_no_new_connection_fails_while_a_backend_is_changed_200_times(lab, stack):
    backends, client = [lab.backend("first"), lab.backend("second")], lab.node()
    pod, container = hosting_replica(lab, stack, backends[1])
    assert_reaches(client, SERVICE[4], backends[1])

    def connect():
        return tcp_name(client, SERVICE[4])

    with Repeating(connect, 0.001) as one, Repeating(connect, 0.001) as other:
        for backend in itertools.islice(itertools.cycle(backends), 200):
            point_at(pod, backend)
            eventually(lambda backend=backend: one.results[-1:] == [backend.name], 10, 0.005)
    assert one.errors + other.errors == []
    container.await_log("Forwarding ", times=201)


def test_twenty_restarts_leave_the_rules_of_one(lab, stack):
    version, firewall = stack
    pod = lab.sidecar(version=version, TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE=firewall)
    pod.env |= {"TS_DEST_IP": "10.43.0.30", "TS_TAILNET_TARGET_IP": "100.80.0.1"}
    pod.start().kill()
    after_one = pod.rules()
    for number in range(20):
        container = pod.start()
        container.kill() if number % 2 else container.stop()
    assert pod.rules() == after_one != []


def test_a_restart_in_another_backend_or_mode_leaves_no_stale_rule(lab):
    pod = lab.sidecar(TS_USERSPACE="false")
    pod.start(env={"TS_TAILNET_TARGET_IP": "fd7a:115c:a1e0::80"}).stop()
    pod.start(env={"TS_DEST_IP": "10.43.0.30"}).kill()
    assert not pod.mentions("fd7a:115c:a1e0::80")
    pod.start(env={"TS_DEST_IP": "10.43.0.31", "TS_DEBUG_FIREWALL_MODE": "nftables"}).await_log(
        "Removed the iptables"
    ).kill()
    assert pod.mentions("10.43.0.31")
    assert not pod.mentions("10.43.0.30")
    pod.start().await_log("Removed the nftables")
    assert pod.rules() == []


def test_rules_outlive_a_crash_and_a_start_with_a_broken_file(lab):
    pod = lab.ingress_replica()
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE[4], "10.43.0.30"))})
    container = pod.start()
    before = pod.rules()
    pod.proxies.put("ingress-config.json", '{"svc:db": {')
    container.await_log("line 1, column 13").kill()
    container = pod.run().await_log("Node state: Running")
    throughout(lambda: pod.rules() == before and "ingress-config.json" not in pod.secret.read(), 1)


def test_a_bad_egress_entry_is_named_and_the_rest_forward(lab, stack):
    target, in_cluster = lab.node("db"), lab.host()
    address = target.device.ipv4
    pod = lab.egress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    odd_name = 'good"\n-F; flush ruleset $(reboot) \x1b[2J'
    pod.proxies.put("egress-services", {odd_name: egress_entry(10001, ip=address)})
    container = pod.start()
    bad = {
        "a-no-target": egress_entry(10002),
        "a-bad-ip": egress_entry(10003, ip="100.64.0.1 -j ACCEPT"),
        "a-no-protocol": egress_entry(10004, ip=address, protocols=[""]),
        "a-big-port": egress_entry(70000, ip=address),
        "a-thief": egress_entry(10001, ip="100.80.0.1"),
        "a-health-port": egress_entry(9002, ip=address),
    }
    pod.proxies.put(
        "egress-services", bad | {odd_name: egress_entry(10001, ip=address), "z": egress_entry(10005, ip=address)}
    )

    eventually(lambda: claimed(pod).keys() == {odd_name, "z"})
    for name in bad:
        assert container.log.count(f"'{name}' is skipped") == 1
        assert name in container.get("/readyz").text
    for port in (10001, 10005):
        assert_reaches(in_cluster, pod.ipv4, target, port)
    assert "\x1b" not in container.log + container.exec("containerboot", "status").stdout


def test_an_ipv6_backend_with_ipv6_off_is_refused(lab):
    pod = lab.proxy(sysctler=False, TS_DEST_IP="fd00:43::30")
    pod.sh("sysctl -w net.ipv6.conf.all.disable_ipv6=1")
    container = pod.run()
    assert container.wait() == 1
    assert re.search("TS_DEST_IP=fd00:43::30 is IPv6.*disable_ipv6", container.last_line)
    assert (pod.secret.read(), pod.sh("sysctl -n net.ipv6.conf.all.forwarding")) == ({}, "0\n")


def test_with_ipv6_off_a_named_target_forwards_by_ipv4(lab):
    target, in_cluster = lab.node("db"), lab.host()
    pod = lab.proxy(TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}")
    pod.sh("sysctl -w net.ipv6.conf.all.disable_ipv6=1")
    assert pod.start().get("/healthz").status == 200
    assert_reaches(in_cluster, pod.ipv4, target)
    assert not pod.mentions(target.device.ipv6)


def test_traffic_for_the_tailnet_never_leaves_by_the_pods_own_interface(lab, stack):
    target, in_cluster = lab.node("db"), lab.host()
    pod = lab.proxy(version=stack[0], TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}", TS_DEBUG_FIREWALL_MODE=stack[1])
    container = pod.start()
    assert_reaches(in_cluster, pod.ipv4, target)
    container.kill()
    counters = f"ip daddr {target.device.ipv4} counter; ip6 daddr {target.device.ipv6} counter;"
    pod.sh(f"nft 'add table inet leaks {{ chain out {{ type filter hook postrouting priority 500; {counters} }}; }}'")

    def leaks():
        for address in (pod.ipv4, pod.ipv6):
            with pytest.raises(OSError):
                traffic.udp_name(in_cluster, address)
        return re.findall(r"packets (\d+)", pod.sh("nft list table inet leaks"))

    assert leaks() == ["0", "0"]
    pod.sh("iptables -t mangle -F; ip6tables -t mangle -F; nft flush chain inet containerboot forward || true")
    assert leaks() == ["1", "1"]  # So it was our guard that stopped them.


@pytest.mark.parametrize(
    ("firewall", "damage"),
    [
        ("iptables", "iptables -t nat -F CB-DNAT; ip6tables -t mangle -F; ip6tables -t mangle -X"),
        ("iptables", "iptables -t nat -D PREROUTING -j CB-DNAT"),
        ("nftables", "nft delete table inet containerboot"),
        ("nftables", "nft flush chain inet containerboot prerouting"),
    ],
)
def test_rules_that_someone_removed_come_back_and_theirs_stay(lab, firewall, damage):
    backend, client = lab.backend(), lab.node()
    pod, container = hosting_replica(lab, (parts.OLD, firewall), backend)
    pod.sh("iptables -t nat -A OUTPUT -d 10.99.0.1 -j DNAT --to 10.99.0.2; nft add table inet theirs")
    before = sorted(pod.rules())
    pod.sh(damage)
    assert sorted(pod.rules()) != before

    eventually(lambda: sorted(pod.rules()) == before, 15, 0.25)
    assert_reaches(client, SERVICE[4], backend)
    assert container.status()["repairs"] == 1
    assert "10.99.0.2" in pod.sh("iptables-legacy-save; nft list table inet theirs")


def test_without_legacy_tables_both_programs_use_nftables(lab, version):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(version=version, TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=None)
    for name in ("iptables", "ip6tables", "iptables-legacy-restore", "iptables-legacy-save"):
        pod.shim(name, NO_LEGACY_TABLES)
    container = pod.start()
    assert "nftables, since the legacy tables do not work" in container.log
    assert "ts-forward" in pod.sh("nft list ruleset")
    assert_reaches(client, pod.device.ipv4, backend)

    container.stop()
    container = pod.run(env={"TS_DEBUG_FIREWALL_MODE": "iptables"})
    assert container.wait() == 1
    assert "TS_DEBUG_FIREWALL_MODE=iptables does not work here" in container.last_line


@pytest.mark.parametrize(
    ("existing", "chosen"),
    [
        ("true", "iptables"),
        ("nft 'add table ip host { chain c { counter; }; }'", "nftables"),
        ("nft 'add table ip host { chain c { counter; }; }'; iptables -A INPUT -j ACCEPT", "iptables"),
    ],
)
def test_auto_follows_the_backend_that_alone_holds_rules(lab, existing, chosen):
    pod = lab.proxy(TS_DEST_IP="10.43.0.30")
    pod.sh(existing)
    container = pod.start()
    assert container.status()["firewall"] == container.daemon.environ()["TS_DEBUG_FIREWALL_MODE"] == chosen


def test_a_tunnel_of_another_name_gets_chains_of_its_own(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(
        TS_DEST_IP=backend.ipv4, TS_TAILSCALED_EXTRA_ARGS="--tun=ts-edge.1", TS_DEBUG_FIREWALL_MODE=firewall
    )
    pod.start()
    assert_reaches(client, pod.device.ipv4, backend)
    assert re.search("(CB-DNAT|containerboot)-ts-edge.1", pod.sh("iptables-legacy-save; nft list tables"))


def test_a_failing_commit_is_retried_claims_nothing_and_is_fatal_after_a_minute(lab):
    pod = lab.ingress_replica()
    container = pod.start()
    pod.shim("iptables-legacy-restore", "echo 'out of memory' >&2; exit 1")
    pod.proxies.put("ingress-config.json", {"svc:a": ingress_entry((SERVICE[4], "10.43.0.30"))})
    eventually(lambda: "out of memory" in container.get("/readyz").text)
    assert "configs" not in pod.secret.json("ingress-config.json")
    (pod.programs / "iptables-legacy-restore").unlink()
    container.await_ready()

    pod.shim("iptables-legacy-restore", "echo 'out of memory' >&2; exit 1")
    pod.proxies.set({})
    assert container.wait(90) == 1
    assert re.search("after 60 s.*out of memory", container.last_line)


def test_without_legacy_ipv6_nat_auto_takes_nftables(lab):
    pod = lab.proxy(TS_DEST_IP="fd00:43::30")
    pod.shim("ip6tables-legacy-restore", NO_LEGACY_TABLES)
    assert pod.start().status()["firewall"] == "nftables"
    assert pod.mentions("fd00:43::30")


def test_a_dns_backend_keeps_its_last_answer_through_a_failure_and_follows_the_next(lab):
    pod = lab.proxy(TS_EXPERIMENTAL_DEST_DNS_NAME="db.example")
    hosts = pod.hosts.read_text()
    pod.hosts.write_text(f"{hosts}10.43.0.30 db.example\n")
    container = pod.start(*hurried("dns"))
    pod.hosts.write_text(hosts)
    container.await_log("The last answer stays in force")
    assert pod.mentions("10.43.0.30")
    pod.hosts.write_text(f"{hosts}10.43.0.31 db.example\n")
    eventually(lambda: pod.mentions("10.43.0.31") and not pod.mentions("10.43.0.30"))


def test_a_group_in_userspace_serves_and_names_what_it_cannot_forward(lab):
    pod = lab.ingress_replica(TS_USERSPACE="true")
    container = pod.start().await_ready()
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE[4], "10.43.0.30"))})
    container.await_log("'svc:db' is skipped: it needs kernel networking")
    assert "configs" not in pod.secret.json("ingress-config.json")
