"""Ready means that traffic flows: whatever breaks it is repaired or named."""

import fcntl

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL
from tests.lab.traffic import Backend, assert_reaches, tcp_name
from tests.run.test_preflight import READ_ONLY_SYSCTLS
from tests.support.configs import ingress_entry
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

SERVICE = "100.100.9.9"
FLUSH = {"iptables": "iptables -t nat -F", "nftables": "nft flush ruleset"}
OFTEN = hurried("lab firewall audit")


class Proxy:
    def __init__(self, lab, stack, *command):
        self.backend, self.client = lab.backend(), lab.node()
        self.pod = lab.ingress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
        self.point_at(self.backend)
        self.container = self.pod.start(*command).await_ready()
        lab.control.approve_routes(self.pod.device, services={"svc:db": [SERVICE]})
        assert_reaches(self.client, SERVICE, self.backend)

    def point_at(self, backend):
        self.backend = backend
        self.pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, backend.ipv4))})

    def assert_breaks_and_recovers(self, damage):
        self.container.supervisor.suspend()
        self.pod.sh(damage)
        with pytest.raises((OSError, AssertionError)):
            assert tcp_name(self.client, SERVICE) == self.backend.name
        self.container.supervisor.resume()
        eventually(lambda: tcp_name(self.client, SERVICE) == self.backend.name, 30)
        self.container.await_ready()


def test_traffic_is_back_after_all_nat_rules_are_flushed(lab, stack):
    proxy = Proxy(lab, stack)
    proxy.assert_breaks_and_recovers(FLUSH[stack[1]])
    assert [device.id for device in lab.control.named("ingress-0")] == [proxy.pod.secret["device_id"]]


def test_a_firewall_manager_that_keeps_flushing_uses_up_no_crashes(lab):
    pod = lab.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30")
    container = pod.start(*OFTEN).await_ready()
    for life in range(2, 8):
        pod.sh(FLUSH["iptables"])
        container.await_log("Startup complete", times=life).await_ready()
    assert len(lab.control.devices()) == 1


def test_with_state_in_memory_a_flush_is_named_and_costs_no_identity(lab):
    pod = lab.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30", TS_TAILSCALED_EXTRA_ARGS="--state=mem:")
    container = pod.start(*OFTEN).await_ready()
    pod.sh(FLUSH["iptables"])
    eventually(lambda: "would make a new device" in container.get("/readyz").text)
    assert (container.status()["daemon_restarts"], len(lab.control.devices())) == (0, 1)


def test_rules_that_are_restored_displaced_or_cut_off_are_repaired(lab, stack):
    proxy, second = Proxy(lab, stack, *OFTEN), lab.backend("second")
    first, saved = proxy.backend, proxy.pod.directory / "saved"
    save, restore = {
        "iptables": (f"iptables-legacy-save >{saved}", f"iptables-legacy-restore <{saved}"),
        "nftables": (
            f"nft list table inet containerboot >{saved}",
            f"nft delete table inet containerboot; nft -f {saved}",
        ),
    }[stack[1]]
    proxy.pod.sh(save)
    proxy.point_at(second)
    assert_reaches(proxy.client, SERVICE, second)
    ahead = {
        "iptables": f"iptables -t nat -I PREROUTING -d {SERVICE} -j DNAT --to {first.ipv4}",
        "nftables": f"nft insert rule inet containerboot prerouting ip daddr {SERVICE} dnat ip to {first.ipv4}",
    }[stack[1]]
    for damage in (restore, ahead, "sysctl -w net.ipv4.ip_forward=0"):
        proxy.assert_breaks_and_recovers(damage)
    assert proxy.container.status()["daemon_restarts"] == 0


