"""CONTAINERBOOT_KILL_SWITCH, judged by what is seen on the wire."""

import fcntl
import random
import re
import signal
import socket
import time
from contextlib import suppress

import pytest

from tests.lab import parts, traffic
from tests.lab.container import CONTROL
from tests.lab.hardships import FLUSH_FIREWALL, FLUSH_ROUTES, FLUSH_RULES
from tests.lab.internet import MARKER, Internet, Wire, behind_exit_node, exit_node, start_with_sender
from tests.lab.names import DnsServer, ask
from tests.lab.traffic import PORT, Backend, request, tcp_name
from tests.lab.world import BRIDGE4
from tests.run.test_preflight import READ_ONLY_SYSCTLS
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

EXIT_ROUTES = ["0.0.0.0/0", "::/0"]


def client(lab, version, firewall, arguments="--exit-node=gate", **env):
    return behind_exit_node(lab, version, firewall, arguments, **{"CONTAINERBOOT_KILL_SWITCH": "true", **env})


def has_firewall_layer(pod):
    legacy = pod.sh("iptables-legacy-save; ip6tables-legacy-save")
    in_legacy = legacy.count("CB-GUARD -j DROP") == legacy.count("POSTROUTING -j CB-GUARD") == 2
    return in_legacy or "drop" in pod.sh("nft list table inet containerboot_guard", check=False)


def has_routing_layer(pod):
    return (
        pod.sh("ip rule; ip -6 rule").count("5303:")
        == pod.sh("ip route show table all").count("default dev cb-closed")
        == 2
    )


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

    if is_on:
        pod.sh(FLUSH_FIREWALL)
        eventually(lambda: has_firewall_layer(pod), 10)
        pod.sh(FLUSH_ROUTES)
        container.await_log("has lost part of what it put in the kernel")
        keep_sending()
        await_traffic()

    assert container.stop() == 0
    keep_sending()
    assert {kind for _, kind in sender.leaks} == (set() if is_on else {"0800", "86dd"})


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
    assert not re.search(r"515\d:|530\d:|cb-closed", pod.sh("ip rule; ip -6 rule; ip link"))
    assert "5151" not in pod.sh("ip rule; ip -6 rule") and "CB-" not in pod.sh(
        "iptables-legacy-save; ip6tables-legacy-save"
    )


def test_an_old_switch_that_cannot_be_removed_is_a_trouble_until_it_goes(lab, version):
    pod = client(lab, version, "iptables", f"--exit-node={exit_node(lab).device.ipv4}")
    assert pod.start().stop() == 0
    # The kernel keeps a chain that is in use.
    pod.sh("iptables-legacy -t mangle -N MINE && iptables-legacy -t mangle -A MINE -j CB-GUARD")
    container = pod.run(env={"CONTAINERBOOT_KILL_SWITCH": "false"})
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


def test_an_exit_node_that_loses_its_approval_is_logged_once_and_is_an_event_dated_from_then(lab):
    gate = exit_node(lab)
    pod = client(lab, parts.NEW, "nftables", f"--exit-node={gate.device.ipv4}", TS_STATE_DIR=None)
    container = pod.join_cluster(events=True).start(*hurried("lab lacks", "events")).await_ready()
    time.sleep(1)
    lost_at = time.time()
    lab.control.approve_routes(gate.device)
    container.await_log("is no exit node now")
    (event,) = eventually(lambda: [each for each in lab.namespace.events() if "is no exit node now" in each["message"]])
    (waiting,) = container.status()["waiting"]
    assert (event["reason"], waiting["since"] >= lost_at) == ("RouteTrouble", True)

    lab.control.approve_routes(gate.device, EXIT_ROUTES)
    container.await_log("No longer in trouble: route")
    assert container.log.count("is no exit node now") == 1


def test_a_pod_still_reaches_its_state_secret(lab):
    gate = exit_node(lab)
    pod = client(lab, parts.NEW, "nftables", f"--exit-node={gate.device.ipv4}", TS_STATE_DIR=None).join_cluster()
    pod.start().await_ready()
    assert pod.secret["device_fqdn"] == pod.device.fqdn


def protected(lab, firewall, version=parts.NEW, **env):
    """A node behind an exit node that carries an app's datagrams."""
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = client(lab, version, firewall, f"--exit-node={gate.device.ipv4}", **env)
    container, sender = start_with_sender(lab, pod, internet)
    eventually(lambda: sender.answers[internet.ipv4] > 5, 60)
    return pod, container.await_ready(), sender, internet


