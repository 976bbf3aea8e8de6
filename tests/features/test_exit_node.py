"""An exit node and no other setting, judged by what is seen on the wire."""

import socket
import struct
from contextlib import suppress

import pytest

from containerboot.features.kill_switch import CLOSE_FIRST
from tests.lab import parts
from tests.lab.container import OURS
from tests.lab.hardships import FLUSH_FIREWALL, neighbour
from tests.lab.internet import MARKER, Internet, Sender, Wire, behind_exit_node, exit_node, start_with_sender
from tests.lab.names import DnsServer, resolv_conf
from tests.lab.socket_balancer import SocketBalancer
from tests.lab.traffic import PORT, Repeating, request, tcp_name
from tests.lab.world import BRIDGE4
from tests.support.native import build
from tests.support.waiting import eventually, throughout

WITHOUT_SETGID = ["setpriv", "--bounding-set=-setgid"]


def seen_from(pod, address):
    return request(pod, address, PORT, timeout=1).headers["Seen-From"]


def is_closed(pod):
    return "cb-closed" in pod.sh("ip link")


def keep_sending(sender, count=25):
    sent = len(sender.sending.results)
    eventually(lambda: len(sender.sending.results) > sent + count)


def test_nothing_leaks_in_a_crash_or_an_expiry_and_healthz_keeps_tailscales_meaning(lab, stack):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = behind_exit_node(lab, *stack, TS_USERSPACE=None)
    container, sender = start_with_sender(lab, pod, internet)
    container.await_ready()
    assert "kernel node" in container.own_lines[0] and "warning" not in "".join(container.own_lines)
    container.daemon.kill()
    container.await_log("Startup complete", times=2)
    eventually(lambda: seen_from(pod, internet.ipv4) == gate.ipv4)

    lab.control.approve_routes(gate.device)
    eventually(lambda: "is no exit node now" in container.get("/readyz").text)
    assert container.get("/healthz").status == 200

    with lab.control.busy("register", 503):
        lab.control.edit(pod.device, Expired=True)
        container.await_log("Logging in again")
        keep_sending(sender)
    assert sender.leaks == []


def test_it_lifts_for_a_person_who_clears_the_exit_node_or_takes_the_node_down(lab, stack):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    names = lab.own(DnsServer(lab.world, internet.ipv4, {"*": internet.ipv4}))
    pod = behind_exit_node(lab, *stack)
    container = pod.start(prepare=resolv_conf(f"nameserver {names.address}")).await_ready()
    for lift, restore in ((["set", "--exit-node="], ["set", "--exit-node=gate"]), (["down"], ["up"])):
        container.tailscale(*lift)
        eventually(lambda: seen_from(pod, internet.ipv4) == pod.ipv4)
        eventually(
            lambda: (
                not is_closed(pod)
                and "CB-" not in (rules := pod.sh("iptables-legacy-save; nft list ruleset"))
                and "containerboot" not in rules
            )
        )
        container.tailscale(*restore)
        container.await_ready()
        assert (is_closed(pod), eventually(lambda: seen_from(pod, internet.ipv4))) == (True, gate.ipv4)
    sender = lab.own(Sender(pod, internet))
    container.tailscale("logout")
    keep_sending(sender, 50)
    assert sender.leaks == []


def test_the_containers_subnet_passes_only_with_allow_lan_access(lab, firewall):
    exit_node(lab)
    database = lab.backend("db")
    database.sh(
        f"ip6tables-legacy -A INPUT -p tcp ! -s {(pod := behind_exit_node(lab, parts.NEW, firewall)).ipv6} -j DROP"
    )
    container = pod.start().await_ready()
    with pytest.raises(OSError):
        seen_from(pod, database.ipv6)
    container.tailscale("set", "--exit-node-allow-lan-access")
    eventually(lambda: seen_from(pod, database.ipv6) == pod.ipv6)
    container.kill()
    assert seen_from(pod, database.ipv6) == pod.ipv6


