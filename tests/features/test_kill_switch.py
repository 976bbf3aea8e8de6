"""CONTAINERBOOT_KILL_SWITCH, judged by what is seen on the wire."""

import signal
import socket
import time

import pytest

from tests.lab import parts, traffic
from tests.lab.container import CONTROL
from tests.lab.internet import DnsServer, Internet, Sender, exit_node, isolate, look_up
from tests.lab.traffic import PORT, Backend, request, tcp_name
from tests.support.waiting import eventually, throughout

EXIT_ROUTES = ["0.0.0.0/0", "::/0"]
FLUSH = "for t in filter nat mangle; do iptables -t $t -F; ip6tables -t $t -F; done; nft flush ruleset"


def client(lab, version, firewall, arguments="--exit-node=gate", **env):
    env = {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": firewall, "CONTAINERBOOT_KILL_SWITCH": "true", **env}
    pod = lab.sidecar(version=version, extra_args=arguments, **env)
    isolate(pod)
    return pod


def start_with_sender(lab, pod, internet):
    """The app sends from the moment that tailscaled exists, and tailscaled waits until it does."""
    exists, go = pod.directory / "exists", pod.directory / "go"
    real = parts.tailscale(pod.version) / "tailscaled"
    pod.shim("tailscaled", f'touch {exists}; until [ -e {go} ]; do sleep 0.02; done; exec {real} "$@"')
    container = pod.run()
    eventually(exists.exists)
    sender = lab.own(Sender(pod, internet))
    eventually(lambda: len(sender.sending.results) > 5)
    go.touch()
    return container, sender


@pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])
def test_nothing_leaves_but_through_the_tunnel_whatever_happens(lab, stack, is_on):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = client(lab, *stack, CONTAINERBOOT_KILL_SWITCH=str(is_on))
    container, sender = start_with_sender(lab, pod, internet)

    def await_traffic():
        eventually(lambda: container.get("/healthz").status == 200, 60)
        leaks, before = len(sender.leaks), sender.answers.copy()
        eventually(lambda: all(sender.answers[each] > before[each] + 5 for each in internet.addresses), 60)
        assert not is_on or len(sender.leaks) == leaks

    def keep_sending():
        sent = len(sender.sending.results)
        eventually(lambda: len(sender.sending.results) > sent + 50)

    await_traffic()
    container.daemon.kill()
    container.await_log("Startup complete", times=2)
    await_traffic()

    with lab.control.outage():
        container.daemon.kill()
        container.await_log("Starting it again", times=2)
        keep_sending()
    await_traffic()

    lab.control.edit(pod.device, Expired=True)
    container.await_log("Logging in again")
    eventually(lambda: lab.control.edit(pod.device, Expired=False) or container.get("/healthz").status == 200, 60, 0.5)
    await_traffic()

    lab.control.approve_routes(gate.device)
    if is_on:
        eventually(lambda: "is no exit node now" in container.get("/healthz").text)
    keep_sending()
    lab.control.approve_routes(gate.device, EXIT_ROUTES)
    await_traffic()

    flushed = repaired = time.monotonic()
    if is_on:
        pod.sh(FLUSH)
        eventually(
            lambda: "CB-GUARD -j DROP" in pod.sh("ip6tables-legacy-save") or "drop" in pod.sh("nft list ruleset"), 10
        )
        repaired = time.monotonic()
        container.await_log("has lost part of what it put in the kernel")  # Its routes go for a moment.
        keep_sending()
        await_traffic()

    assert container.stop() == 0
    keep_sending()
    assert {kind for at, kind in sender.leaks if not flushed <= at <= repaired} == (
        set() if is_on else {"0800", "86dd"}
    )