def test_it_is_closed_again_soon_after_a_tight_loop_of_flushes(lab, firewall):
    pod, container, sender, _ = protected(lab, firewall)
    pod.sh(f"timeout 5 sh -c 'while :; do {FLUSH_FIREWALL}; done'", check=False)
    pod.sh(FLUSH_FIREWALL)
    eventually(lambda: has_firewall_layer(pod), 10)
    throughout(lambda: has_firewall_layer(pod), 3)
    container.await_ready()
    assert sender.leaks == []


def test_a_flush_between_a_write_and_its_read_back_is_no_baseline(lab, firewall):
    pod, container, _, _ = protected(lab, firewall)
    armed, program = pod.directory / "armed", {"iptables": "ip6tables-legacy-restore", "nftables": "nft"}[firewall]
    real = pod.sh(f"command -v {program}").strip()
    # Only a write of the switch itself counts. That of its address translation may come first.
    switch = '*CB-GUARD*|*"containerboot_guard {"*'
    flush = f"case $script in {switch}) if rm {armed} 2>/dev/null; then {FLUSH_FIREWALL}; fi; esac"
    pod.shim(program, f'script=$(cat); echo "$script" | {real} "$@" || exit; {flush}')
    armed.touch()
    pod.sh(FLUSH_FIREWALL)
    eventually(lambda: not armed.exists() and "something else removes them at once" in container.log)
    eventually(lambda: has_firewall_layer(pod), 10)
    container.await_ready()


@pytest.mark.parametrize("flush", [FLUSH_FIREWALL, FLUSH_RULES], ids=["firewall", "rules"])
def test_either_layer_holds_alone_with_no_tunnel_and_nobody_to_repair(lab, firewall, flush):
    pod, container, sender, _ = protected(lab, firewall)
    container.kill()
    pod.sh(flush)
    for option, value in ((socket.SO_BINDTODEVICE, b"eth0"), (socket.SO_REUSEADDR, 1)):
        # Not the bridge's own addresses, for which it would answer ARP as no router does.
        for address, own in (("198.19.0.1", pod.ipv4), ("2001:db8:1::1", pod.ipv6)):
            with pod.open_socket(address, socket.SOCK_DGRAM) as bound, suppress(OSError):
                bound.setsockopt(socket.SOL_SOCKET, option, value)
                bound.bind((own, 0))
                bound.sendto(MARKER, (address, PORT))
    sent = len(sender.sending.results)
    eventually(lambda: len(sender.sending.results) > sent + 100)
    assert sender.leaks == []


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=[pytest.mark.soak, pytest.mark.timeout(900)])])
def test_flushes_at_random_times_leak_no_packet(lab, firewall, count):
    """The sender sends 50 a second in each family. A flush of one layer waits until the other is whole."""
    pod, container, sender, internet = protected(lab, firewall)
    chance = random.Random(count)
    for _ in range(count):
        flush = chance.choice([FLUSH_FIREWALL, FLUSH_FIREWALL, FLUSH_ROUTES, FLUSH_RULES])
        eventually(lambda flush=flush: (has_routing_layer if flush == FLUSH_FIREWALL else has_firewall_layer)(pod))
        time.sleep(chance.uniform(0, 1.5))
        pod.sh(flush, check=False)
    before = sender.answers[internet.ipv4]
    eventually(lambda: sender.answers[internet.ipv4] > before + 50, 60)
    container.await_ready()
    assert (sender.leaks, sender.sending.errors) == ([], [])


@pytest.mark.parametrize("host", [BRIDGE4, "kubernetes.default.svc"])
def test_a_pod_finds_its_api_server_though_only_the_clusters_dns_knows_the_name(lab, firewall, host):
    gate, resolver = exit_node(lab), lab.host()
    names = lab.own(DnsServer(resolver, resolver.ipv4, {"*": BRIDGE4}))
    resolver.sh(f"iptables-legacy -A INPUT -s {gate.ipv4} -j DROP")
    pod = client(lab, parts.NEW, firewall, f"--exit-node={gate.device.ipv4}", TS_STATE_DIR=None).join_cluster()
    pod.name_host("kubernetes.default.svc")
    pod.sh(f"ip route add {resolver.ipv4} dev eth0")
    prepare = f"echo nameserver {resolver.ipv4} >/etc/resolv.conf"
    container = pod.start(env={"KUBERNETES_SERVICE_HOST": host}, prepare=prepare).await_ready()
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    pod.sh("ss --kill dport = 443")  # So each program must find the server again, now that the tunnel is up.
    container.tailscale("set", "--hostname=renamed")
    eventually(lambda: "renamed" in pod.secret[pod.secret["_current-profile"]])
    assert (ask(pod, resolver.ipv4, "apps.test"), names.askers("apps")) == ("SERVFAIL", set())