@pytest.mark.parametrize("obstacle", ["no NET_ADMIN", "a host's network", "TS_USERSPACE=true"])
def test_an_exit_node_that_nothing_can_use_is_not_ready(lab, obstacle):
    exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, None, TS_USERSPACE="true" if obstacle == "TS_USERSPACE=true" else None)
    if obstacle == "a host's network":
        pod.sh("ip link add docker0 type bridge")
    container = pod.start(wrap=["setpriv", "--bounding-set=-net_admin"] if obstacle == "no NET_ADMIN" else [])
    eventually(lambda: "nothing can use the exit node" in container.get("/readyz").text)
    assert (container.get("/healthz").status, is_closed(pod)) == (200, False)
    container.stop()
    pod.start(env={"TS_SOCKS5_SERVER": "127.0.0.1:1055", "TS_USERSPACE": None}).await_ready()
    assert "tailscale0" not in pod.sh("ip link")


def test_it_stays_off_in_a_hosts_network(lab):
    exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, "iptables")
    pod.sh("ip link add docker0 type bridge")
    container = pod.start().await_ready()
    assert not is_closed(pod) and "CB-" not in pod.sh("iptables-legacy-save")
    assert container.status()["extras"] == {}


def test_a_refused_start_leaks_nothing_and_the_next_one_works(lab):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, "iptables")
    refused = pod.run(env={"TS_AUTHKEY": "file:/absent", "TS_ROUTES": "nonsense"})
    assert (refused.wait(), "keeps this network closed" in refused.log) == (1, True)
    sender = lab.own(Sender(pod, internet))
    keep_sending(sender)
    pod.start().await_ready()
    eventually(lambda: seen_from(pod, internet.ipv6) == gate.ipv6)
    assert sender.leaks == [] and "127.0.0.11" not in pod.sh("ip route show table local")