def test_the_app_keeps_its_subnets_the_bypass_and_its_callers_and_a_start_without_it_ends_it(lab, stack):
    internet, bypassed, gate, database = (
        lab.own(Internet(lab)),
        lab.own(Internet(lab)),
        exit_node(lab),
        lab.backend("db"),
    )
    secret = f"tskey-client-hush?baseURL={lab.control.url}"  # The CLI's own request for a key must pass.
    arguments = f"--exit-node={gate.device.ipv4} --advertise-tags=tag:a"
    pod = client(lab, *stack, arguments, TS_AUTHKEY=secret, CONTAINERBOOT_BYPASS=",".join(bypassed.addresses))
    container = pod.start()
    lab.own(Backend(pod, "app", [pod.ipv4, pod.ipv6]))

    def seen_from(address):
        return request(pod, address, PORT).headers["Seen-From"]

    def call_from_afar(family):
        with lab.world.open_socket(pod.address(family)) as caller:
            caller.bind((internet.addresses[family == 6], 0))
            caller.settimeout(3)
            caller.connect((pod.address(family), PORT))
            return traffic.exchange(caller, "GET", "/").text

    eventually(lambda: [*map(seen_from, internet.addresses)] == [gate.ipv4, gate.ipv6])
    assert [*map(seen_from, (*bypassed.addresses, database.ipv6))] == [pod.ipv4, pod.ipv6, pod.ipv6]
    assert [call_from_afar(4), call_from_afar(6)] == ["app"] * 2
    assert container.status()["extras"]["kill_switch"].startswith(f"on, bypassed for {bypassed.ipv4}/32")

    # As `docker network connect` does.
    database.sh("ip addr add 172.30.0.3/24 dev eth0")
    lab.own(Backend(database, "db", ["172.30.0.3"]))
    pod.sh("ip addr add 172.30.0.2/24 dev eth0")
    eventually(lambda: tcp_name(pod, "172.30.0.3") == "db")
    pod.sh("ip rule del priority 5151 to 172.30.0.0/24")
    eventually(lambda: tcp_name(pod, "172.30.0.3") == "db")

    assert container.stop() == 0
    with pytest.raises(PermissionError), pod.open_socket(internet.ipv4, socket.SOCK_DGRAM) as app:
        app.sendto(b"hello", (internet.ipv4, PORT))
    assert tcp_name(pod, "172.30.0.3") == "db"
    plain = {"CONTAINERBOOT_KILL_SWITCH": None, "TS_EXTRA_ARGS": pod.login_server}
    pod.start(env=plain | {"TS_USERSPACE": str(stack[1] == "nftables")}).await_log("Removed the kill switch")
    assert seen_from(internet.ipv4) == pod.ipv4
    assert "5151" not in pod.sh("ip rule; ip -6 rule") and "CB-" not in pod.sh(
        "iptables-legacy-save; ip6tables-legacy-save"
    )


def test_an_old_switch_that_cannot_be_removed_is_a_trouble_until_it_goes(lab, version):
    pod = client(lab, version, "iptables", f"--exit-node={exit_node(lab).device.ipv4}")
    assert pod.start().stop() == 0
    # The kernel keeps a chain that is in use.
    pod.sh("iptables-legacy -t mangle -N MINE && iptables-legacy -t mangle -A MINE -j CB-GUARD")
    container = pod.run(env={"CONTAINERBOOT_KILL_SWITCH": None})
    container.await_log("Cannot remove the kill switch of an earlier run yet")
    assert "Cannot remove the kill switch" in container.get("/readyz").text

    pod.sh("iptables-legacy -t mangle -F MINE")
    container.await_log("Removed the kill switch")
    container.await_ready()
    assert "CB-" not in pod.sh("iptables-legacy-save; ip6tables-legacy-save") and "5151" not in pod.sh("ip rule")


def test_it_is_healthy_only_while_the_exit_node_is_set_and_online(lab, version):
    gate = exit_node(lab)
    pod = client(lab, version, "iptables", f"--exit-node={gate.device.ipv4}")
    container = pod.run()
    assert container.exec(CONTROL, "health", "--wait", "60s").returncode == 0
    container.tailscale("set", "--exit-node=")
    eventually(lambda: "no exit node is set" in container.get("/healthz").text)
    container.tailscale("set", "--exit-node=gate")
    container.await_ready()
    for is_online, status in ((False, 503), (True, 200)):
        lab.control.call("delta", {"To": pod.device.number, "Online": {gate.device.number: is_online}})
        eventually(lambda status=status: container.get("/healthz").status == status)
    throughout(lambda: "Something else changed" not in container.log, 3)
    container.signal(signal.SIGKILL)
    assert "CB-GUARD -j DROP" in pod.sh("iptables-legacy-save")


def test_a_pod_still_reaches_its_state_secret(lab):
    gate = exit_node(lab)
    pod = client(lab, parts.NEW, "nftables", f"--exit-node={gate.device.ipv4}", TS_STATE_DIR=None).join_cluster()
    pod.start().await_ready()
    assert pod.secret["device_fqdn"] == pod.device.fqdn


def test_dns_goes_where_the_manual_says(lab, version):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    public, gates = lab.own(DnsServer(lab.world, internet.ipv4)), lab.own(DnsServer(gate, "127.0.0.1"))
    lab.control.call("dns", {"Proxied": True})
    pod = client(lab, version, "nftables", TS_ACCEPT_DNS="true")
    container = pod.start(prepare=f"echo nameserver {internet.ipv4} >/etc/resolv.conf").await_ready()
    eventually(lambda: look_up(pod, internet.ipv4, "direct") and look_up(pod, "100.100.100.100", "magic"))
    assert (public.askers("direct"), public.askers("magic"), gates.askers("magic")) == (
        {gate.ipv4},
        set(),
        {"127.0.0.1"},
    )

    container.tailscale("set", "--exit-node=")
    assert not look_up(pod, internet.ipv4, "dropped")
    eventually(lambda: look_up(pod, "100.100.100.100", "leaked") and public.askers("leaked") == {pod.ipv4})
    assert public.askers("dropped") == set()