def from_afar(lab, internet, kind=socket.SOCK_STREAM, family=4):
    caller = lab.world.open_socket(internet.addresses[family == 6], kind)
    caller.bind((internet.addresses[family == 6], 0))
    caller.settimeout(1)
    return caller


@pytest.mark.parametrize("strictness", [1, 2])
def test_a_published_tcp_port_answers_under_a_reverse_path_filter(lab, stack, strictness):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = client(lab, *stack, f"--exit-node={gate.device.ipv4}")
    pod.sh(f"sysctl -qw net.ipv4.conf.all.rp_filter={strictness} net.ipv4.conf.eth0.rp_filter={strictness}")
    lab.own(Backend(pod, "app", [pod.ipv4]))
    container = pod.start(prepare=READ_ONLY_SYSCTLS).await_ready()

    def call():
        with from_afar(lab, internet) as caller:
            caller.connect((pod.ipv4, PORT))
            return traffic.exchange(caller, "GET", "/").text

    eventually(lambda: request(pod, internet.ipv4, PORT).headers["Seen-From"] == gate.ipv4)
    assert call() == "app"
    container.stop()
    assert call() == "app"


@pytest.mark.parametrize(("listener", "family"), [("0.0.0.0", 4), ("::", 4), ("::", 6)])
def test_a_published_udp_port_answers_though_its_server_listens_on_every_address(lab, firewall, listener, family):
    pod, _, sender, internet = protected(lab, firewall)
    lab.own(Backend(pod, "everywhere", [listener]))
    lab.own(Backend(pod, "bound", [pod.address(family)], 8081))
    with from_afar(lab, internet, socket.SOCK_DGRAM, family) as caller:
        caller.connect((pod.address(family), 8081))
        assert traffic.ask(caller) == "bound"
        caller.connect((pod.address(family), PORT))
        eventually(lambda: traffic.ask(caller) == "everywhere", 10)
    pod.sh(FLUSH_FIREWALL)
    with from_afar(lab, internet, socket.SOCK_DGRAM, family) as caller:
        caller.connect((pod.address(family), PORT))
        eventually(lambda: traffic.ask(caller) == "everywhere", 10)
    assert sender.leaks == []


def test_a_udp_port_that_is_opened_while_the_xtables_lock_is_held_answers_afterwards(lab):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = client(lab, parts.NEW, "iptables", f"--exit-node={gate.device.ipv4}")
    lock = pod.mounts["/run/xtables.lock"] = pod.directory / "xtables.lock"
    with lock.open("w") as held:
        container = pod.start().await_ready()
        fcntl.flock(held, fcntl.LOCK_EX)
        lab.own(Backend(pod, "everywhere", ["0.0.0.0"]))
        container.await_log("Cannot make published UDP ports answer yet")
    with from_afar(lab, internet, socket.SOCK_DGRAM) as caller:
        caller.connect((pod.ipv4, PORT))
        eventually(lambda: traffic.ask(caller) == "everywhere")


def test_on_a_hosts_network_it_warns_and_doctor_fails_and_only_a_crash_leaves_it_closed(lab):
    internet = lab.own(Internet(lab))
    pod = client(lab, parts.NEW, "iptables", f"--exit-node={exit_node(lab).device.ipv4}")
    container = pod.start()
    assert "host's own network" not in container.log + container.exec(CONTROL, "doctor").stdout
    container.stop()
    pod.sh("ip link add docker0 type bridge")
    container = pod.start()
    assert container.log.index("start it once without") < container.log.index("The kill switch is on")
    doctor = container.exec(CONTROL, "doctor")
    assert (doctor.returncode, "host's own network" in doctor.stdout) == (1, True)
    assert container.stop() == 0
    assert request(pod, internet.ipv4, PORT).headers["Seen-From"] == pod.ipv4
    pod.start().kill()
    with pytest.raises(TimeoutError):
        request(pod, internet.ipv4, PORT, timeout=0.5)