def test_another_tables_rule_that_takes_our_traffic_is_named(lab, firewall):
    pod = lab.ingress_replica(TS_DEBUG_FIREWALL_MODE=firewall)
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, "10.43.0.30"))})
    container = pod.start(*OFTEN).await_ready()
    hook = "type nat hook prerouting priority -150; ip daddr 10.99.0.1 dnat to 10.99.0.2;"
    pod.sh(f"nft 'add table ip theirs {{ chain first {{ {hook} }}; }}'")
    throughout(lambda: container.get("/readyz").status == 200, 3)
    pod.sh(f"nft add rule ip theirs first ip daddr {SERVICE} dnat to 10.99.0.2")
    eventually(lambda: "`ip theirs` has a DNAT rule" in container.get("/readyz").text)
    pod.sh("nft delete table ip theirs")
    container.await_ready()


def test_a_deleted_tunnel_is_made_again(lab, stack):
    proxy = Proxy(lab, stack)
    proxy.pod.sh("ip link delete tailscale0")
    proxy.container.await_log("Startup complete", times=2)
    assert_reaches(proxy.client, SERVICE, proxy.backend)

    proxy.container.daemon.terminate()  # Someone who asks it to stop is still obeyed.
    assert proxy.container.wait() == 0


def test_a_tunnel_with_no_address_is_unhealthy_at_once_and_is_set_up_again(lab, stack):
    proxy = Proxy(lab, stack)
    proxy.pod.sh("ip -4 addr flush dev tailscale0")
    assert proxy.container.get("/healthz").status == 503
    proxy.container.await_log("Startup complete", times=2).await_ready()
    assert_reaches(proxy.client, SERVICE, proxy.backend)


def test_a_route_that_cannot_be_forwarded_is_named_and_the_other_carries_traffic(lab):
    backend, client = lab.backend(), lab.node()
    backend.sh("ip addr add 10.88.0.5/24 dev eth0")
    lab.own(Backend(backend, backend.name, ["10.88.0.5"]))
    pod = lab.sidecar(TS_USERSPACE="false", extra_args="--advertise-routes=10.88.0.0/24,fd00:88::/64")
    pod.sh("sysctl -w net.ipv4.ip_forward=1; ip addr add 10.88.0.1/24 dev eth0")
    container = pod.start(*OFTEN, prepare=READ_ONLY_SYSCTLS)
    lab.control.approve_routes(pod.device, ["10.88.0.0/24"])
    assert_reaches(client, "10.88.0.5", backend)
    assert "No traffic passes for the route fd00:88::/64" in container.get("/readyz").text
    pod.sh("sysctl -w net.ipv6.conf.all.forwarding=1")
    container.await_ready()


@pytest.mark.parametrize("kind", ["an exit node by flag", "a Connector"])
def test_forwarding_is_turned_on_for_routes_that_only_prefs_show(lab, kind):
    if kind == "a Connector":
        pod, route = lab.proxy(version=parts.NEW, sysctler=False), "10.88.0.0/24"
        pod.configure(AdvertiseRoutes=[route])
    else:
        pod, route = lab.sidecar(TS_USERSPACE="false", extra_args="--advertise-exit-node"), "0.0.0.0/0"
    container = pod.start(prepare=READ_ONLY_SYSCTLS)
    assert "IPv4 forwarding is off" in container.get("/readyz").text
    assert route in container.exec(CONTROL, "status").stdout
    assert "fail  net.ipv4.ip_forward is not 1" in container.exec(CONTROL, "doctor").stdout
    container.stop()
    pod.start().await_ready()
    assert pod.sh("sysctl -n net.ipv4.ip_forward") == "1\n"


def test_a_held_xtables_lock_is_waited_for_and_changes_no_backend(lab):
    pod = lab.proxy(TS_DEST_IP="10.43.0.30")
    lock = pod.mounts["/run/xtables.lock"] = pod.directory / "xtables.lock"
    with open(lock, "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        container = pod.run().await_log("Waiting for another program to release the xtables lock")
        throughout(lambda: container.is_running and "Firewall backend" not in container.log, 13)
    assert container.await_started().status()["firewall"] == "iptables"