def test_the_images_pid_1_closes_the_network_before_python_for_the_settings_that_want_it(lab):
    """Python is left out, so the script alone decides."""
    launcher = build(lab.directory, "launch", '-DPYTHON_ENTRYPOINT="/bin/true"', f'-DCLOSE_FIRST="{CLOSE_FIRST}"')
    pod = lab.pod("app")
    config = pod.volume("/etc/config")
    config.put("cap-106.hujson", '{"Version": "alpha0",\n "exitNode" : "gate"}')
    node = {"TS_EXTRA_ARGS": "--accept-routes --exit-node=gate"}
    cases = [
        (True, node),
        (True, {"TS_EXTRA_ARGS": "-exit-node '100.64.0.1'", "TS_USERSPACE": ' "No"', "TS_SOCKS5_SERVER": ":1055"}),
        (True, {"CONTAINERBOOT_KILL_SWITCH": "On"}),
        (True, {"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "/etc/config", "TS_USERSPACE": "false"}),
        (False, {"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "/etc/config"}),
        (False, {"TS_EXTRA_ARGS": "--advertise-exit-node --hostname=a"}),
        (False, {"TS_EXTRA_ARGS": "--advertise-exit-node true"}),
        (False, {"TS_EXTRA_ARGS": "--exit-node= --exit-node-allow-lan-access=false"}),
        (False, node | {"CONTAINERBOOT_KILL_SWITCH": "off"}),
        (False, node | {"TS_USERSPACE": "true"}),
        (False, node | {"TS_SOCKS5_SERVER": ":1055"}),
        (False, node | {"TS_TAILSCALED_EXTRA_ARGS": "--tun=userspace-networking"}),
    ]
    for closes, env in cases:
        assert pod.run(launcher, env=env).wait() == 0
        assert is_closed(pod) == closes, env
        if closes:
            assert all("cb-closed" in pod.sh(f"ip route get {each}") for each in (BRIDGE4, "127.0.0.11", "3fff::1"))
            pod.sh(
                "ip link del cb-closed; for f in -4 -6; do for n in 0 2 3; do ip $f rule del priority 530$n; done; done"
            )


def test_a_start_that_only_looked_as_if_it_wanted_the_switch_opens_the_network_again(lab):
    internet = lab.own(Internet(lab))
    pod = behind_exit_node(lab, parts.NEW, "iptables", "--exit-node=gate --exit-node=")
    pod.start().await_log("Removed the kill switch")
    assert seen_from(pod, internet.ipv4) == pod.ipv4


@pytest.mark.parametrize("is_tracked", [False, True], ids=["untracked", "tracked"])
def test_a_udp_flow_that_is_older_than_the_rules_takes_the_tunnel(lab, firewall, is_tracked):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, firewall)
    if is_tracked:  # As under Docker, whose resolver has NAT rules.
        pod.sh("iptables-legacy -t nat -A OUTPUT -d 127.0.0.11 -p udp -j DNAT --to 127.0.0.11:1")
    server = lab.own(lab.world.open_socket(internet.ipv4, socket.SOCK_DGRAM))
    server.bind((internet.ipv4, 9000))
    server.setblocking(False)
    connected, loose = (lab.own(pod.open_socket(internet.ipv4, socket.SOCK_DGRAM)) for _ in range(2))
    connected.connect((internet.ipv4, 9000))
    callers = {}

    def converse():
        """The server goes on sending to each address that it has ever heard from, as one that streams does."""
        for name, app in ((b"connected", connected), (b"loose", loose)):
            with suppress(OSError):
                app.sendto(MARKER + name, (internet.ipv4, 9000))
        with suppress(BlockingIOError):
            while True:
                data, caller = server.recvfrom(100)
                callers[caller] = data.removeprefix(MARKER)
        for caller in callers:
            server.sendto(b"more", caller)

    with Repeating(converse, 0.02, most=5000):
        eventually(lambda: len(callers) == 2)
        container = pod.run().await_log("The kill switch is on")
        wire = lab.own(Wire(pod, lambda frame: MARKER in frame))
        container.await_ready()
        eventually(
            lambda: {name for (host, _), name in [*callers.items()] if host == gate.ipv4} == {b"connected", b"loose"}
        )
    assert wire.leaks == []


def test_a_request_through_tailscaleds_proxy_fails_while_the_tunnel_is_down(lab, stack):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    near = lab.own(DnsServer(lab.world, internet.ipv4, {"*": internet.ipv4, "login.test": BRIDGE4}))
    lab.own(DnsServer(gate, "127.0.0.1", {"*": internet.ipv4}))
    url = lab.control.url.replace(BRIDGE4, "login.test")
    secret = (
        f"tskey-client-hush?baseURL={lab.control.url.replace(BRIDGE4, 'api.test')}"  # The CLI must still get a key.
    )
    near.records["api.test"] = BRIDGE4
    pod = behind_exit_node(lab, *stack, TS_OUTBOUND_HTTP_PROXY_LISTEN="127.0.0.1:1055", TS_AUTHKEY=secret)
    pod.env["TS_EXTRA_ARGS"] = f"--login-server={url} --exit-node=gate --advertise-tags=tag:a"
    container = pod.run(prepare=resolv_conf(f"nameserver {near.address}"))

    def fetch(host):
        return request(pod, "127.0.0.1", 1055, f"http://{host}:{PORT}/", timeout=0.3).headers["Seen-From"]

    with (
        Repeating(lambda: fetch(internet.ipv4), 0.01, most=5000) as by_address,
        Repeating(lambda: fetch("secret.test"), 0.01, most=5000) as by_name,
    ):
        container.await_ready()
        eventually(lambda: gate.ipv4 in by_address.results and gate.ipv4 in by_name.results)
        with lab.control.busy("register", 503):
            lab.control.edit(pod.device, Expired=True)
            container.await_log("Logging in again")
            throughout(lambda: pod.ipv4 not in by_address.results + by_name.results, 1)
    assert pod.ipv4 not in near.askers("secret")


def raw_frame(pod, internet):
    datagram = struct.pack("!4H", 4000, PORT, 8 + len(MARKER), 0) + MARKER
    addresses = socket.inet_aton(pod.ipv4) + socket.inet_aton(internet.ipv4)
    packet = struct.pack("!BxHIBBH", 0x45, 20 + len(datagram), 0, 64, socket.IPPROTO_UDP, 0) + addresses + datagram
    return bytes.fromhex("020000000001" + "020000000002" + "0800") + packet


def test_an_app_with_net_raw_gets_out_neither_by_tailscaleds_mark_nor_by_raw_frames(lab, firewall):
    internet = lab.own(Internet(lab))
    exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, firewall)
    wire = lab.own(Wire(pod, lambda frame: MARKER in frame))
    with pod.inside():
        frames = lab.own(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
    frames.bind(("eth0", 0))

    def try_all():
        for address in internet.addresses:
            with pod.open_socket(address, socket.SOCK_DGRAM) as app, suppress(OSError):
                app.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 0x80000)
                app.sendto(MARKER, (address, PORT))
        for mark in (0, 0x80000):
            frames.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            with suppress(OSError):
                frames.send(raw_frame(pod, internet))
        return True

    try_all()
    eventually(lambda: len(wire.leaks) == 4)
    container = pod.start().await_ready()
    try_all()
    pod.sh("nft delete table netdev containerboot_guard")
    container.await_log("Something else changed the kill switch's rules").await_ready()
    container.kill()
    throughout(lambda: try_all() and len(wire.leaks) == 4, 0.5)


@pytest.mark.parametrize("translation", ["in sockets", "by a rule"])
def test_a_pod_starts_where_the_api_servers_address_becomes_another_inside_it(lab, firewall, translation):
    gate = exit_node(lab)
    gate.sh("iptables-legacy -I FORWARD -p tcp --dport 443 -j DROP")
    pod = behind_exit_node(lab, parts.NEW, firewall, TS_STATE_DIR=None).join_cluster()
    wrap = []
    if translation == "in sockets":
        wrap = lab.own(SocketBalancer(lab, "10.43.0.1", BRIDGE4)).enter
    else:
        pod.sh(f"iptables-legacy -t nat -A OUTPUT -d 10.43.0.1 -j DNAT --to {BRIDGE4}")
    container = pod.start(*wrap, OURS, env={"KUBERNETES_SERVICE_HOST": "10.43.0.1"}).await_ready()
    pod.sh("ss --kill dport = 443")  # So each program must connect again, now that the tunnel is up.
    container.tailscale("set", "--hostname=renamed")
    eventually(lambda: "renamed" in pod.secret[pod.secret["_current-profile"]])


def test_traffic_returns_when_the_exit_node_is_deleted_and_registered_again(lab, version):
    internet, first = lab.own(Internet(lab)), exit_node(lab)
    pod = behind_exit_node(lab, version, "nftables")
    container = pod.start().await_ready()
    sender = lab.own(Sender(pod, internet))
    gone = first.device
    first.daemon.kill()
    lab.control.forget(gone)
    container.await_log("The exit node is not visible")
    second = exit_node(lab)
    eventually(lambda: seen_from(pod, internet.ipv4) == second.ipv4)
    assert (container.await_ready().prefs["ExitNodeID"] != gone.id, sender.leaks) == (True, [])


def test_a_restart_in_a_network_with_no_ipv6_route_finds_the_real_mtu(lab):
    exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, "nftables")
    pod.sh("ip -6 route del default")
    assert pod.start().stop() == 0
    assert "The network's MTU" not in pod.start().log


@pytest.mark.parametrize("fault", ["crash", "expiry"])
@pytest.mark.parametrize("obstacle", ["a refused rule", "no SETGID for OAuth"])
def test_where_its_rules_cannot_go_in_the_container_ends_with_its_tunnel(lab, obstacle, fault):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, "iptables", "--exit-node=gate --advertise-tags=tag:a")
    if obstacle == "a refused rule":
        real = pod.sh("command -v iptables-legacy-restore").strip()
        pod.shim(
            "iptables-legacy-restore",
            f'script=$(cat); case $script in *"-A CB-GUARD"*) exit 2; esac; echo "$script" | {real} "$@"',
        )
    else:
        pod.env["TS_AUTHKEY"] = f"tskey-client-hush?baseURL={lab.control.url}"
    container = pod.start(wrap=WITHOUT_SETGID if "SETGID" in obstacle else []).await_ready()
    assert "The container will end whenever its tunnel does" in container.log
    eventually(lambda: seen_from(pod, internet.ipv4) == gate.ipv4 and not is_closed(pod))
    if fault == "crash":
        container.daemon.kill()
    else:
        lab.control.edit(pod.device, Expired=True)
    assert (container.wait(), "so the container ends" in container.last_line) == (1, True)


def test_it_leaves_another_node_of_the_network_alone(lab):
    exit_node(lab)
    pod = behind_exit_node(lab, parts.NEW, "nftables")
    with neighbour(pod):
        container = pod.start()
        assert "it would cut off other0" in container.log
        eventually(lambda: not is_closed(pod))


def test_a_config_files_exit_node_turns_it_on(lab):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    pod = lab.proxy()
    pod.configure(ExitNode=gate.device.ipv4)
    container = pod.start().await_ready()
    assert (is_closed(pod), eventually(lambda: seen_from(pod, internet.ipv4))) == (True, gate.ipv4)
    pod.sh(FLUSH_FIREWALL)
    container.await_log("Putting them back")
    pod.configure(ExitNode=None)
    eventually(lambda: tcp_name(pod, internet.ipv4) and seen_from(pod, internet.ipv4) == pod.ipv4)