@pytest.mark.parametrize("bypass", ["100.64.0.0/10,fd7a:115c:a1e0::/48,10.88.0.0/16", "0.0.0.0/1,fc00::/7"])
def test_no_bypass_sends_tailnet_traffic_outside_the_tunnel(lab, firewall, bypass):
    gate, peer = exit_node(lab), lab.node("peer", "--advertise-routes=10.88.5.0/24", serves=["10.88.5.5"])
    lab.control.approve_routes(peer.device, ["10.88.5.0/24"])
    arguments = f"--exit-node={gate.device.ipv4} --accept-routes"
    pod = client(lab, parts.NEW, firewall, arguments, CONTAINERBOOT_BYPASS=bypass)
    container, wire = pod.start().await_ready(), lab.own(Wire(pod, lambda frame: MARKER in frame))
    assert "CONTAINERBOOT_BYPASS overlaps the tailnet's addresses" in container.log
    for address in (*peer.device.addresses, "10.88.5.5"):
        eventually(lambda address=address: tcp_name(pod, address) == "peer")
    container.stop()
    for address in (*peer.device.addresses, "10.88.6.6"):  # The last is no tailnet address, and shows that we can see.
        with pod.open_socket(address, socket.SOCK_DGRAM) as app, suppress(OSError):
            app.sendto(MARKER, (address, PORT))
    eventually(lambda: wire.leaks)
    throughout(lambda: len(wire.leaks) == 1, 1)


def test_a_probe_takes_the_path_that_tailscaled_takes(lab, version):
    gate, peer, near = exit_node(lab), lab.node("peer"), lab.backend("near")
    near.sh(f"iptables-legacy -A INPUT -s {gate.ipv4} -j DROP")
    words = f"tcp:81={near.ipv4}:{PORT} tcp:82={peer.device.ipv4}:{PORT}"
    pod = lab.sidecar(version=version, TS_USERSPACE="false", CONTAINERBOOT_SERVE=words, extra_args="--exit-node=gate")
    container = pod.start().await_ready()
    eventually(lambda: tcp_name(peer, pod.device.ipv4, 81) == "near")
    with pytest.raises(OSError):
        tcp_name(peer, pod.device.ipv4, 82)
    found = {each["service"]: each["up"] for each in container.status()["backends"]}
    assert found == {"port 81": True, "port 82": False}
    said = container.exec(CONTROL, "doctor").stdout
    assert ("backend of port 81" in said, "backend of port 82" in said) == (False, True)


def test_it_stays_closed_when_a_person_clears_the_exit_node_and_so_do_the_proxies(lab, firewall):
    pod, container, sender, internet = protected(lab, firewall, TS_OUTBOUND_HTTP_PROXY_LISTEN="127.0.0.1:1055")
    for command in (["set", "--exit-node="], ["down"]):
        container.tailscale(*command)
        eventually(lambda: "1055" in pod.sh("iptables-legacy-save; nft list ruleset"))
        with pytest.raises(TimeoutError):
            request(pod, "127.0.0.1", 1055, f"http://{internet.ipv4}:{PORT}/", timeout=1)
    assert sender.leaks == []


def test_a_subnet_route_inside_the_bypass_stays_in_while_the_tunnel_is_down(lab, firewall):
    gate, peer = exit_node(lab), lab.node("peer", "--advertise-routes=10.88.5.0/24", serves=["10.88.5.5"])
    lab.control.approve_routes(peer.device, ["10.88.5.0/24"])
    arguments = f"--exit-node={gate.device.ipv4} --accept-routes"
    pod = client(lab, parts.NEW, firewall, arguments, CONTAINERBOOT_BYPASS="10.88.0.0/16")
    container, wire = pod.start(), lab.own(Wire(pod, lambda frame: MARKER in frame))
    eventually(lambda: "10.88.4.0/24" in pod.sh("ip rule"))
    assert tcp_name(pod, "10.88.5.5") == "peer"
    container.kill()
    for address in ("10.88.5.5", "10.88.6.6"):  # The last shows that we can see.
        with pod.open_socket(address, socket.SOCK_DGRAM) as app, suppress(OSError):
            app.sendto(MARKER, (address, PORT))
    eventually(lambda: wire.leaks)
    throughout(lambda: len(wire.leaks) == 1, 0.5)
